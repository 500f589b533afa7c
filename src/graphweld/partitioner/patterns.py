"""Declarative selectors for chains, trees and growing tails.

    Chain("Conv", Step("BatchNormalization", at=0, optional=True), Grow(is_elementwise))
    Chain(Step("Mul", inputs=[Operand("x"), Step("Sigmoid", inputs=[Operand("x")])], commutative=True))

Unless a step says `shared=True`, only the last node's results may be seen outside the match.
"""

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import Any

import onnx_ir as ir

from graphweld.errors import GraphweldError
from graphweld.partitioner.edges import Edges
from graphweld.partitioner.matching import Matcher, is_yes
from graphweld.partitioner.selectors import Selector
from graphweld.partitioner.steps import Grow, Operand, Step

__all__ = ["Chain", "Grow", "Operand", "Step"]


class Chain(Selector):
    """Matches steps that each read a result of the one before, taking as much as it can. A string is a `Step`.

    `chain["name"]` is what a named part matched: a step's node, an operand's value or a tail's list of nodes. It is
    None for an optional step that is absent. `where(chain)` tests the whole match, and a shorter one is tried next.
    """

    def __init__(self, *steps: Step | Grow | str, where: Callable[["Chain"], object] | None = None) -> None:
        self._steps = tuple(Step(step) if isinstance(step, str) else step for step in steps)
        if not self._steps or not all(isinstance(step, Step | Grow) for step in self._steps):
            raise GraphweldError(f"a Chain takes one or more operator names, Steps and Grows, not {steps!r}")
        self._where = where
        self.seed_types = _seed_types(self._steps)
        self.nodes: list[ir.Node] = []
        self._bound: dict[str, Any] = {}
        self._droppable: frozenset[ir.Node] = frozenset()
        self._edges: Edges | None = None
        self._claimed: Container[ir.Node] = ()

    def __getitem__(self, name: str) -> Any:
        if name not in self._bound and not any(name in step.names() for step in self._steps):
            raise GraphweldError(f"no part of the pattern is named {name!r}")
        return self._bound.get(name)

    def search_in(self, edges: Edges, claimed: Container[ir.Node]) -> None:
        """Tell the pattern which nodes are taken, so that it can settle for a shorter match."""
        self._edges, self._claimed = edges, claimed

    def rebind(self, successors: Mapping[ir.Value, ir.Value]) -> None:
        """Follow the operands that were replaced when earlier matches were rewritten."""
        for name, bound in self._bound.items():
            if isinstance(bound, ir.Value):
                self._bound[name] = successors.get(bound, bound)

    def select(self, node: ir.Node) -> bool:
        if self.seed_types is not None and node.op_type not in self.seed_types:
            return False
        assert node.graph is not None
        matcher = Matcher(self._edges or Edges(node.graph), self._claimed)
        found = False
        for state in matcher.matches(self._steps, node):
            self.nodes, self._bound, self._droppable = matcher.in_order(state.nodes), state.bound, state.droppable
            if found := matcher.passes(self._where, self, state.nodes):
                break
        else:
            self.nodes, self._bound = [], {}
        if miss := matcher.nearest_miss(self.nodes):
            self.decline(miss.reason, *matcher.in_order(miss.nodes))
        return found

    def select_input(self, node: ir.Node, producer: ir.Node) -> bool:
        return producer in self.nodes

    def select_output(self, node: ir.Node, consumer: ir.Node) -> bool:
        return consumer in self.nodes

    def filter(self, nodes: list[ir.Node]) -> Iterable[ir.Node]:
        """Nodes are missing only if shared results would have closed a cycle. A shared tail can do without them."""
        missing = set(self.nodes).difference(nodes)
        if not missing:
            return nodes
        self.nodes = nodes
        self._bound = {
            name: [node for node in bound if node not in missing] if isinstance(bound, list) else bound
            for name, bound in self._bound.items()
        }
        holds = missing <= self._droppable and (self._where is None or is_yes(self._where(self)))
        return nodes if holds else []


def _seed_types(steps: Sequence[Step | Grow]) -> frozenset[str] | None:
    types: set[str] = set()
    for step in steps:
        if isinstance(step, Grow) or not step.op_types or step.kinds:
            return None
        types.update(name.rpartition("::")[2] for name in step.op_types)
        if not step.optional:
            break
    return frozenset(types)
