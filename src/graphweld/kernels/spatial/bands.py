"""The loop of an inverted block, which takes a band of output lines through all three convolutions."""

from typing import Any, NamedTuple

from graphweld.kernels.language import I64, Code, Pointer, Term
from graphweld.kernels.memory import CACHE_LINE
from graphweld.kernels.spatial.filtering import Region


class Bands(NamedTuple):
    """Followed by the records of the three routines. The scratch holds the filtered band, and then the ring."""

    expand: Any  # 0 if the source is wide already
    filter: Any
    filter_at: Any
    project: Any
    project_at: Any
    source: Any
    source_pitch: Any
    output: Any
    pixel_bytes: Any  # of the wide tensors
    height: Any
    width: Any
    step: Any
    pad: Any
    extent: Any
    output_height: Any
    output_width: Any
    strips: Any
    lines: Any
    tasks: Any
    band: Any
    ring_rows: Any  # a power of two


# What a task leaves at the start of the scratch: the line that follows its own, the row that is first in the ring, and
# the first row that it did not expand.
_NEXT_LINE, _RING_START, _NEXT_ROW = range(3)


def run_bands(code: Code) -> None:
    """Expanded rows go round a ring. A thread that goes on to the next task finds the rows above it still there."""
    arguments, task, scratch = code.parameters(3)
    job, state, filtered = code.read(Bands, arguments), Pointer.at(scratch, I64), scratch + CACHE_LINE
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
            _expand_rows(code, job, arguments + 8 * len(job), state, ring, image, bottom)
        region = Region(
            filtering=arguments + job.filter_at,
            source=expands.select(ring, job.source),
            row_shift=expands.select(-state[_RING_START], 0),
            row_mask=expands.select(job.ring_rows - 1, -1),
            output=filtered - first * line_bytes,
            first_line=first,
            end_line=first + count,
            first_strip=0,
            end_strip=job.strips,
        )
        code.call(job.filter, *region)
        pixels = first * job.output_width, count * job.output_width
        code.call(job.project, arguments + job.project_at, filtered, job.output, *pixels)
        line.set(first + count)
        state[_NEXT_LINE] = line


def _expand_rows(code: Code, job: Bands, record: Term, state: Pointer, ring: Term, image: Term, bottom: Term) -> None:
    with code.loop() as go_on_if:
        row = state[_NEXT_ROW]
        go_on_if(row < bottom)
        slot, pixel = (row - state[_RING_START]) & (job.ring_rows - 1), (image * job.height + row) * job.width
        rows, target = (bottom - row).at_most(job.ring_rows - slot), ring + (slot * job.width - pixel) * job.pixel_bytes
        code.call(job.expand, record, job.source + pixel * job.source_pitch, target, pixel, rows * job.width)
        state[_NEXT_ROW] = row + rows
