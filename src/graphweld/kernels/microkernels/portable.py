"""Rows in LLVM's own operations, for any CPU. The tiles fit 16 registers."""

from collections.abc import Sequence

from graphweld.kernels.language import I16, I32, Code, Term
from graphweld.kernels.microkernels.activations import FLOAT32, INT8_GROUPS
from graphweld.kernels.microkernels.formats import Q2, Q4, Q8, WIDENED
from graphweld.kernels.microkernels.microkernel import Dot, InstructionSet, Microkernel

PORTABLE = InstructionSet("portable", lambda _: True)


def multiply_add(code: Code, sums: Term, terms: Sequence[Term], column: Sequence[Term]) -> Term:
    return terms[0].times_plus(column[0], sums)


def _pair_sums(codes: Term, terms: Term) -> Term:
    """Of signed bytes."""
    left, right = codes.reinterpret(I16), terms.reinterpret(I16)
    return (left << 8 >> 8) * (right << 8 >> 8) + (left >> 8) * (right >> 8)


def _widen_pairs(code: Code, pairs: Term) -> Term:
    words = pairs.reinterpret(I32)
    return (words << 16 >> 16) + (words >> 16)


def _add_narrow(code: Code, sums: Term | None, codes: Term, terms: Term) -> Term:
    pairs = _pair_sums(codes, terms)
    return pairs if sums is None else sums + pairs


def _add_wide(code: Code, sums: Term | None, codes: Term, terms: Term) -> Term:
    quads = _widen_pairs(code, _pair_sums(codes, terms))
    return quads if sums is None else sums + quads


MICROKERNELS = (
    *(Microkernel(PORTABLE, weights, FLOAT32, 6, 2, multiply_add) for weights in WIDENED),
    *(Microkernel(PORTABLE, weights, INT8_GROUPS, 4, 2, Dot(_add_narrow, _widen_pairs)) for weights in (Q2, Q4)),
    Microkernel(PORTABLE, Q8, INT8_GROUPS, 4, 2, Dot(_add_wide, centres=True)),
)
