"""Matrix products and determinants."""

import math
import string

import numpy as np

from graphweld.operators.dtypes import widened
from graphweld.operators.op import Op
from graphweld.operators.registry import Compute, implements, required


def multiply(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    if not left.ndim or not right.ndim or left.shape[-1] != right.shape[-min(right.ndim, 2)]:
        raise ValueError(f"matrices of shapes {left.shape} and {right.shape} cannot be multiplied")
    if left.ndim > 2 and right.ndim == 2:
        # One large product is faster than one for each matrix of the batch.
        rows = left.reshape(math.prod(left.shape[:-1]), left.shape[-1])
        return np.matmul(rows, right).reshape(*left.shape[:-1], right.shape[1])
    return np.matmul(left, right)


@implements("MatMul")
def _matmul(op: Op) -> Compute:
    return widened(multiply)


@implements("Gemm")
def _gemm(op: Op) -> Compute:
    alpha, beta = op.attributes.get("alpha", 1), op.attributes.get("beta", 1)
    turn_left, turn_right = op.attributes.get("transA", 0), op.attributes.get("transB", 0)

    def run(left: np.ndarray, right: np.ndarray, bias: np.ndarray | None = None) -> np.ndarray:
        # From opset 29 the first input may have any rank.
        if (left.ndim != 2 and op.opset < 29) or right.ndim != 2:
            raise ValueError(f"both inputs must be matrices, but have shapes {left.shape} and {right.shape}")
        result = multiply(
            left.swapaxes(-1, -2) if turn_left and left.ndim > 1 else left, right.T if turn_right else right
        )
        if alpha != 1:
            result = result * alpha
        if bias is None or beta == 0:
            return result
        if np.broadcast_shapes(bias.shape, result.shape) != result.shape:
            raise ValueError(f"a bias of shape {bias.shape} does not fit a product of shape {result.shape}")
        return result + (bias if beta == 1 else bias * beta)

    return widened(run)


@implements("Einsum")
def _einsum(op: Op) -> Compute:
    equation = required(op, "equation").replace(" ", "")
    if not set(equation) <= set(string.ascii_letters + ",.->"):
        raise ValueError(f"{equation!r} is not an Einsum equation")
    # Finding a path through BLAS costs tens of microseconds, which small operands do not repay.
    return widened(
        lambda *operands: np.einsum(equation, *operands, optimize=max(operand.size for operand in operands) > 1024)
    )


@implements("Det")
def _determinant(op: Op) -> Compute:
    return widened(np.linalg.det)
