"""Softmax, norms and other work along the last axis, with the element-wise nodes around it, one row at a time."""

from collections.abc import Callable, Iterable

import onnx_ir as ir

from graphweld.backends.cpu.common.operands import is_elementwise, is_row_wise, operand, operands
from graphweld.backends.cpu.common.rules import seeded_at
from graphweld.backends.cpu.common.sizes import is_wider
from graphweld.backends.cpu.elementwise import DataFusion
from graphweld.rules import ROW_WISE, Chain, Grow, is_op


class Rows(DataFusion):
    """Groups reductions and softmax over the last axis with their element-wise neighbours."""

    name = "rows"
    kind = "rows:1"
    seeds = ROW_WISE

    def create_selector(self) -> Chain:
        return seeded_at(self.seeds, _WithResidual(self._admits, self.starts_at, self._fits))

    def starts_at(self, node: ir.Node) -> bool:
        """Subclasses start only at their idiom, so that each has its own name and switch."""
        return True

    def _admits(self, node: ir.Node) -> bool:
        return (is_elementwise(node) or is_row_wise(node)) and self.reads_data(node)

    def _fits(self, chain: Chain) -> bool:
        """Every row-wise node must work on rows of the result's shape."""
        result = chain.nodes[-1].outputs[0]
        return all(_is_alike(operand(node, 0), result) for node in chain.nodes if node.op_type in ROW_WISE)


class _WithResidual(Chain):
    """Also takes the sum that is normalized. If the next block reads that too, it is a second output."""

    def __init__(
        self, admits: Callable[[ir.Node], bool], starts_at: Callable[[ir.Node], bool], fits: Callable[[Chain], bool]
    ) -> None:
        super().__init__(Grow(admits, upstream=True), where=fits)
        self._admits, self._starts_at = admits, starts_at
        self._residual: ir.Node | None = None

    def select(self, node: ir.Node) -> bool:
        if not (is_row_wise(node) and self._starts_at(node) and super().select(node)):
            return False
        result = self.nodes[-1].outputs[0]
        outside = {value.producer() for member in self.nodes for value in operands(member)} - {None, *self.nodes}
        # Any other computed operand might depend on the sum, which would make a cycle.
        if len(outside) == 1 and (source := outside.pop()) and is_op(source, "Add", "Sum"):
            self._residual = source if self._admits(source) and _is_alike(source.outputs[0], result) else None
        return True

    def select_input(self, node: ir.Node, producer: ir.Node) -> bool:
        return producer is self._residual or super().select_input(node, producer)

    def filter(self, nodes: list[ir.Node]) -> Iterable[ir.Node]:
        return nodes if set(nodes).issuperset(self.nodes) else []


def _is_alike(first: ir.Value, second: ir.Value) -> bool:
    return not is_wider(first, second) and not is_wider(second, first)
