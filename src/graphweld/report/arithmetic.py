"""The work in a node: the arithmetic of products and convolutions, and the memory traffic of anything."""

import math
import re
from collections.abc import Sequence

import onnx_ir as ir

from graphweld.graph.queries import all_graphs, input_at

_PACKED_PRODUCTS = ("MatMulNBits", "MatMulBnb4")
_ATTENTIONS = ("Attention", "GroupQueryAttention", "MultiHeadAttention")


def stored_precision(model: ir.Model) -> str | None:
    """Such as "int8" or "4-bit", if the model's file is quantized."""
    nodes = [node for graph in all_graphs(model) for node in graph]
    found = {f"{node.attributes.get_int('bits', 4)}-bit" for node in nodes if node.op_type in _PACKED_PRODUCTS}
    for node in nodes:
        codes = input_at(node, 0) if node.op_type == "DequantizeLinear" else None
        if codes is not None and codes.dtype in (ir.DataType.INT4, ir.DataType.UINT4):
            found.add("4-bit")
        elif re.search("QuantizeLinear|QLinear|Integer|QGemm|DynamicQuantize", node.op_type):
            found.add("int8")
    return "+".join(sorted(found)) or None


def count_operations(node: ir.Node) -> int:
    """Two for each multiply-add of the textbook algorithm, or 0 if a shape is not known."""
    data, result = _sizes(input_at(node, 0)), _sizes(next(iter(node.outputs), None))
    if node.op_type in _ATTENTIONS:
        return _attention_operations(node, result)
    weights = _sizes(input_at(node, 3 if node.op_type.startswith("QLinear") else 1))
    if not data or not weights:
        return 0
    if node.op_type in _PACKED_PRODUCTS and result:
        return 2 * math.prod(result) * data[-1]
    if node.domain:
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


def _attention_operations(node: ir.Node, result: tuple[int, ...] | None) -> int:
    """Each element of the result takes a multiply-add for each key, and the scores take as many again."""
    keys = _sizes(node.outputs[1]) if len(node.outputs) > 1 and node.outputs[1].name else _sizes(input_at(node, 1))
    if not result or not keys or len(keys) < 3:
        return 0
    return 4 * math.prod(result) * keys[-2]


def _sizes(value: ir.Value | None) -> tuple[int, ...] | None:
    return value.shape.numpy() if value is not None and value.shape is not None and value.shape.is_static() else None


def count_bytes(nodes: Sequence[ir.Node]) -> int:
    """What one kernel for all of `nodes` has to read and write, as far as shapes are known."""
    inside = set(nodes)
    moved: dict[ir.Value, None] = {}
    for node in nodes:
        operands = node.inputs[1:2] if node.op_type.startswith("Gather") else node.inputs  # most of a table is not read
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
