"""The arithmetic in products and convolutions. Other operators are bound by memory, so they are not counted."""

import math
from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from graphweld.graph.copying import copy_model
from graphweld.graph.queries import input_at


def with_shapes_of(model: ir.Model, feeds: Mapping[str, np.ndarray]) -> ir.Model:
    """A copy whose inputs have exactly the shapes of `feeds`."""
    model = copy_model(model)
    for value in model.graph.inputs:
        if value.name in feeds:
            value.shape = ir.Shape(np.shape(feeds[value.name]))
    return model


def count_operations(node: ir.Node) -> int:
    """Two for each multiply-add of the textbook algorithm, or 0 if a shape is not known."""
    data, result = _sizes(input_at(node, 0)), _sizes(next(iter(node.outputs), None))
    weights = _sizes(input_at(node, 3 if node.op_type.startswith("QLinear") else 1))
    if node.domain or not data or not weights:
        return 0
    if node.op_type in ("LSTM", "GRU", "RNN"):
        recurrence = _sizes(input_at(node, 2))
        return 2 * math.prod(data[:2]) * (math.prod(weights) + math.prod(recurrence)) if recurrence else 0
    if node.op_type == "ConvTranspose":
        return 2 * math.prod(data) * math.prod(weights[1:])
    if result is None:
        return 0
    if node.op_type in ("Conv", "ConvInteger", "QLinearConv"):
        return 2 * math.prod(result) * math.prod(weights[1:])
    if node.op_type in ("MatMul", "MatMulInteger", "QLinearMatMul"):
        return 2 * math.prod(result) * data[-1]
    if node.op_type == "Gemm":
        return 2 * math.prod(data) * result[-1]
    return 0


def _sizes(value: ir.Value | None) -> tuple[int, ...] | None:
    return value.shape.numpy() if value is not None and value.shape is not None and value.shape.is_static() else None
