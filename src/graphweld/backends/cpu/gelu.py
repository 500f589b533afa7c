"""GELU where no convolution or dense layer comes before it."""

import onnx_ir as ir

from graphweld.backends.cpu.common.operands import other_operand, scalar_of
from graphweld.backends.cpu.elementwise import Elementwise
from graphweld.rules import is_op, only_reader


class Gelu(Elementwise):
    """Groups a GELU that is spelled with Erf or Tanh, in any order of its factors."""

    name = "gelu"
    seeds = frozenset({"Erf", "Tanh"})

    def starts_at(self, node: ir.Node) -> bool:
        return _gated_product(node) is not None

    def recognizes(self, nodes: list[ir.Node]) -> bool:
        return any(node.op_type in self.seeds and _gated_product(node) in nodes for node in nodes)


def _gated_product(curve: ir.Node) -> ir.Node | None:
    """The node in which 1 + curve, or 0.5 + 0.5 * curve, multiplies something."""
    value, offset = curve.outputs[0], 1.0
    if (halved := _combined_with(value, "Mul", 0.5)) is not None:
        value, offset = halved, 0.5
    gate = _combined_with(value, "Add", offset)
    reader = None if gate is None else only_reader(gate)
    return reader if is_op(reader, "Mul", "Div") else None


def _combined_with(value: ir.Value, op_type: str, number: float) -> ir.Value | None:
    reader = only_reader(value)
    if reader is None or not is_op(reader, op_type) or scalar_of(other_operand(reader, value)) != number:
        return None
    return reader.outputs[0]
