"""Constant scales and shifts of each channel, and the layers whose weights can absorb them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from graphweld.backends.cpu.common.operands import Verdict, is_inference_batchnorm, operand, operands, other_operand
from graphweld.rules import (
    Feature,
    allows,
    constant_of,
    input_at,
    is_constant,
    is_op,
    rank_of,
    release,
    sizes_of,
)

AFFINE = ("Add", "BatchNormalization", "Div", "Mul", "Sub")
_FOLDABLE_TYPES = (ir.DataType.FLOAT, ir.DataType.DOUBLE)


class Affine(NamedTuple):
    """x * scale + shift, with one float64 of each per channel."""

    scale: np.ndarray
    shift: np.ndarray

    def then(self, other: "Affine") -> "Affine":
        return Affine(self.scale * other.scale, self.shift * other.scale + other.shift)


def array_of(value: ir.Value | None) -> np.ndarray:
    array = constant_of(value)
    assert array is not None
    return array


def batchnorm_affine(node: ir.Node) -> Affine | str:
    """What a batch norm does to each channel, or why that is not fixed."""
    if not is_inference_batchnorm(node):
        return f"{node.name} gathers its own statistics"
    for value in operands(node)[1:]:
        if not is_constant(value):
            return f"{value.name} is not a constant"
    scale, shift, mean, variance = (array_of(value).astype(np.float64) for value in node.inputs[1:])
    if not (scale.ndim == 1 and scale.shape == shift.shape == mean.shape == variance.shape):
        return f"the statistics of {node.name} differ in shape"
    with np.errstate(all="ignore"):
        scale = scale / np.sqrt(variance + node.attributes.get_float("epsilon", 1e-5))
        return _if_finite(Affine(scale, shift - mean * scale), node)


def affine_after(layer: ir.Node, tail: Sequence[ir.Node]) -> Affine | str | None:
    """What the layer's bias and then `tail` do to each channel. Failing that, a reason or None."""
    rank, channels = rank_of(layer.outputs[0]), channels_of(layer)
    if rank is None or channels is None:
        return None
    axis = 1 if is_op(layer, "Conv", "ConvTranspose") else rank - 1
    total = _own_affine(layer, channels)
    value = layer.outputs[0]
    for node in tail:
        step = _affine_of(node, value, rank, axis, channels)
        if total is None or not isinstance(step, Affine):
            return None if total is None else step
        total, value = total.then(step), node.outputs[0]
    return None if total is None else _if_finite(total, layer)


def has_fixed_weights(layer: ir.Node) -> Verdict:
    """Whether the weights and bias of a Conv, ConvTranspose, Gemm or MatMul can be rewritten."""
    return (
        layer.outputs[0].dtype in _FOLDABLE_TYPES
        and allows(layer, Feature.BROADCASTING)
        and all(map(is_constant, operands(layer)[1:]))
        and channels_of(layer) is not None
    )


def channels_of(layer: ir.Node) -> int | None:
    sizes = [size for size in sizes_of(layer.inputs[1]) or () if isinstance(size, int)]
    if is_op(layer, "Conv", "ConvTranspose"):
        if len(sizes) < 3:
            return None
        return sizes[0] if layer.op_type == "Conv" else sizes[1] * layer.attributes.get_int("group", 1)
    if len(sizes) != 2:
        return None
    return sizes[0] if layer.attributes.get_int("transB", 0) else sizes[1]


def matrix_of(layer: ir.Node) -> np.ndarray:
    """The weights of a Gemm or MatMul as a view with a column per channel."""
    weights = array_of(layer.inputs[1])
    return weights.T if layer.attributes.get_int("transB", 0) else weights


def scaled(weights: np.ndarray, factors: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
    """Multiply without a wider temporary, and give back the pages of the file that the weights came from."""
    result = np.empty(weights.shape, weights.dtype) if out is None else out
    # Mapped weights are seldom aligned, which slows arithmetic but not a copy.
    np.copyto(result, weights)
    release(weights)
    if (factors != 1).any():
        result *= factors.astype(weights.dtype)
    return result


def _own_affine(layer: ir.Node, channels: int) -> Affine | None:
    bias = np.zeros(channels) if input_at(layer, 2) is None else _per_channel(operand(layer, 2), 2, 1, channels)
    if bias is None:
        return None
    alpha, beta = (layer.attributes.get_float(name, 1.0) for name in ("alpha", "beta"))
    return Affine(np.full(channels, alpha), bias * beta)


def _affine_of(node: ir.Node, value: ir.Value, rank: int, axis: int, channels: int) -> Affine | str | None:
    if value not in node.inputs:
        return None
    if node.op_type == "BatchNormalization":
        if axis != 1 or node.inputs[0] is not value:
            return f"{node.name} does not normalize the channels of {value.name}"
        affine = batchnorm_affine(node)
        return affine if isinstance(affine, str) or len(affine.scale) == channels else None
    numbers = _per_channel(other_operand(node, value), rank, axis, channels)
    if numbers is None:
        return None
    ones, zeros, is_first = np.ones(channels), np.zeros(channels), node.inputs[0] is value
    if node.op_type == "Add":
        return Affine(ones, numbers)
    if node.op_type == "Sub":
        return Affine(ones, -numbers) if is_first else Affine(-ones, numbers)
    if node.op_type == "Mul":
        return Affine(numbers, zeros)
    return Affine(1 / numbers, zeros) if is_first and numbers.all() else None


def _per_channel(value: ir.Value, rank: int, axis: int, channels: int) -> np.ndarray | None:
    """The value's number for each channel, if it is a finite constant that varies along no other axis."""
    sizes = sizes_of(value)
    if not is_constant(value) or sizes is None or len(sizes) > rank:
        return None
    padded = (1,) * (rank - len(sizes)) + sizes
    if any(size != 1 and (index, size) != (axis, channels) for index, size in enumerate(padded)):
        return None
    numbers = np.broadcast_to(array_of(value).astype(np.float64).ravel(), channels)
    return numbers if np.isfinite(numbers).all() else None


def _if_finite(affine: Affine, node: ir.Node) -> Affine | str:
    # Weights that are scaled by anything near the limit of float32 would overflow where the unfolded graph does not.
    fits = (np.abs(affine.scale) < 1e30).all() and (np.abs(affine.shift) < 1e38).all()
    return affine if fits else f"the scale or shift of {node.name} is not finite, or nearly so"
