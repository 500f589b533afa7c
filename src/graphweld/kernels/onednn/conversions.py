"""Puts a layer's input in the types that oneDNN reads."""

import numpy as np

from graphweld.kernels.arguments import Arguments, Floats, Input, Output, Shared
from graphweld.kernels.language import I16, I32, Code


class Rounding(Arguments):
    source: Floats
    target: Output
    values: Shared


def round_to_bfloat16(code: Code) -> None:
    """To the nearest, and to even on a tie. A NaN's carry would run into its sign."""
    job, _, _ = code.task(Rounding)
    first, end = job.values
    for at, mask in code.vectors(end - first):
        value = (job.source + first + at).load(code.lanes, mask)
        bits = value.reinterpret(I32)
        rounded = value.differs(value).select(0x7FC0, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16)
        (job.target.of(I16) + first + at).store(rounded.to(I16), mask)


class Widening(Arguments):
    source: Input
    target: Output[np.int32]


def widen_zero_point(code: Code, is_unsigned: bool) -> None:
    job, _, _ = code.task(Widening)
    job.target[0] = job.source[0].to(I32, unsigned=is_unsigned)
