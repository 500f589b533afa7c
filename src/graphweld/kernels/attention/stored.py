"""Numbers that lie in memory as float32 or as float16, and are float32 in registers."""

import numpy as np

from graphweld.kernels.kernel import Planner
from graphweld.kernels.language import F32, I16, Code, Pointer, Term
from graphweld.kernels.language.halves import narrow_to_half, widen_half
from graphweld.kernels.tensors import Tensor

SINGLE, HALF = np.dtype(np.float32), np.dtype(np.float16)


def typed(pointer: Pointer, half: bool) -> Pointer:
    return pointer.of(I16 if half else F32)


def widened(code: Code, stored: Term) -> Term:
    return stored if stored.is_float else widen_half(code, stored)


def narrowed(code: Code, value: Term, half: bool) -> Term:
    return narrow_to_half(code, value) if half else value


def as_rows(planner: Planner, tensor: Tensor, dtype: np.dtype = SINGLE) -> Tensor:
    """The tensor with dense rows of this type. It is copied only if it has not."""
    if tensor.dtype == dtype and (not tensor.size or tensor.has_dense_rows()):
        return tensor
    result = planner.allocate(tensor.shape, dtype)
    if tensor.size:
        planner.copy(tensor, result)
    return result
