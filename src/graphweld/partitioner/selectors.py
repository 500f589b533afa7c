"""Selectors say which nodes belong together."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass

import onnx_ir as ir


class Selector:
    """Grows one group from one seed, and may keep state while it does.

    `select` is called once. The group then grows breadth-first: each member's producers are offered in operand
    order, and then its consumers in graph order. A node that was refused may be offered again from another member.
    """

    # If set, only nodes of these operator types are offered as seeds, which saves making a selector for the rest.
    seed_types: Collection[str] | None = None

    _near_misses: tuple[tuple[tuple[ir.Node, ...], str], ...] = ()

    def select(self, node: ir.Node) -> bool:
        """Whether to start a group at this node."""
        raise NotImplementedError(f"{type(self).__name__} must define select(node)")

    def select_input(self, node: ir.Node, producer: ir.Node) -> bool:
        """Whether to add a node whose output the member `node` reads."""
        return False

    def select_output(self, node: ir.Node, consumer: ir.Node) -> bool:
        """Whether to add a node that reads an output of the member `node`."""
        return False

    def filter(self, nodes: list[ir.Node]) -> Iterable[ir.Node]:
        """Return the candidates to keep. They come in topological order, and those left out are free again."""
        return nodes

    def reset(self) -> None:
        """Go back to the state just after `select`. The group would have closed a cycle, and will grow again."""

    def decline(self, reason: str, *nodes: ir.Node) -> bool:
        """Record for `explain` why these nodes, or else the seed, were passed over. Returns False."""
        self._near_misses = (*self._near_misses, (nodes, reason))
        return False


@dataclass
class Predicate(Selector):
    """Takes every node that passes a stateless test. Such groups are found in one sweep, without growing."""

    accepts: Callable[[ir.Node], object]
    connected: bool = True

    def select(self, node: ir.Node) -> bool:
        return bool(self.accepts(node))

    def select_input(self, node: ir.Node, producer: ir.Node) -> bool:
        return self.select(producer)

    def select_output(self, node: ir.Node, consumer: ir.Node) -> bool:
        return self.select(consumer)
