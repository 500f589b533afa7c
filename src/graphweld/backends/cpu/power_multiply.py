"""A constant power times a constant, as in 3 * x ** 2."""

import onnx_ir as ir

from graphweld.backends.cpu.common.operands import scalar_of, scaled_operand
from graphweld.backends.cpu.elementwise import Elementwise
from graphweld.rules import is_op, producer_of


class PowerMultiply(Elementwise):
    """Groups Pow by a number with Mul by a number. Integers stay integers, since the body keeps both nodes."""

    name = "power_multiply"
    seeds = frozenset({"Pow"})

    def is_lane_wise(self, node: ir.Node) -> bool:
        return super().is_lane_wise(node) or _is_power(node) or _power_before(node) is not None

    def starts_at(self, node: ir.Node) -> bool:
        return self.recognizes([node, *node.successors()])

    def recognizes(self, nodes: list[ir.Node]) -> bool:
        return any(_power_before(node) in nodes for node in nodes)


def _is_power(node: ir.Node | None) -> bool:
    return node is not None and is_op(node, "Pow") and scalar_of(node.inputs[1]) is not None


def _power_before(node: ir.Node) -> ir.Node | None:
    power = producer_of(scaled_operand(node), "Pow") if is_op(node, "Mul") else None
    return power if _is_power(power) else None
