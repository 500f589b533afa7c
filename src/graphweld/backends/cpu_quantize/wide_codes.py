"""Spells 16-bit QuantizeLinear and DequantizeLinear as float32 arithmetic, which holds every such code exactly.

A pair of them then needs no integers at all, and fuses into the layer before it like any element-wise chain.
"""

from typing import Any

import numpy as np
import onnx_ir as ir

from graphweld.backends.cpu_quantize.codings import DEQUANTIZE, QUANTIZE, is_scalar
from graphweld.rules import (
    Builder,
    Chain,
    Property,
    Selector,
    Step,
    Subgraph,
    input_at,
    objection_to,
    rank_of,
    simplify,
)

_FLOAT = ir.DataType.FLOAT
_SIXTEEN_BITS = (ir.DataType.INT16, ir.DataType.UINT16)
_SPELLINGS = [f"{domain}{op_type}" for domain in ("", "com.microsoft::") for op_type in (QUANTIZE, DEQUANTIZE)]


class ExpandWideCodes(Property):
    """Spells QuantizeLinear and DequantizeLinear of 16 bits as float32 arithmetic."""

    name = "expand_wide_codes"
    inference_only = True
    recursive = True

    def pre_partition(self, model: ir.Model, options: dict[str, Any]) -> None:
        self._levels: set[ir.Value] = set()

    def post_partition(self, model: ir.Model) -> None:
        if self._levels:
            simplify(model)  # folds the weights, and drops the codes that nothing reads any more
        del self._levels

    def create_selector(self) -> Selector:
        return Chain(Step(*_SPELLINGS, where=_is_wide))

    def create_node(self, subgraph: Subgraph) -> ir.Value:
        (node,) = subgraph.nodes
        build, data = Builder(node), node.inputs[0]
        assert data is not None
        if node.op_type == QUANTIZE:
            self._levels.add(levels := _levels(build, node))
            return build.cast(levels, _code_type(node))
        source = data.producer()
        if source is not None and source.op_type == "Cast" and (before := source.inputs[0]) in self._levels:
            levels = before or data
        elif source is not None and source.op_type == QUANTIZE and _is_wide(source):
            levels = _levels(build, source)
        else:
            levels = build.cast(data, _FLOAT)
        self._levels.add(levels)
        return build.op("Mul", build.op("Sub", levels, _parameter(build, node, 2)), _parameter(build, node, 1))


def _code_type(node: ir.Node) -> ir.DataType:
    codes = input_at(node, 2) or (node.inputs[0] if node.op_type == DEQUANTIZE else node.outputs[0])
    return ir.DataType.UNDEFINED if codes is None or codes.dtype is None else codes.dtype


def _is_wide(node: ir.Node) -> bool:
    scale, floats = input_at(node, 1), node.inputs[0] if node.op_type == QUANTIZE else node.outputs[0]
    if _code_type(node) not in _SIXTEEN_BITS or scale is None or scale.dtype != _FLOAT or objection_to(node):
        return False
    if floats is None or floats.dtype not in (None, _FLOAT) or node.attributes.get_int("block_size"):
        return False
    if node.attributes.get_int("precision", 0) not in (0, _FLOAT):
        return False
    rank, axis = rank_of(node.inputs[0]) or 0, node.attributes.get_int("axis", 1)
    return is_scalar(scale) or (rank_of(scale) == 1 and -rank <= axis < rank)


def _levels(build: Builder, node: ir.Node) -> ir.Value:
    """The codes of a QuantizeLinear, as floats."""
    limits = np.iinfo(_code_type(node).numpy())
    low, high = np.array(limits.min, np.float32), np.array(limits.max, np.float32)
    steps = build.op("Round", build.op("Div", node.inputs[0], _parameter(build, node, 1)))
    return build.op("Clip", build.op("Add", steps, _parameter(build, node, 2)), low, high)


def _parameter(build: Builder, node: ir.Node, position: int) -> ir.Value | np.ndarray:
    """The scale or the zero point, in float32 and shaped to broadcast."""
    value = input_at(node, position)
    if value is None:
        return np.zeros((), np.float32)
    floats = build.cast(value, _FLOAT)
    if is_scalar(value):
        return build.squeeze(floats, range(rank_of(value) or 0))
    rank = rank_of(node.inputs[0]) or 1
    return build.reshape(floats, [-1, *[1] * (rank - 1 - node.attributes.get_int("axis", 1) % rank)])
