"""Rows for 64-bit Arm, alone and with the dot-product, i8mm and bf16 instructions."""

from collections.abc import Sequence

from llvmlite import ir

from graphweld.kernels.language import I8, I16, I32, Code, Term
from graphweld.kernels.language.values import BF16
from graphweld.kernels.microkernels import formats
from graphweld.kernels.microkernels.activations import BFLOAT16, FLOAT32, INT8, INT8_GROUPS
from graphweld.kernels.microkernels.formats import BFLOAT16_QUADS, INT8_OCTETS, INT8_QUADS, Q2, Q4, Q8, WIDENED
from graphweld.kernels.microkernels.matrices import Matrix
from graphweld.kernels.microkernels.microkernel import Dot, InstructionSet, Microkernel
from graphweld.kernels.microkernels.portable import multiply_add

NEON = InstructionSet("NEON", lambda machine: machine.is_arm)
# LLVM does not list the features of Apple's CPUs, all of which have this one.
DOTPROD = InstructionSet(
    "NEON dot product", lambda machine: machine.is_arm and (machine.has("dotprod") or machine.cpu.startswith("apple"))
)
I8MM = InstructionSet("NEON i8mm", lambda machine: DOTPROD.runs_on(machine) and machine.has("i8mm"))
NEON_BF16 = InstructionSet("NEON bf16", lambda machine: machine.is_arm and machine.has("bf16"))


def _add_bytes(code: Code, instruction: str, sums: Term, left: Term, right: Term) -> Term:
    name, operands = f"llvm.aarch64.neon.{instruction}.v4i32.v16i8", (left.reinterpret(I8), right.reinterpret(I8))
    return code.intrinsic(name, ir.VectorType(I32, 4), sums.reinterpret(I32), *operands).reinterpret(sums.element)


def _add_quads(code: Code, sums: Term | None, codes: Term, terms: Term) -> Term:
    return _add_bytes(code, "sdot", code.vector(0, I32) if sums is None else sums, codes, terms)


def _add_int8_quads(code: Code, sums: Term, terms: Sequence[Term], column: Sequence[Term]) -> Term:
    return _add_quads(code, sums, column[0], terms[0])


def _add_int8_square(code: Code, sums: Term, rows: Term, columns: Term) -> Term:
    return _add_bytes(code, "smmla", sums, rows, columns)


def _add_bfloat16_square(code: Code, sums: Term, rows: Term, columns: Term) -> Term:
    factors = (Term(code.builder, code.builder.bitcast(side.raw, ir.VectorType(BF16, 8))) for side in (rows, columns))
    return code.intrinsic("llvm.aarch64.neon.bfmmla", sums.type, sums, *factors)


def _add_int8_products(code: Code, sums: Term, terms: Sequence[Term], column: Sequence[Term]) -> Term:
    """Two products of -128 by -128 do not fit 16 bits, so each is widened as it is added."""
    total = sums.reinterpret(I32)
    for first in range(2):
        left, right = (side[0].reinterpret(I16).shuffle(range(first, 8, 2)).reinterpret(I8) for side in (terms, column))
        total += _widen_pairs(code, left.to(I16) * right.to(I16))
    return total.reinterpret(sums.element)


def _add_pairs(code: Code, sums: Term | None, codes: Term, terms: Term) -> Term:
    products = codes.reinterpret(I8).to(I16) * terms.reinterpret(I8).to(I16)
    halves = products.shuffle(range(8)), products.shuffle(range(8, 16))
    pairs = code.intrinsic("llvm.aarch64.neon.addp.v8i16", ir.VectorType(I16, 8), *halves)
    return pairs if sums is None else sums + pairs


def _widen_pairs(code: Code, pairs: Term) -> Term:
    return code.intrinsic("llvm.aarch64.neon.saddlp.v4i32.v8i16", ir.VectorType(I32, 4), pairs)


def _add_widened_pairs(code: Code, sums: Term | None, codes: Term, terms: Term) -> Term:
    quads = _widen_pairs(code, _add_pairs(code, None, codes, terms))
    return quads if sums is None else sums + quads


_SMMLA = Matrix(_add_int8_square)

# Groups have tiles of two vectors, since LLVM spills in wider ones.
MICROKERNELS = (
    Microkernel(NEON_BF16, BFLOAT16_QUADS, BFLOAT16, 6, 4, Matrix(_add_bfloat16_square), 2, 0.5, checks_itself=True),
    Microkernel(I8MM, INT8_OCTETS, INT8, 6, 4, _SMMLA, 2, 0.5, checks_itself=True),
    *(
        Microkernel(I8MM, weights, INT8_GROUPS, 6, 2, Dot(_add_quads, None, weights == Q8, _SMMLA), checks_itself=True)
        for weights in (Q2, Q4, Q8)
    ),
    Microkernel(DOTPROD, INT8_QUADS, INT8, 6, 4, _add_int8_quads, checks_itself=True),
    Microkernel(NEON, INT8_QUADS, INT8, 6, 3, _add_int8_products, cost=3.0, checks_itself=True),
    *(Microkernel(DOTPROD, weights, INT8_GROUPS, 6, 2, Dot(_add_quads), checks_itself=True) for weights in (Q2, Q4)),
    Microkernel(DOTPROD, Q8, INT8_GROUPS, 6, 2, Dot(_add_quads, centres=True), checks_itself=True),
    *(
        Microkernel(NEON, weights, FLOAT32, 6, 4, multiply_add, checks_itself=weights != formats.FLOAT32)
        for weights in WIDENED
    ),
    *(
        Microkernel(NEON, weights, INT8_GROUPS, 6, 2, Dot(_add_pairs, _widen_pairs), checks_itself=True)
        for weights in (Q2, Q4)
    ),
    Microkernel(NEON, Q8, INT8_GROUPS, 6, 2, Dot(_add_widened_pairs, centres=True), checks_itself=True),
)
