"""Rows for AVX2 and AVX-VNNI. The steps take vectors of any width, so AVX-512 shares them.

They are written as instructions because the tiles use every register, and any other order spills.
"""

from collections.abc import Sequence

from graphweld.kernels.language import I8, I32, Code, Term
from graphweld.kernels.microkernels.activations import FLOAT32, INT8_GROUPS, INT16, UINT8
from graphweld.kernels.microkernels.formats import INT8_QUADS, INT16_PAIRS, Q2, Q4, Q8, WIDENED
from graphweld.kernels.microkernels.microkernel import Dot, InstructionSet, Microkernel
from graphweld.kernels.microkernels.portable import multiply_add

AVX2 = InstructionSet("AVX2", lambda machine: machine.lanes == 8)
AVX_VNNI = InstructionSet("AVX-VNNI", lambda machine: machine.lanes == 8 and machine.has("avxvnni"))
# A step of float32 has 20 instructions for 6 cycles, so a core that issues four a cycle has little room for the loop's.
_TRIP = 4


def add_int16_pairs(code: Code, sums: Term, terms: Sequence[Term], column: Sequence[Term]) -> Term:
    """8-bit products without VNNI. `vpmaddubsw` would saturate on them."""
    return code.update(sums, "vpmaddwd $4, $3, $1; vpaddd $1, $0, $0", terms[0], column[0], temporaries=1)


def _add_byte_pairs(code: Code, sums: Term | None, codes: Term, terms: Term) -> Term:
    """Codes of up to four bits cannot saturate."""
    if sums is None:
        return code.assembly("vpmaddubsw $2, $1, $0", "=v,v,v", codes.type, codes, terms)
    return code.update(sums, "vpmaddubsw $4, $3, $1; vpaddw $1, $0, $0", codes, terms, temporaries=1)


def _widen_pairs(code: Code, pairs: Term) -> Term:
    return code.assembly("vpmaddwd $2, $1, $0", "=v,v,v", pairs.type, pairs, code.vector(0x10001, I32))


def _add_signed_bytes(code: Code, sums: Term | None, codes: Term, terms: Term) -> Term:
    """With the codes' signs moved to the other side, a pair of products fits 16 bits."""
    signs = codes.reinterpret(I8)
    sizes = (signs < 0).select(-signs, signs).reinterpret(I32)
    if code.lanes == 8:
        moved = code.assembly("vpsignb $2, $1, $0", "=x,x,x", codes.type, terms, codes)
    else:
        moved = (signs < 0).select(-terms.reinterpret(I8), terms.reinterpret(I8)).reinterpret(I32)
    quads = _widen_pairs(code, _add_byte_pairs(code, None, sizes, moved))
    return quads if sums is None else code.update(sums, "vpaddd $2, $0, $0", quads)


def add_byte_quads(code: Code, sums: Term | None, codes: Term, terms: Term) -> Term:
    sums = code.vector(0, I32) if sums is None else sums
    if code.lanes == 16:
        return code.update(sums, "vpdpbusd $3, $2, $0", codes, terms)
    operands = sums.reinterpret(I32), codes.reinterpret(I8), terms.reinterpret(I8)
    return code.intrinsic("llvm.x86.avx512.vpdpbusd.256", operands[0].type, *operands).reinterpret(sums.element)


def add_int8_quads(code: Code, sums: Term, terms: Sequence[Term], column: Sequence[Term]) -> Term:
    return add_byte_quads(code, sums, terms[0], column[0])


NARROW_DOT = Dot(_add_byte_pairs, _widen_pairs)
SIGNED_DOT = Dot(_add_signed_bytes, centres=True)

MICROKERNELS = (
    Microkernel(AVX_VNNI, INT8_QUADS, UINT8, 6, 2, add_int8_quads, checks_itself=True, steps_per_trip=_TRIP),
    *(
        Microkernel(AVX_VNNI, weights, INT8_GROUPS, 6, 2, Dot(add_byte_quads), checks_itself=True)
        for weights in (Q2, Q4, Q8)
    ),
    *(Microkernel(AVX2, weights, FLOAT32, 6, 2, multiply_add, steps_per_trip=_TRIP) for weights in WIDENED),
    Microkernel(AVX2, INT16_PAIRS, INT16, 6, 2, add_int16_pairs),
    *(Microkernel(AVX2, weights, INT8_GROUPS, 6, 2, NARROW_DOT) for weights in (Q2, Q4)),
    Microkernel(AVX2, Q8, INT8_GROUPS, 4, 2, SIGNED_DOT),
)
