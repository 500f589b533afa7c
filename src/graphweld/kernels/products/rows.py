"""Packs a block of rows of the left-hand matrix. For a convolution, a row is the window around one output pixel."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from graphweld.kernels.arguments import Arguments, Input, Integer, Output, Table
from graphweld.kernels.language import F32, I8, I64, Code, Pointer, Term, Variable
from graphweld.kernels.microkernels.activations import Row
from graphweld.kernels.microkernels.microkernel import Microkernel
from graphweld.kernels.products.pairing import balance_row

_MOST_UNROLLED = 9
# In place of the scale of a row that cannot be paired.
UNBALANCED = -1.0


class Rows(Arguments):
    first: Input
    pitch: Integer  # for windows, the stride between images
    depth: Integer  # as packed
    scales: Input[np.float32]  # this and the next two are fields of `Weights`
    least_spread: Input[np.float32]
    order: Input[np.int32]
    zero_point: Input  # the byte that stands for zero in 8-bit input
    windows: Table  # three of `WindowAxis`, for a convolution


def plain_rows(first: Term, pitch: Term, depth: Term) -> Rows:
    return Rows(
        first=first, pitch=pitch, depth=depth, scales=None, least_spread=None, order=None, zero_point=None, windows=()
    )


class RowBlock(Arguments):
    """The parameters of `pack_rows`."""

    source: Input  # `Rows`
    offset: Integer
    first: Integer
    count: Integer
    target: Output
    pitch: Integer
    terms: Output[np.float32]  # two for each paired row
    spare: Output  # room for a row as it is gathered
    unbalanced: Integer


class WindowAxis(Arguments):
    size: Integer
    stride: Integer
    outputs: Integer
    step: Integer
    pad: Integer
    dilation: Integer


class Taps(NamedTuple):
    """How many taps lie along each of three axes. Along the last, a tap reads a run of `pixels` at once."""

    counts: tuple[int, ...]
    pixels: int
    channels: int


def pack_rows(code: Code, kernel: Microkernel, dtype: str, taps: Taps | None, reorders: bool = False) -> None:
    """Writes may run up to three vectors past a row. Returns 1 if a row cannot be paired."""
    block = RowBlock.parameters(code)
    rows, element = code.read(Rows, block.source), F32 if dtype == "float32" else I8
    origin = (rows.first + block.offset).of(element)
    zero = code.vector(0.0).lane(0) if element == F32 else rows.zero_point[0]
    as_it_is = dtype == kernel.activations.as_stored
    walk = _WindowWalk(code, taps, rows.windows, origin, rows.pitch, block.first, zero) if taps else None
    failed = code.variable(0)
    for index in code.range(block.count):
        packed = (block.target + index * block.pitch).of(element)
        source = origin.plus_bytes((block.first + index) * rows.pitch)
        if walk or reorders:
            gathered = packed if as_it_is else block.spare.of(element)
            if walk:
                walk.gather(gathered)
            else:
                _reorder(code, rows, source, gathered)
            if as_it_is:
                continue
            source = gathered
        if kernel.is_paired:
            terms = block.terms + index * 2
            for plainly in code.either(block.unbalanced.differs(0)):
                if plainly:
                    terms[1] = UNBALANCED
                    for at in code.range(0, rows.depth + 2, code.lanes):
                        value = (source + at).load(code.lanes, code.lanes_below(rows.depth - at))
                        (packed + at).store(value * (rows.scales + at).load(code.lanes))
                else:
                    is_bad = balance_row(code, source, packed, rows.depth, rows.scales, rows.least_spread[0], terms)
                    terms[1] = is_bad.select(UNBALANCED, terms[1])
                    failed.set(is_bad.select(1, failed))
        else:
            kernel.activations.convert(code, Row(source, dtype, rows.depth, zero, packed, kernel.weights))
    code.leave(failed)


def _reorder(code: Code, rows: Rows, source: Pointer, target: Pointer) -> None:
    for at in code.range(rows.depth):
        term = rows.order[at].to(I64)
        target[at] = (term < 0).select(0.0, source[term.at_least(0)])


class _WindowWalk:
    """Moves from one output pixel to the next."""

    def __init__(
        self, code: Code, taps: Taps, axes: Pointer, origin: Pointer, pitch: Term, first: Term, zero: Term
    ) -> None:
        self.code, self.taps, self.origin, self.pitch, self.zero = code, taps, origin, pitch, zero
        self.lanes, self.run = code.lanes * (1 if origin.element == F32 else 4), taps.pixels * taps.channels
        self.axes = [code.read(WindowAxis, axes + WindowAxis.word_count() * index) for index in range(3)]
        self.positions: list[Variable] = []
        for axis in reversed(self.axes):
            first, position = divmod(first, axis.outputs)
            self.positions.insert(0, code.variable(position))
        self.image = code.variable(first)

    def gather(self, target: Pointer) -> None:
        code, image = self.code, self.origin.plus_bytes(self.image * self.pitch)
        corner = [position * axis.step - axis.pad for position, axis in zip(self.positions, self.axes, strict=True)]
        inside = corner[2] + self.taps.pixels <= self.axes[2].size
        for start, axis, count, extra in zip(
            corner, self.axes, self.taps.counts, (0, 0, self.taps.pixels - 1), strict=True
        ):
            inside &= (start >= 0) & (start + axis.dilation * (count - 1) + extra < axis.size)
        for is_inside in code.either(inside):
            for index, (z, y, x) in self._places(corner, unrolled=is_inside):
                source = image.plus_bytes(z * self.axes[0].stride + y * self.axes[1].stride + x * self.axes[2].stride)
                if is_inside:
                    self._copy_run(source, target + index * self.run)
                else:
                    self._copy_clipped_run(source, target + index * self.run, z, y, x)
        self._advance()

    def _places(self, corner: Sequence[Term], unrolled: bool) -> Iterator[tuple[Term | int, list[Term]]]:
        counts = self.taps.counts
        steps: Any = range if unrolled and math.prod(counts) <= _MOST_UNROLLED else self.code.range
        for z in steps(counts[0]):
            for y in steps(counts[1]):
                for x in steps(counts[2]):
                    place = zip(corner, self.axes, (z, y, x), strict=True)
                    yield (z * counts[1] + y) * counts[2] + x, [at + axis.dilation * tap for at, axis, tap in place]

    def _copy_run(self, source: Pointer, target: Pointer) -> None:
        code, lanes = self.code, self.lanes
        whole = self.run - self.run % lanes
        steps: Any = range if whole <= _MOST_UNROLLED * lanes else code.range
        for at in steps(0, whole, lanes):
            (target + at).store((source + at).load(lanes))
        if whole < self.run:
            # The narrowest vector that holds the rest crosses the fewest cache lines.
            lanes = max(1 << (self.run - whole - 1).bit_length(), min(lanes, self.lanes // 4))
            (target + whole).store(
                (source + whole).load(lanes, code.lanes_below(code.integer(self.run - whole), lanes))
            )

    def _copy_clipped_run(self, source: Pointer, target: Pointer, z: Term, y: Term, x: Term) -> None:
        """Only the elements from `low` to `end` are there. The rest lie in the padding."""
        code, lanes, (deep, high, wide), (_, pixels, channels) = self.code, self.lanes, self.axes, self.taps
        inside = (z >= 0) & (z < deep.size) & (y >= 0) & (y < high.size)
        low, end = -x * channels, inside.select((wide.size - x).at_most(pixels) * channels, 0)
        for at in code.range(0, self.run, lanes):
            for is_whole in code.either((low <= at) & (at + lanes <= end)):
                if is_whole:
                    (target + at).store((source + at).load(lanes))
                    continue
                (target + at).store(self.zero.splat(lanes))
                with code.when((low < at + lanes) & (at < end)):
                    mask = code.lanes_below(end - at, lanes) & ~code.lanes_below((low - at).at_least(0), lanes)
                    (target + at).store(mask.select((source + at).load(lanes, mask), self.zero))

    def _advance(self) -> None:
        carry = self.code.integer(1)
        for position, axis in zip(reversed(self.positions), reversed(self.axes), strict=True):
            moved = position + carry
            wraps = moved.equals(axis.outputs)
            position.set(wraps.select(0, moved))
            carry = wraps.select(1, 0)
        self.image.set(self.image + carry)
