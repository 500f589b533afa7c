"""Puts nodes in topological order, and refuses graphs that have none."""

from collections.abc import Iterator

import onnx_ir as ir

from graphweld.errors import GraphweldError
from graphweld.graph.limits import DEEPEST_GRAPH
from graphweld.graph.queries import bodies_of, defined_values, describe, values_read


def check_nesting(graph: ir.Graph) -> None:
    """Everything that recurses into bodies relies on this."""
    level = [graph]
    for _ in range(DEEPEST_GRAPH):
        level = [body for outer in level for node in outer for body in bodies_of(node)]
    for node in (node for outer in level for node in outer if bodies_of(node)):
        raise GraphweldError(f"{describe(node)} nests graphs past the limit of {DEEPEST_GRAPH}")


def put_in_order(graph: ir.Graph, outer: frozenset[ir.Value] = frozenset()) -> None:
    """Sort a graph and its bodies, moving as little as possible. Raises on a cycle or a value that nothing makes."""
    visible = outer.union(defined_values(graph))
    for value in graph.outputs:
        if value not in visible:
            raise GraphweldError(f"nothing makes the graph output {value.name!r}")
    nodes = list(graph)
    reads = {node: values_read(node) for node in nodes}
    for node, read in reads.items():
        for value in read:
            if value not in visible:
                raise GraphweldError(f"{describe(node)} reads {value.name!r}, which nothing makes")
        for body in bodies_of(node):
            put_in_order(body, visible)
    ordered = list(_producers_first(reads))
    if ordered != nodes:
        # Appending a node that is already in the graph moves it.
        graph.extend(ordered)


def _producers_first(reads: dict[ir.Node, list[ir.Value]]) -> Iterator[ir.Node]:
    done: set[ir.Node] = set()
    for root in reads:
        path = {} if root in done else {root: iter(reads[root])}
        while path:
            for value in path[next(reversed(path))]:
                producer = value.producer()
                if producer is not None and producer in reads and producer not in done:
                    if producer in path:
                        raise GraphweldError(f"the graph has a cycle through {describe(producer)}")
                    path[producer] = iter(reads[producer])
                    break
            else:
                node = path.popitem()[0]
                done.add(node)
                yield node
