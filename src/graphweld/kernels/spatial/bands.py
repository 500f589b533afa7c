"""The loop of an inverted block, which takes a band of output lines through all three convolutions."""

import numpy as np

from graphweld.kernels.arguments import Arguments, Function, Input, Integer, Output, Table
from graphweld.kernels.language import I64, Code, Pointer, Term
from graphweld.kernels.memory import CACHE_LINE
from graphweld.kernels.spatial.filtering import Region
from graphweld.kernels.spatial.small_products import RowBlock


class Bands(Arguments):
    """The tables are the records of the three routines. The scratch holds the filtered band, and then the ring."""

    expand: Function  # 0 if the source is wide already
    filter: Function
    project: Function
    source: Input[np.float32]
    source_pitch: Integer
    output: Output
    pixel_bytes: Integer  # of the wide tensors
    height: Integer
    width: Integer
    step: Integer
    pad: Integer
    extent: Integer
    output_height: Integer
    output_width: Integer
    strips: Integer
    lines: Integer
    tasks: Integer
    band: Integer
    ring_rows: Integer  # a power of two
    expansion: Table
    filtering: Table
    projection: Table


# What a task leaves at the start of the scratch: the line that follows its own, the row that is first in the ring, and
# the first row that it did not expand.
_NEXT_LINE, _RING_START, _NEXT_ROW = range(3)


def run_bands(code: Code) -> None:
    """Expanded rows go round a ring. A thread that goes on to the next task finds the rows above it still there."""
    job, task, scratch = code.task(Bands)
    state, filtered = scratch.of(I64), scratch + CACHE_LINE
    line_bytes, expands = job.output_width * job.pixel_bytes, job.expand.differs(0)
    ring, end = filtered + job.band * line_bytes, (task + 1) * job.lines // job.tasks
    line = code.variable(task * job.lines // job.tasks)
    with code.loop() as go_on_if:
        first = line.get()
        go_on_if(first < end)
        image, y = divmod(first, job.output_height)
        count = (job.output_height - y).at_most(end - first).at_most(job.band)
        top = (y * job.step - job.pad).at_least(0)
        with code.when(state[_NEXT_LINE].differs(first) | y.equals(0) | (state[_NEXT_ROW] <= top)):
            state[_RING_START], state[_NEXT_ROW] = top, top
        with code.when(expands):
            bottom = ((y + count - 1) * job.step - job.pad + job.extent).at_most(job.height)
            _expand_rows(code, job, state, ring, image, bottom)
        region = Region(
            filtering=job.filtering,
            source=expands.select(ring.address, job.source.address),
            row_shift=expands.select(-state[_RING_START], 0),
            row_mask=expands.select(job.ring_rows - 1, -1),
            output=filtered.plus_bytes(-first * line_bytes),
            first_line=first,
            end_line=first + count,
            first_strip=0,
            end_strip=job.strips,
        )
        code.call(job.filter, *region.words())
        pixel, pixels = first * job.output_width, count * job.output_width
        block = RowBlock(product=job.projection, left=filtered, output=job.output, first_row=pixel, rows=pixels)
        code.call(job.project, *block.words())
        line.set(first + count)
        state[_NEXT_LINE] = line


def _expand_rows(code: Code, job: Bands, state: Pointer, ring: Pointer, image: Term, bottom: Term) -> None:
    with code.loop() as go_on_if:
        row = state[_NEXT_ROW]
        go_on_if(row < bottom)
        slot, pixel = (row - state[_RING_START]) & (job.ring_rows - 1), (image * job.height + row) * job.width
        rows, target = (bottom - row).at_most(job.ring_rows - slot), ring + (slot * job.width - pixel) * job.pixel_bytes
        left = job.source.plus_bytes(pixel * job.source_pitch)
        block = RowBlock(product=job.expansion, left=left, output=target, first_row=pixel, rows=rows * job.width)
        code.call(job.expand, *block.words())
        state[_NEXT_ROW] = row + rows
