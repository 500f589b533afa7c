"""Loads, stores, comparisons and conversions for each of NumPy's own number types, on scalars and vectors alike."""

import numpy as np

from graphweld.kernels.kernel import NotApplicable
from graphweld.kernels.language import BOOL, I8, I32, I64, Code, Pointer, Term
from graphweld.kernels.language.values import bits_of, element_of
from graphweld.kernels.nodes import Value

_TYPES = frozenset(map(np.dtype, ("?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f4", "f8")))


def number_type(value: Value | None) -> np.dtype:
    if value is None or value.dtype is None or value.dtype not in _TYPES:
        raise NotApplicable("an operand is missing" if value is None else f"{value.name} is {value.dtype or 'untyped'}")
    return value.dtype


def load(address: Pointer, dtype: np.dtype, lanes: int = 0) -> Term:
    typed = address.of(element_of(dtype))
    term = typed.load(lanes) if lanes else typed[0]
    return term.differs(0) if dtype.kind == "b" else term


def store(address: Pointer, term: Term) -> None:
    address.store(term.to(I8) if term.element == BOOL else term)


def less(a: Term, b: Term, dtype: np.dtype) -> Term:
    return Term(a.builder, a.builder.icmp_unsigned("<", a.raw, b.raw)) if dtype.kind in "bu" else a < b


def larger(a: Term, b: Term, dtype: np.dtype) -> Term:
    """A NaN on either side wins, as in NumPy."""
    return (less(b, a, dtype) | a.differs(a)).select(a, b)


def smaller(a: Term, b: Term, dtype: np.dtype) -> Term:
    return (less(a, b, dtype) | a.differs(a)).select(a, b)


def convert(code: Code, x: Term, source: np.dtype, target: np.dtype) -> Term:
    """As Cast does it. A float that the integer type cannot hold gives what this CPU gives in C."""
    if target.kind == "b":
        return x.differs(0)
    if source.kind != "f" or target.kind == "f":
        return x.to(element_of(target), unsigned=source.kind == "u")
    whole = I64 if target.itemsize == 8 or target == np.uint32 else I32
    truncated, limit = x.to(whole), 2 ** (bits_of(whole) - 1)
    if code.machine.is_x86:
        truncated = (abs(x) < float(limit)).select(truncated, -limit)
    else:
        truncated = code.intrinsic(f"llvm.fptosi.sat.{truncated.suffix}.{x.suffix}", truncated.type, x)
    return truncated.to(element_of(target))
