"""The loop of convolutions whose groups fit in a vector, from depthwise ones up.

A strip of neighbouring output pixels is summed in registers, so that one load serves several taps. Within a group, lane
`i` meets the input of lane `i ^ turn` on each turn, so no lane is wasted and no value strays into another group.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext
from typing import NamedTuple

import numpy as np

from graphweld.kernels.arguments import Arguments, Function, Input, Integer, Output, Table
from graphweld.kernels.formulas.emit import Lanes
from graphweld.kernels.formulas.expression import Expression
from graphweld.kernels.language import F32, I8, I32, Code, Pointer, Term, Variable
from graphweld.kernels.products.rows import WindowAxis
from graphweld.kernels.spatial.sampling import load_floats


class Stencil(NamedTuple):
    """What the code depends on. Along the last axis, `taps` are unrolled, and a wider kernel takes several runs."""

    taps: int
    step: int
    dilation: int
    strip: int
    group: int
    dtype: str
    is_narrow: bool  # there are fewer channels than lanes
    is_plain: bool  # the kernel has one plane, and one run of taps in a row


class Filtering(Arguments):
    image_stride: Integer
    zero_point: Input
    weights: Input[np.float32]
    weights_pitch: Integer  # from one vector of channels to the next
    channels: Integer
    planes: Integer
    rows: Integer
    runs: Integer
    band: Integer  # how many lines are taken together, strip by strip
    axes: Table  # three of `WindowAxis`
    epilogue: Table


class Region(Arguments):
    """The parameters of `filter_region`. A line is a row of output pixels, counted through all images."""

    filtering: Input
    source: Input
    row_shift: Integer  # row `y` of the source lies at `(y + row_shift) & row_mask`, so rows can be in a ring
    row_mask: Integer
    output: Output
    first_line: Integer
    end_line: Integer
    first_strip: Integer
    end_strip: Integer


class Sharing(Arguments):
    routine: Function
    source: Input
    output: Output
    lines: Integer
    parts: Integer
    strips: Integer
    cuts: Integer  # how many tasks share a line
    filtering: Table


def filter_share(code: Code) -> None:
    job, task, _ = code.task(Sharing)
    part, cut = divmod(task, job.cuts)
    region = Region(
        filtering=job.filtering,
        source=job.source,
        row_shift=0,
        row_mask=-1,
        output=job.output,
        first_line=part * job.lines // job.parts,
        end_line=(part + 1) * job.lines // job.parts,
        first_strip=cut * job.strips // job.cuts,
        end_strip=(cut + 1) * job.strips // job.cuts,
    )
    code.call(job.routine, *region.words())


def filter_region(code: Code, stencil: Stencil, epilogue: Expression) -> None:
    region = Region.parameters(code)
    job = code.read(Filtering, region.filtering)
    deep, high, wide = axes = [code.read(WindowAxis, job.axes + WindowAxis.word_count() * at) for at in range(3)]
    lanes = Lanes(code, epilogue, job.epilogue)
    lanes.redirect(region.output.address)
    strip, line = _Strip(code, stencil, job, region, axes), code.variable(region.first_line)
    with code.loop() as go_on_if:
        first = line.get()
        go_on_if(first < region.end_line)
        plane, top = divmod(first, high.outputs)
        image, z = divmod(plane, deep.outputs)
        count = (high.outputs - top).at_most(region.end_line - first).at_most(job.band)
        for number in code.range(region.first_strip, region.end_strip):
            x = number * stencil.strip
            for is_inner in strip.kinds(x):
                for block in code.range((job.channels + (code.lanes - 1)) // code.lanes):
                    # The last vector overlaps the one before it, and so needs no mask.
                    column = (block * code.lanes).at_most(job.channels - code.lanes).at_least(0)
                    source = region.source + image * job.image_stride + column * strip.itemsize
                    weights = job.weights.plus_bytes(block * job.weights_pitch)
                    finisher = lanes.with_biases(column, strip.mask)
                    for row in code.range(count):
                        sums = strip.sum(source, weights, (z, top + row, x), is_inner)
                        finishing = finisher.at_row((first + row) * wide.outputs + x)
                        for index, total in enumerate(sums):
                            with nullcontext() if is_inner else code.when(x + index < wide.outputs):
                                finishing.finish(total, column, strip.mask)
                            finishing = finishing.at_row(1)
        line.set(first + count)


class _Strip:
    def __init__(
        self, code: Code, stencil: Stencil, job: Filtering, region: Region, axes: Sequence[WindowAxis]
    ) -> None:
        self.code, self.stencil, self.job, self.region, self.axes = code, stencil, job, region, axes
        self.element, self.itemsize = (F32, 4) if stencil.dtype == "float32" else (I8, 1)
        self.mask = code.lanes_below(job.channels) if stencil.is_narrow else None
        blank = code.vector(0.0) if self.element == F32 else job.zero_point[0].splat(code.lanes)
        self.zero_point = blank.lane(0).to(I32, stencil.dtype == "uint8")
        self.padding = code.stack(self.element, code.lanes)
        self.padding.store(blank)
        # For each input pixel that the strip reads, the outputs that it goes to and by which tap.
        self.readers: dict[int, list[tuple[int, int]]] = {}
        for output in range(stencil.strip):
            for tap in range(stencil.taps):
                self.readers.setdefault(output * stencil.step + tap * stencil.dilation, []).append((output, tap))
        margin = (stencil.taps - 1) * stencil.dilation // 2
        self.core = margin, max(self.readers) - margin

    def kinds(self, x: Term) -> Iterable[bool]:
        """An inner strip is whole, and reads no more padding than a centred window does. It needs fewer checks."""
        if not self.stencil.is_plain or self.stencil.group > 1:
            return [False]
        wide = self.axes[2]
        low, high = (x * self.stencil.step - wide.pad + place for place in self.core)
        return self.code.either((low >= 0) & (high < wide.size) & (x + self.stencil.strip <= wide.outputs))

    def sum(self, source: Pointer, weights: Pointer, pixel: tuple[Term, Term, Term], is_inner: bool) -> list[Term]:
        code, stencil, wide, (z, y, x) = self.code, self.stencil, self.axes[2], pixel
        sums = [code.variable(code.vector(0.0)) for _ in range(stencil.strip)]
        for offset, run, number in self._runs(z, y):
            left = x * stencil.step - wide.pad + run * (stencil.taps * stencil.dilation)
            taps = weights + number * (stencil.group * stencil.taps * code.lanes)
            self._add_run(sums, (source + left * wide.stride + offset).of(self.element), left, taps, is_inner)
        return [total.get() for total in sums]

    def _runs(self, z: Term, y: Term) -> Iterator[tuple[Term, Term | int, Term]]:
        """Each run of taps on a row that is not padding: the row's offset, and its number in the row and overall."""
        code, job, region, (deep, high, _) = self.code, self.job, self.region, self.axes
        for row in code.range(job.rows):
            height = y * high.step - high.pad + row * high.dilation
            with code.when(_is_within(height, high.size)):
                offset = ((height + region.row_shift) & region.row_mask) * high.stride
                if self.stencil.is_plain:
                    yield offset, 0, row
                    continue
                for plane in code.range(job.planes):
                    depth = z * deep.step - deep.pad + plane * deep.dilation
                    for run in code.range(_is_within(depth, deep.size).select(job.runs, 0)):
                        yield offset + depth * deep.stride, run, (plane * job.rows + row) * job.runs + run

    def _load(self, start: Pointer, left: Term, place: int, is_inner: bool) -> Term:
        wide = self.axes[2]
        source = start.plus_bytes(wide.stride * place)
        if not (is_inner and self.core[0] <= place <= self.core[1]):
            address = _is_within(left + place, wide.size).select(source.address, self.padding.address)
            source = Pointer.at(address, self.element)
        return load_floats(source, self.code.lanes, self.stencil.dtype, self.zero_point, self.mask)

    def _add_run(self, sums: Sequence[Variable], start: Pointer, left: Term, weights: Pointer, is_inner: bool) -> None:
        code, stencil, inputs = self.code, self.stencil, {}
        for turn in range(stencil.group):
            taps: dict[int, Term] = {}
            for place, readers in sorted(self.readers.items()):
                if place not in inputs:
                    inputs[place] = self._load(start, left, place, is_inner)
                value = inputs[place].shuffle([lane ^ turn for lane in range(code.lanes)])
                for output, tap in readers:
                    if tap not in taps:
                        taps[tap] = (weights + (turn * stencil.taps + tap) * code.lanes).load(code.lanes)
                    total = value.times_plus(taps[tap], sums[output])
                    # LLVM would load the whole row first, and so spill sums from 16 registers.
                    sums[output].set(code.update(total, "") if code.machine.registers == 16 else total)


def _is_within(place: Term, size: Term) -> Term:
    return Term(place.builder, place.builder.icmp_unsigned("<", place.raw, size.raw))
