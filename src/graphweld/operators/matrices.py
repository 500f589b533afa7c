"""Matrix products and determinants."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np

from graphweld.operators.dtypes import widened
from graphweld.operators.gradients import size_product, unbroadcast
from graphweld.operators.op import Op
from graphweld.operators.record import Compute, Operator
from graphweld.operators.registry import define
from graphweld.operators.shapes import PartialShape, broadcast_shapes
from graphweld.operators.terms import Term

if TYPE_CHECKING:
    from graphweld.autodiff.backward import Backward
    from graphweld.graph.inference.facts import Call


def multiply(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    if not left.ndim or not right.ndim or left.shape[-1] != right.shape[-min(right.ndim, 2)]:
        raise ValueError(f"matrices of shapes {left.shape} and {right.shape} cannot be multiplied")
    if left.ndim > 2 and right.ndim == 2:
        # One large product is faster than one for each matrix of the batch.
        rows = left.reshape(math.prod(left.shape[:-1]), left.shape[-1])
        return np.matmul(rows, right).reshape(*left.shape[:-1], right.shape[1])
    return np.matmul(left, right)


def matmul_shape(call: Call) -> PartialShape:
    left, right = call.shape(), call.shape(3 if call.op.type == "QLinearMatMul" else 1)
    if not left or not right:
        raise ValueError("a scalar is not a matrix")
    columns = right[-1:] if len(right) > 1 else ()
    return [*broadcast_shapes(left[:-2], right[:-2]), *left[-2:-1], *columns]


def _swapped(x: Term, rank: int) -> Term:
    return x.transpose(*range(rank - 2), rank - 1, rank - 2) if rank > 1 else x


def _through_matrix(left: Term, matrix: Term, gradient: Term) -> list[Term]:
    """The gradients of `left @ matrix`. All the leading axes count as rows, so no batch of products is summed."""
    *leading, depth = left.sizes()
    rows = size_product(leading)
    flat_gradient = gradient if left.rank == 2 else gradient.reshape([rows, matrix.size(1)])
    flat_left = left if left.rank == 2 else left.reshape([rows, depth])
    to_left, source = gradient @ matrix.transpose(1, 0), matrix.value.producer()
    if source is not None and source.op_type == "Transpose":  # the two cancel, so the result lies as the weight does
        return [to_left, (flat_gradient.transpose(1, 0) @ flat_left).transpose(1, 0)]
    return [to_left, flat_left.transpose(1, 0) @ flat_gradient]


def _matmul_gradient(node: Backward) -> list[Term]:
    (left, y, gradient), right = node.first(), node.inputs[1]
    if right.rank == 2:
        return _through_matrix(left, right, gradient)
    if right.rank == 1:
        gradient = gradient.apply("Unsqueeze", [-1])
        return [gradient * right, (gradient * left).sum(range(left.rank - 1), keep=False)]
    if left.rank == 1:
        gradient = gradient.apply("Unsqueeze", [-2])
        to_left = (gradient * right).sum([*range(right.rank - 2), right.rank - 1], keep=False)
        return [to_left, left.apply("Unsqueeze", [-1]) * gradient]
    parts = gradient @ _swapped(right, right.rank), _swapped(left, left.rank) @ gradient
    return [
        unbroadcast(part, operand, y.dims and (*y.dims[:-2], *(operand.dims or ())[-2:]))
        for part, operand in zip(parts, node.inputs, strict=True)
    ]


define(Operator("MatMul", bind=lambda op: widened(multiply), shape=matmul_shape, backward=_matmul_gradient))


def _gemm(op: Op) -> Compute:
    alpha, beta = op.attributes.get("alpha", 1), op.attributes.get("beta", 1)
    turn_left, turn_right = op.attributes.get("transA", 0), op.attributes.get("transB", 0)

    def run(left: np.ndarray, right: np.ndarray, bias: np.ndarray | None = None) -> np.ndarray:
        if left.ndim == 1 and not turn_left and not op.attributes.get("batched"):
            left = left[None]  # as in ONNX Runtime, which PyTorch's export of a scripted `unbind` relies on
        if (left.ndim != 2 and not op.attributes.get("batched")) or right.ndim != 2:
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


def _gemm_shape(call: Call) -> PartialShape:
    left = call.shape() if call.attribute("batched") else call.fact(0).shape or (None, None)
    left = (1, *left) if len(left) == 1 and not call.attribute("batched") else left
    right = call.fact(1).shape or (None, None)
    rows = left[-1:] if call.attribute("transA") and len(left) > 1 else left[-2:-1]
    return [*left[:-2], *rows, right[0 if call.attribute("transB") else 1]]


def _gemm_gradient(node: Backward) -> list[Term | None]:
    (left, y, gradient), right, bias = node.first(), node.inputs[1], node.input(2)
    alpha, beta = node.get("alpha", 1.0), node.get("beta", 1.0)
    scaled = gradient if alpha == 1 else gradient * alpha
    rank = left.rank if node.get("batched") else 2
    to_left = scaled @ (right if node.get("transB", 0) else right.transpose(1, 0))
    if len(left.dims or ()) == 1 and rank == 2:
        left, to_left = left.apply("Unsqueeze", [0]), to_left.apply("Squeeze", [0])
    if node.get("transA", 0):
        left, to_left = _swapped(left, rank), _swapped(to_left, rank)
    if rank != 2:
        rows = size_product(y.sizes()[:-1])
        left, scaled = left.reshape([rows, left.size(-1)]), scaled.reshape([rows, y.size(-1)])
    to_right = scaled.transpose(1, 0) @ left if node.get("transB", 0) else left.transpose(1, 0) @ scaled
    if bias is None:
        return [to_left, to_right]
    return [to_left, to_right, unbroadcast(gradient if beta == 1 else gradient * beta, bias, y.dims)]


define(Operator("Gemm", bind=_gemm, shape=_gemm_shape, backward=_gemm_gradient))
define(Operator("Det", bind=lambda op: widened(np.linalg.det)))
