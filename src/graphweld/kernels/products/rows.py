"""Packs a block of rows of the left-hand matrix. For a convolution, a row is the window around one output pixel."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from graphweld.kernels.language import F32, I8, I32, Code, Pointer, Term, Variable
from graphweld.kernels.products.pairing import balance_row
from graphweld.kernels.products.tiles import BF16, INT8, PAIRED, Arithmetic

_MOST_UNROLLED = 9


class Rows(NamedTuple):
    address: Any
    pitch: Any  # for windows, the stride between images
    depth: Any
    scales: Any  # of the rows of `PAIRED` weights
    zero_point: Any  # the address of the byte that stands for zero in 8-bit input


class WindowAxis(NamedTuple):
    """Three of these follow `Rows` for a convolution."""

    size: Any
    stride: Any
    outputs: Any
    step: Any
    pad: Any
    dilation: Any


class Taps(NamedTuple):
    """How many taps lie along each of three axes. Along the last, a tap reads a run of `pixels` at once."""

    counts: tuple[int, ...]
    pixels: int
    channels: int


def pack_rows(code: Code, arithmetic: Arithmetic, dtype: str, taps: Taps | None) -> None:
    """Writes may run up to three vectors past a row. Returns 1 if `PAIRED` rows have to be packed `unbalanced`."""
    record, offset, first, count, target, pitch, terms, spare, unbalanced = code.parameters(9)
    rows, element = code.read(Rows, record), F32 if dtype == "float32" else I8
    origin = Pointer.at(rows.address + offset, element)
    zero = code.vector(0.0).lane(0) if element == F32 else Pointer.at(rows.zero_point)[0]
    as_it_is = (arithmetic, dtype) == (INT8, "uint8") or (element == F32 and arithmetic not in (PAIRED, BF16))
    walk = _WindowWalk(code, taps, record, origin, rows.pitch, first, zero) if taps else None
    failed = code.variable(0)
    for index in code.range(count):
        packed = Pointer.at(target + index * pitch, element)
        if walk is None:
            source = origin.plus_bytes((first + index) * rows.pitch)
        else:
            source = packed if as_it_is else Pointer.at(spare, element)
            walk.gather(source)
            if as_it_is:
                continue
        if arithmetic == PAIRED:
            scales = Pointer.at(rows.scales, F32)
            for plainly in code.either(unbalanced.differs(0)):
                if plainly:
                    for at in code.range(0, rows.depth + 2, code.lanes):
                        value = (source + at).load(code.lanes, code.lanes_below(rows.depth - at))
                        (packed + at).store(value * (scales + at).load(code.lanes))
                else:
                    bad = balance_row(code, source, packed, rows.depth, scales, Pointer.at(terms, F32) + index * 2)
                    failed.set(bad.select(1, failed))
        else:
            _convert(code, arithmetic, dtype, source, packed, rows.depth, zero)
    code.leave(failed)


def _convert(
    code: Code, arithmetic: Arithmetic, dtype: str, source: Pointer, target: Pointer, depth: Term, zero: Term
) -> None:
    lanes = code.lanes * {INT8: 4, BF16: 2}.get(arithmetic, 1)
    for at, mask in code.vectors(depth, lanes):
        value = (source + at).load(lanes, mask)
        if arithmetic == INT8:
            (target + at).store(value ^ -128 if dtype == "int8" else value)
        elif arithmetic == BF16:
            low, high = (value.shuffle(range(start, start + code.lanes)) for start in (0, code.lanes))
            target.plus_bytes(at * 2).store(code.assembly("vcvtne2ps2bf16 $1, $2, $0", "=v,v,v", low.type, low, high))
        elif dtype == "float32":
            (target + at).store(value)
        else:
            unsigned = dtype == "uint8"
            (target.of(F32) + at).store((value.to(I32, unsigned) - zero.to(I32, unsigned)).to(F32))


class _WindowWalk:
    """Moves from one output pixel to the next."""

    def __init__(
        self, code: Code, taps: Taps, record: Term, origin: Pointer, pitch: Term, first: Term, zero: Term
    ) -> None:
        self.code, self.taps, self.origin, self.pitch, self.zero = code, taps, origin, pitch, zero
        self.lanes, self.run = code.lanes * (1 if origin.element == F32 else 4), taps.pixels * taps.channels
        start = record + 8 * len(Rows._fields)
        self.axes = [code.read(WindowAxis, start + 8 * len(WindowAxis._fields) * index) for index in range(3)]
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
