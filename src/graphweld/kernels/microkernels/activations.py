"""How the rows on the left of a product are stored for its inner loop, which reads them as 32-bit words."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from llvmlite import ir

from graphweld.kernels.language import F32, I8, I16, I32, Code, Pointer, Term
from graphweld.kernels.language.maths import ROUNDER
from graphweld.kernels.language.values import BF16
from graphweld.kernels.microkernels.formats import WeightFormat

# This many products of a 4-bit code and a byte fit 16 bits in pairs.
GROUP = 32
# A group's codes are followed by its scale and its sum.
GROUP_TRAILER_WORDS = 2
# The reciprocal of a smaller scale would overflow, so a smaller group counts as about zero.
_SMALLEST_SCALE = 2.0**-126


class Row(NamedTuple):
    """A row to convert. Writes may run up to a vector past the target."""

    source: Pointer
    dtype: str
    depth: Term
    zero: Term  # what stands for zero in 8-bit input
    target: Pointer
    weights: WeightFormat


@dataclass(frozen=True)
class Activations:
    """Input of the type `as_stored` needs no conversion. Sums of integers become float32 when they are complete."""

    name: str
    terms_per_word: int
    convert: Callable[[Code, Row], None] = field(repr=False)
    as_stored: str = ""
    sums_integers: bool = False


def _less_zero(row: Row, value: Term) -> Term:
    unsigned = row.dtype == "uint8"
    return value.to(I32, unsigned) - row.zero.to(I32, unsigned)


def _to_float32(code: Code, row: Row) -> None:
    for at, mask in code.vectors(row.depth):
        value = (row.source + at).load(code.lanes, mask)
        (row.target.of(F32) + at).store(value if row.dtype == "float32" else _less_zero(row, value).to(F32))


def _to_bfloat16(code: Code, row: Row) -> None:
    for at, mask in code.vectors(row.depth, 2 * code.lanes):
        value = (row.source + at).load(2 * code.lanes, mask)
        if code.machine.is_arm:
            rounded = Term(code.builder, code.builder.fptrunc(value.raw, ir.VectorType(BF16, value.lanes)))
        else:
            low, high = (value.shuffle(range(start, start + code.lanes)) for start in (0, code.lanes))
            rounded = code.assembly("vcvtne2ps2bf16 $1, $2, $0", "=v,v,v", low.type, low, high)
        row.target.plus_bytes(at * 2).store(rounded)


def _to_bytes(code: Code, row: Row, dtype: str = "uint8") -> None:
    """Input of the other signedness moves by 128."""
    for at, mask in code.vectors(row.depth, 4 * code.lanes):
        value = (row.source + at).load(4 * code.lanes, mask)
        (row.target.of(I8) + at).store(value if row.dtype == dtype else value ^ -128)


def _to_signed_bytes(code: Code, row: Row) -> None:
    _to_bytes(code, row, "int8")


def _to_int16(code: Code, row: Row) -> None:
    for at, mask in code.vectors(row.depth, 2 * code.lanes):
        (row.target.of(I16) + at).store(_less_zero(row, (row.source + at).load(2 * code.lanes, mask)).to(I16))


def group_size(weights: WeightFormat) -> int:
    assert weights.blocks is not None
    return min(weights.blocks.size, GROUP)


def _quantize_groups(code: Code, row: Row) -> None:
    """Each group gets codes within 127 and a scale of its own. The depth is a whole number of groups.

    Its sum makes up for the zero point of the weights. If that is the middle code, the sum is scaled beforehand.
    """
    weights, lanes, size = row.weights, code.lanes, group_size(row.weights)
    assert weights.blocks is not None
    # A mask takes every second or fourth code from a word of weights, so the activations follow in that order.
    stride = 8 // weights.code_bits
    order = [
        word + first + stride * at for word in range(0, size, 4 * stride) for first in range(stride) for at in range(4)
    ]
    for group in code.range(row.depth // size):
        values = [(row.source + (group * size + at)).load(lanes) for at in range(0, size, lanes)]
        # Compared as integers, a NaN is the largest, and so reaches the result through the scale.
        sizes = [abs(value).reinterpret(I32) for value in values]
        peak = functools.reduce(Term.at_least, sizes).fold(Term.at_least).reinterpret(F32)
        # Rounded up to 12 bits, the scale has an exact product with the sum.
        scale = (peak * (1 / 127)).reinterpret(I32).at_most(0x7FC00000) + 0xFFF & -0x1000
        inverse, rounder = 1.0 / scale.reinterpret(F32).at_least(_SMALLEST_SCALE), code.vector(ROUNDER)
        codes = [(value * inverse + rounder).reinterpret(I32) - rounder.reinterpret(I32) for value in values]
        total = functools.reduce(Term.__add__, codes).fold(Term.__add__).lane(0)
        while len(codes) > 1:
            codes = [low.shuffle(range(2 * low.lanes), high) for low, high in zip(codes[::2], codes[1::2], strict=True)]
        target = row.target.of(F32) + group * (size // 4 + GROUP_TRAILER_WORDS)
        target.store(codes[0].at_least(-128).at_most(127).to(I8).shuffle(order))
        target[size // 4] = step = scale.reinterpret(F32).lane(0)
        target[size // 4 + 1] = total.to(F32) * (1.0 if weights.blocks.zeros else step * -weights.middle_code)


FLOAT32 = Activations("f32", 1, _to_float32, as_stored="float32")
# Scaled to the size of the weights: see `products/pairing.py`.
BALANCED = Activations("f32 paired", 1, _to_float32)
BFLOAT16 = Activations("bf16", 2, _to_bfloat16)
UINT8 = Activations("int8", 4, _to_bytes, as_stored="uint8", sums_integers=True)
INT8 = Activations("int8", 4, _to_signed_bytes, as_stored="int8", sums_integers=True)
# 8-bit input less its zero point.
INT16 = Activations("int8 as int16", 2, _to_int16, sums_integers=True)
INT8_GROUPS = Activations("int8 groups", 4, _quantize_groups)
