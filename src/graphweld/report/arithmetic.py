"""The work in a node: the arithmetic of products and convolutions, and the memory traffic of anything."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir

from graphweld.graph.copying import copy_model
from graphweld.graph.queries import input_at


def with_shapes_of(model: ir.Model, feeds: Mapping[str, np.ndarray]) -> ir.Model:
    """A copy whose inputs have exactly the shapes of `feeds`."""
    model = copy_model(model)
    for value in model.graph.inputs:
        if value.name is not None and value.name in feeds:
            value.shape = ir.Shape(feeds[value.name].shape)
    return model


def count_operations(node: ir.Node) -> int:
    """Two for each multiply-add of the textbook algorithm, or 0 if a shape is not known."""
    data, result = _sizes(input_at(node, 0)), _sizes(next(iter(node.outputs), None))
    weights = _sizes(input_at(node, 3 if node.op_type.startswith("QLinear") else 1))
    if node.op_type in ("MatMulBnb4", "MatMulNBits") and data and result:
        return 2 * math.prod(result) * data[-1]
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


def count_bytes(nodes: Sequence[ir.Node]) -> int:
    """What one kernel for all of `nodes` has to read and write, as far as shapes are known."""
    inside = set(nodes)
    moved: dict[ir.Value, None] = {}
    for node in nodes:
        operands = node.inputs[1:] if node.op_type.startswith("Gather") else node.inputs  # most of a table is not read
        moved.update((value, None) for value in operands if value is not None and value.producer() not in inside)
        moved.update(
            (value, None) for value in node.outputs if value.is_graph_output() or set(value.consumers()) - inside
        )
    return sum(map(_size_in_bytes, moved))


def _size_in_bytes(value: ir.Value) -> int:
    sizes = _sizes(value)
    if sizes is None or value.dtype in (None, ir.DataType.STRING, ir.DataType.UNDEFINED):
        return 0
    return math.prod(sizes) * value.dtype.bitwidth // 8
