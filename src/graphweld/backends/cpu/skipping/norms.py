"""Recognizes layer and RMS normalization in their usual spellings. Their rows are bounded whatever their input is."""

import math
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from graphweld.backends.cpu.common.operands import axes_of, keeps_axes, operand, operands, other_operand, scalar_of
from graphweld.rules import constant_of, input_at, is_op, producer_of, sizes_of


class Normalized(NamedTuple):
    """Each row is `z * scale + shift` for some z whose Euclidean length is at most `radius`."""

    radius: float
    scale: np.ndarray
    shift: np.ndarray


def normalized(value: ir.Value) -> Normalized | None:
    node, sizes = value.producer(), sizes_of(value)
    if node is None or not sizes or not isinstance(sizes[-1], int) or value is not node.outputs[0]:
        return None
    radius, ones, zeros = math.sqrt(sizes[-1]), np.ones(()), np.zeros(())
    if is_op(node, "LayerNormalization", "RMSNormalization"):
        scale = constant_row(node.inputs[1])
        shift = zeros if input_at(node, 2) is None else constant_row(node.inputs[2])
        fits = axes_of(node) == (len(sizes) - 1,) and node.attributes.get_float("epsilon", 0) >= 0
        return Normalized(radius, scale, shift) if fits and scale is not None and shift is not None else None
    if is_op(node, "Div") and _under_root(operand(node, 1)) is node.inputs[0]:
        return Normalized(radius, ones, zeros)
    if is_op(node, "Mul") and any(_under_inverse_root(other_operand(node, row)) is row for row in operands(node)):
        return Normalized(radius, ones, zeros)
    return _distributed(node, radius) if is_op(node, "Add") else None


def constant_row(value: ir.Value | None) -> np.ndarray | None:
    """The numbers of a constant that varies along its last axis only."""
    sizes = sizes_of(value)
    array = constant_of(value) if sizes is not None and all(size == 1 for size in sizes[:-1]) else None
    return None if array is None else array.astype(np.float64).ravel()


def _distributed(total: ir.Node, radius: float) -> Normalized | None:
    """TensorFlow's x * factor + (shift - mean * factor), where factor = scale / sqrt(variance + epsilon)."""
    for first in operands(total):
        scaled, offset = producer_of(first, "Mul"), producer_of(other_operand(total, first), "Sub")
        moved = offset and producer_of(offset.inputs[1], "Mul")
        if scaled is None or offset is None or moved is None:
            continue
        for factor in operands(moved):
            product = producer_of(factor, "Mul")
            if product is None or factor not in scaled.inputs:
                continue
            for inverse in operands(product):
                centered = producer_of(_under_inverse_root(inverse), "Sub")
                scale, shift = constant_row(other_operand(product, inverse)), constant_row(offset.inputs[0])
                expected = other_operand(scaled, factor), other_operand(moved, factor)
                if centered and tuple(centered.inputs) == expected and scale is not None and shift is not None:
                    return Normalized(radius, scale, shift)
    return None


def _under_root(value: ir.Value) -> ir.Value | None:
    """The x of sqrt(mean(x * x) + epsilon)."""
    root = producer_of(value, "Sqrt", "Pow")
    return _squared(operand(root, 0)) if root and (root.op_type == "Sqrt" or scalar_of(root.inputs[1]) == 0.5) else None


def _under_inverse_root(value: ir.Value) -> ir.Value | None:
    node = value.producer()
    if node is not None and (is_op(node, "Reciprocal") or (is_op(node, "Div") and scalar_of(node.inputs[0]) == 1)):
        return _under_root(operands(node)[-1])
    return _squared(operand(node, 0)) if node and is_op(node, "Pow") and scalar_of(node.inputs[1]) == -0.5 else None


def _squared(value: ir.Value) -> ir.Value | None:
    """The x of mean(x * x) + epsilon, where the mean is over the last axis."""
    if total := producer_of(value, "Add"):
        epsilon = next((item for item in operands(total) if (scalar_of(item) or 0) > 0), None)
        value = value if epsilon is None else other_operand(total, epsilon)
    mean = producer_of(value, "ReduceMean")
    if mean is None or not keeps_axes(mean) or axes_of(mean) != (len(sizes_of(mean.inputs[0]) or ()) - 1,):
        return None
    square = producer_of(mean.inputs[0], "Mul", "Pow")
    if square is None:
        return None
    base, other = square.inputs
    return base if (other is base if square.op_type == "Mul" else scalar_of(other) == 2) else None
