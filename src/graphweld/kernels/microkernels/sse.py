"""Rows for SSE2. Its float32 and 4-bit products are the portable ones."""

from collections.abc import Sequence

from graphweld.kernels.language import I16, I32, Code, Term
from graphweld.kernels.microkernels.activations import INT16
from graphweld.kernels.microkernels.formats import INT16_PAIRS
from graphweld.kernels.microkernels.microkernel import InstructionSet, Microkernel

SSE = InstructionSet("SSE2", lambda machine: machine.is_x86 and machine.lanes == 4)


def _add_int16_pairs(code: Code, sums: Term, terms: Sequence[Term], column: Sequence[Term]) -> Term:
    integers, factors = sums.reinterpret(I32), (side[0].reinterpret(I16) for side in (terms, column))
    return (integers + code.intrinsic("llvm.x86.sse2.pmadd.wd", integers.type, *factors)).reinterpret(sums.element)


MICROKERNELS = (Microkernel(SSE, INT16_PAIRS, INT16, 6, 2, _add_int16_pairs),)
