"""Packs a block of rows of the left-hand matrix. For a convolution, a row is the window around one output pixel."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from graphweld.kernels.generated.language import F32, I8, I32, Code, Pointer, Term
from graphweld.kernels.generated.products.pairing import balance_row
from graphweld.kernels.generated.products.tiles import BF16, INT8, PAIRED, Arithmetic


class Rows(NamedTuple):
    address: Any
    pitch: Any  # for windows, the stride between images
    depth: Any
    scales: Any  # of the rows of `PAIRED` weights
    zero_point: Any  # the address of the byte that stands for zero in 8-bit input


class WindowAxis(NamedTuple):
    size: Any
    stride: Any
    outputs: Any
    step: Any
    pad: Any
    taps: Any
    dilation: Any


class Windows(NamedTuple):
    """Follows `Rows`, and is followed by three axes. Along the last, each tap reads a run of `pixels` at once."""

    channels: Any
    pixels: Any


def pack_rows(code: Code, arithmetic: Arithmetic, dtype: str, windowed: bool) -> None:
    """Writes may run up to three vectors past a row. Returns 1 if `PAIRED` rows have to be packed `unbalanced`."""
    record, offset, first, count, target, pitch, terms, spare, unbalanced = code.parameters(9)
    rows, element = code.read(Rows, record), F32 if dtype == "float32" else I8
    origin = Pointer.at(rows.address + offset, element)
    zero = code.vector(0.0).lane(0) if element == F32 else Pointer.at(rows.zero_point)[0]
    as_it_is = (arithmetic, dtype) == (INT8, "uint8") or (element == F32 and arithmetic not in (PAIRED, BF16))
    walk = _WindowWalk(code, record, origin, rows.pitch, first, zero) if windowed else None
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

    def __init__(self, code: Code, record: Term, origin: Pointer, pitch: Term, first: Term, zero: Term) -> None:
        self.code, self.origin, self.pitch, self.zero = code, origin, pitch, zero
        start = record + 8 * len(Rows._fields)
        self.windows = code.read(Windows, start)
        start += 8 * len(Windows._fields)
        self.axes = [code.read(WindowAxis, start + 8 * len(WindowAxis._fields) * index) for index in range(3)]
        self.positions = []
        for axis in reversed(self.axes):
            first, position = divmod(first, axis.outputs)
            self.positions.insert(0, code.variable(position))
        self.image = code.variable(first)

    def gather(self, target: Pointer) -> None:
        code, (deep, high, wide), (channels, pixels) = self.code, self.axes, self.windows
        filled, image = code.variable(0), self.origin.plus_bytes(self.image * self.pitch)
        for z in self._taps(0):
            for y in self._taps(1):
                inside = (z >= 0) & (z < deep.size) & (y >= 0) & (y < high.size)
                for x in self._taps(2):
                    source = image.plus_bytes(z * deep.stride + y * high.stride + x * wide.stride)
                    low, end = -x * channels, inside.select((wide.size - x).at_most(pixels) * channels, 0)
                    self._copy_run(source, target + filled, pixels * channels, low, end)
                    filled.set(filled + pixels * channels)
        self._advance()

    def _taps(self, index: int) -> Iterator[Term]:
        axis = self.axes[index]
        for tap in self.code.range(axis.taps):
            yield self.positions[index] * axis.step - axis.pad + tap * axis.dilation

    def _copy_run(self, source: Pointer, target: Pointer, length: Term, low: Term, end: Term) -> None:
        """Elements outside `low` to `end` lie in the padding."""
        code = self.code
        lanes = code.lanes * (1 if source.element == F32 else 4)
        for is_whole in code.either((low <= 0) & (end >= length)):
            if is_whole:
                for at, mask in code.vectors(length, lanes):
                    (target + at).store((source + at).load(lanes, mask))
                continue
            for at in code.range(0, length, lanes):
                mask = code.lanes_below((end - at).at_least(0), lanes) & ~code.lanes_below(
                    (low - at).at_most(lanes), lanes
                )
                (target + at).store(mask.select((source + at).load(lanes, mask), self.zero))

    def _advance(self) -> None:
        carry = self.code.integer(1)
        for position, axis in zip(reversed(self.positions), reversed(self.axes), strict=True):
            moved = position + carry
            wraps = moved.equals(axis.outputs)
            position.set(wraps.select(0, moved))
            carry = wraps.select(1, 0)
        self.image.set(self.image + carry)
