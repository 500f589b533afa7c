"""How weights are stored. A panel has a lane for each column, and holds a few terms of that column in each lane."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from llvmlite import ir

from graphweld.kernels.language import F32, I16, I32, Code, Pointer, Term
from graphweld.kernels.language.halves import narrow_to_half, widen_half
from graphweld.operators.block_matrix import FP4_LEVELS, NF4_LEVELS


@dataclass(frozen=True)
class Blocks:
    """Each `size` terms of a column share a scale and a zero point, which a panel holds ahead of their codes.

    Without `zeros`, the zero point is the middle code.
    """

    size: int
    scales: "WeightFormat"
    zeros: "WeightFormat | None" = None


@dataclass(frozen=True)
class WeightFormat:
    """`widen` turns a vector as stored into float32. `narrow` is its inverse, for values that the format holds.

    A format with `code_bits` stores codes in `blocks`. A weight is its code less the zero point, or else its entry in
    `levels`, times the scale. With two `adjacent_words`, a column fills two neighbouring lanes.
    """

    name: str
    bits: int
    terms_per_lane: int = 1
    dtype: str = "float32"
    widen: Callable[[Code, Term], Term] | None = field(default=None, repr=False)
    narrow: Callable[[Code, Term], Term] | None = field(default=None, repr=False)
    code_bits: int = 0
    levels: tuple[float, ...] = field(default=(), repr=False)
    blocks: Blocks | None = None
    adjacent_words: int = 1

    @property
    def lane_bytes(self) -> int:
        return self.bits * self.terms_per_lane // 8

    @property
    def middle_code(self) -> int:
        return 1 << (self.code_bits - 1)

    @property
    def header_bytes(self) -> int:
        """Of one column of a block."""
        return sum(part.lane_bytes for part in (self.blocks.scales, self.blocks.zeros) if part) if self.blocks else 0

    def column_bytes(self, terms: int) -> int:
        return terms * self.bits // 8 + (terms // self.blocks.size * self.header_bytes if self.blocks else 0)

    def load(self, code: Code, panel: Pointer, vector: Term | int) -> Term:
        """A vector of the panel, as float32 or else as the bits that it holds."""
        element = F32 if self.lane_bytes == 4 else ir.IntType(8 * self.lane_bytes)
        stored = (panel.of(element) + vector * code.lanes).load(code.lanes)
        return self.widen(code, stored) if self.widen else stored

    def in_bytes(self, size: int) -> "WeightFormat":
        """The same codes, one to a byte, in blocks of this size with float32 scales."""
        assert self.blocks is not None
        return replace(self, bits=8, terms_per_lane=4, blocks=Blocks(size, FLOAT32, self.blocks.zeros and FLOAT32))

    def load_header(self, code: Code, block: Pointer, vectors: Term | int, vector: Term | int) -> "Header":
        """Of one vector of columns, in a block of a panel that is `vectors` wide."""
        assert self.blocks is not None
        scales, zeros = self.blocks.scales, self.blocks.zeros
        behind = block.plus_bytes(vectors * (code.lanes * scales.lane_bytes))
        return Header(scales.load(code, block, vector), zeros.load(code, behind, vector) if zeros else None)

    def dequantize(self, code: Code, words: Term, term: int, header: "Header") -> Term:
        """One of the terms that each lane of `words` holds."""
        shift = term * self.bits
        if self.levels:
            return _look_up(code, self.levels, words >> shift) * header.scale
        # Masking a code where it lies saves a shift, since a multiply-add has to follow anyway.
        low = shift % 16
        masked = ((words >> (shift - low)) & (((1 << self.bits) - 1) << low)).to(F32)
        if header.zero is None:  # a power of two, so its product with the scale is exact
            return masked.times_plus(header.scale * 2.0**-low, header.scale * -self.middle_code)
        return masked.times_plus(2.0**-low, -header.zero) * header.scale


class Header(NamedTuple):
    scale: Term
    zero: Term | None


def _look_up(code: Code, levels: tuple[float, ...], index: Term) -> Term:
    """Reads the low four bits of each lane."""

    def permute(name: str, first: int) -> Term:
        vector = ir.VectorType(F32, code.lanes)
        table = Term(code.builder, ir.Constant(vector, list(levels[first : first + code.lanes])))
        return code.intrinsic(name, vector, table, index)

    if code.machine.has("avx512bw"):
        return permute("llvm.x86.avx512.permvar.sf.512", 0)
    if code.machine.has("avx2") and code.lanes == 8:
        return (index << 28 < 0).select(permute("llvm.x86.avx2.permps", 8), permute("llvm.x86.avx2.permps", 0))
    choices = [code.vector(level) for level in levels]
    for bit in range(4):
        is_set = index << (31 - bit) < 0
        choices = [is_set.select(odd, even) for even, odd in zip(choices[::2], choices[1::2], strict=True)]
    return choices[0]


def _codes(name: str, bits: int, levels: tuple[float, ...] = ()) -> WeightFormat:
    return WeightFormat(name, bits, 32 // bits, "uint8", code_bits=bits, levels=levels, blocks=Blocks(32, FLOAT32))


FLOAT32 = WeightFormat("f32", 32)
FLOAT16 = WeightFormat("f16", 16, dtype="float16", widen=widen_half, narrow=narrow_to_half)
BFLOAT16 = WeightFormat(
    "bf16",
    16,
    dtype="bfloat16",
    widen=lambda _, stored: (stored.to(I32, unsigned=True) << 16).reinterpret(F32),
    narrow=lambda _, value: (value.reinterpret(I32) >> 16).to(I16),
)
# For zero points.
UINT8 = WeightFormat("uint8", 8, dtype="uint8", widen=lambda _, stored: stored.to(I32, unsigned=True).to(F32))

BFLOAT16_PAIRS = WeightFormat("bf16 pairs", 16, 2, "bfloat16")
INT16_PAIRS = WeightFormat("int16 pairs", 16, 2, "int16")
INT8_QUADS = WeightFormat("int8 quads", 8, 4, "int8")
BFLOAT16_QUADS = replace(BFLOAT16_PAIRS, name="bf16 quads", adjacent_words=2)
INT8_OCTETS = replace(INT8_QUADS, name="int8 octets", adjacent_words=2)

Q2, Q4, Q8 = _codes("q2", 2), _codes("q4", 4), _codes("q8", 8)
FP4, NF4 = _codes("fp4", 4, FP4_LEVELS), _codes("nf4", 4, NF4_LEVELS)

# A row that multiplies in float32 takes any of these, and widens it in registers.
FLOATS = FLOAT32, BFLOAT16, FLOAT16
WIDENED = (*FLOATS, Q2, Q4, Q8, FP4, NF4)
