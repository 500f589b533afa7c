"""Element-wise chains, each run in one pass."""

from collections.abc import Callable
from typing import Any

import onnx_ir as ir

from graphweld.backends.cpu.common.epilogues import keeps_shape
from graphweld.backends.cpu.common.operands import FLOAT, is_elementwise, is_inference_batchnorm, operands
from graphweld.backends.cpu.common.rules import Fusion, seeded_at
from graphweld.rules import ELEMENTWISE, Chain, Grow, graphs_within, shape_derived


class DataFusion(Fusion):
    """A fusion that leaves shape arithmetic alone, since that is evaluated once per plan."""

    seeds: frozenset[str]
    _shape_arithmetic: set[ir.Value]

    def pre_partition(self, model: ir.Model, options: dict[str, Any]) -> None:
        graphs = [graph for graph in graphs_within(model.graph) if any(node.op_type in self.seeds for node in graph)]
        self._shape_arithmetic = {value for graph in graphs for value in shape_derived(graph)}

    def post_partition(self, model: ir.Model) -> None:
        del self._shape_arithmetic

    def reads_data(self, node: ir.Node) -> bool:
        return node.outputs[0] not in self._shape_arithmetic


class Elementwise(DataFusion):
    """Groups the element-wise nodes that are left, as far as they lead to one result."""

    name = "elementwise"
    kind = "elementwise:1"
    seeds = ELEMENTWISE | {"BatchNormalization"}

    def create_selector(self) -> Chain:
        return seeded_at(self.seeds, _Lanes(self._admits, self.starts_at, self._is_worth_it))

    def starts_at(self, node: ir.Node) -> bool:
        """Subclasses look for their idiom here first, since a seed without it would try every length of chain."""
        return True

    def is_lane_wise(self, node: ir.Node) -> bool:
        return is_elementwise(node) or (is_inference_batchnorm(node) and node.outputs[0].dtype == FLOAT)

    def recognizes(self, nodes: list[ir.Node]) -> bool:
        """Subclasses take the chains that hold their idiom, whole, so that each has its own name and switch."""
        return True

    def _admits(self, node: ir.Node) -> bool:
        return self.is_lane_wise(node) and self.reads_data(node)

    def _is_worth_it(self, chain: Chain) -> bool:
        nodes = chain.nodes
        # A chain on a small value, such as a mask or a gate, gets a pass of its own before it is broadcast.
        small = [node for node in nodes if keeps_shape(node, nodes[-1]) is not True]
        is_chained = any(value.producer() in small for node in small for value in operands(node))
        return len(nodes) > 1 and not is_chained and self.recognizes(nodes)


class _Lanes(Chain):
    def __init__(
        self, admits: Callable[[ir.Node], bool], starts_at: Callable[[ir.Node], bool], fits: Callable[[Chain], bool]
    ) -> None:
        super().__init__(Grow(admits, upstream=True), where=fits)
        self._starts_at = starts_at

    def select(self, node: ir.Node) -> bool:
        return self._starts_at(node) and super().select(node)
