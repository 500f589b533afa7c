"""Rows for 64-bit Arm, alone and with the dot-product instructions."""

from llvmlite import ir

from graphweld.kernels.language import I8, I16, I32, Code, Term
from graphweld.kernels.microkernels import formats
from graphweld.kernels.microkernels.activations import FLOAT32, INT8_GROUPS
from graphweld.kernels.microkernels.formats import Q2, Q4, Q8, WIDENED
from graphweld.kernels.microkernels.microkernel import Dot, InstructionSet, Microkernel
from graphweld.kernels.microkernels.portable import multiply_add

NEON = InstructionSet("NEON", lambda machine: machine.is_arm)
# LLVM does not list the features of Apple's CPUs, all of which have this one.
DOTPROD = InstructionSet(
    "NEON dot product", lambda machine: machine.is_arm and (machine.has("dotprod") or machine.cpu.startswith("apple"))
)


def _add_quads(code: Code, sums: Term | None, codes: Term, terms: Term) -> Term:
    sums = code.vector(0, I32) if sums is None else sums
    name = "llvm.aarch64.neon.sdot.v4i32.v16i8"
    return code.intrinsic(name, sums.type, sums, codes.reinterpret(I8), terms.reinterpret(I8))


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


MICROKERNELS = (
    *(Microkernel(DOTPROD, weights, INT8_GROUPS, 4, 4, Dot(_add_quads), checks_itself=True) for weights in (Q2, Q4)),
    Microkernel(DOTPROD, Q8, INT8_GROUPS, 4, 4, Dot(_add_quads, centres=True), checks_itself=True),
    *(
        Microkernel(NEON, weights, FLOAT32, 6, 4, multiply_add, checks_itself=weights != formats.FLOAT32)
        for weights in WIDENED
    ),
    *(
        Microkernel(NEON, weights, INT8_GROUPS, 4, 4, Dot(_add_pairs, _widen_pairs), checks_itself=True)
        for weights in (Q2, Q4)
    ),
    Microkernel(NEON, Q8, INT8_GROUPS, 4, 4, Dot(_add_widened_pairs, centres=True), checks_itself=True),
)
