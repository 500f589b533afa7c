"""Rows for AVX-512, alone and with VNNI, BF16 or Zen's spare adders."""

from collections.abc import Sequence

from graphweld.kernels.language import Code, Term
from graphweld.kernels.microkernels import formats
from graphweld.kernels.microkernels.activations import BALANCED, BFLOAT16, FLOAT32, INT8_GROUPS, INT16, UINT8
from graphweld.kernels.microkernels.avx2 import NARROW_DOT, SIGNED_DOT, add_byte_quads, add_int8_quads, add_int16_pairs
from graphweld.kernels.microkernels.formats import BFLOAT16_PAIRS, FLOATS, INT8_QUADS, INT16_PAIRS, Q2, Q4, Q8, WIDENED
from graphweld.kernels.microkernels.microkernel import Dot, InstructionSet, Microkernel
from graphweld.kernels.microkernels.portable import multiply_add

AVX512 = InstructionSet("AVX-512", lambda machine: machine.lanes == 16)
VNNI = InstructionSet("AVX-512 VNNI", lambda machine: machine.lanes == 16 and machine.has("avx512vnni"))
BF16 = InstructionSet("AVX-512 BF16", lambda machine: machine.lanes == 16 and machine.has("avx512bf16"))
ZEN = InstructionSet("AVX-512 on Zen", lambda machine: machine.has_spare_adders)


def _add_paired(code: Code, sums: Term, terms: Sequence[Term], column: Sequence[Term]) -> Term:
    """Three terms for two multiply-adds: see `products/pairing.py`."""
    text = "vaddps $7, $4, $1; vaddps $6, $5, $2; vfmadd231ps $9, $8, $0; vfmadd231ps $1, $2, $0"
    return code.update(sums, text, terms[0], terms[1], column[0], column[1], terms[2], column[2], temporaries=2)


def _add_bfloat16_pairs(code: Code, sums: Term, terms: Sequence[Term], column: Sequence[Term]) -> Term:
    return code.update(sums, "vdpbf16ps $3, $2, $0", terms[0], column[0])


MICROKERNELS = (
    *(
        Microkernel(ZEN, weights, BALANCED, 6, 3, _add_paired, 3, 0.7, checks_itself=weights != formats.FLOAT32)
        for weights in FLOATS
    ),
    Microkernel(BF16, BFLOAT16_PAIRS, BFLOAT16, 6, 4, _add_bfloat16_pairs),
    Microkernel(VNNI, INT8_QUADS, UINT8, 6, 4, add_int8_quads),
    *(
        Microkernel(VNNI, weights, INT8_GROUPS, 6, 4, Dot(add_byte_quads), checks_itself=True)
        for weights in (Q2, Q4, Q8)
    ),
    *(
        Microkernel(AVX512, weights, FLOAT32, 6, 4, multiply_add, checks_itself=weights != formats.FLOAT32)
        for weights in WIDENED
    ),
    Microkernel(AVX512, INT16_PAIRS, INT16, 6, 4, add_int16_pairs, checks_itself=True),
    *(Microkernel(AVX512, weights, INT8_GROUPS, 6, 4, NARROW_DOT, checks_itself=True) for weights in (Q2, Q4)),
    Microkernel(AVX512, Q8, INT8_GROUPS, 4, 4, SIGNED_DOT, checks_itself=True),
)
