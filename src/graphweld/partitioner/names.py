"""Unique names that come out the same on every run."""

from collections.abc import Iterable

import onnx_ir as ir

from graphweld.graph.queries import graphs_within


class Names:
    def __init__(self, taken: Iterable[str | None]) -> None:
        self._taken = set(taken)
        self._last_suffix: dict[str, int] = {}

    def fresh(self, wish: str) -> str:
        name = wish
        while name in self._taken:
            self._last_suffix[wish] = self._last_suffix.get(wish, 0) + 1
            name = f"{wish}_{self._last_suffix[wish]}"
        self._taken.add(name)
        return name


def name_nodes(graph: ir.Graph) -> None:
    """Name the nodes that have no name, as decisions and errors refer to nodes by it."""
    nodes = [node for inner in graphs_within(graph) for node in inner]
    names = Names(node.name for node in nodes)
    for node in nodes:
        if not node.name:
            node.name = names.fresh(node.op_type)
