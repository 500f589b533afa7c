"""Who reads whom in one graph. A captured value is an edge, and a graph output is a reader."""

from collections.abc import Container

import onnx_ir as ir

from graphweld.graph.queries import values_read
from graphweld.system.caching import cached_property


class Edges:
    """A sorted graph's nodes by position. The tables are built on demand, as most properties match nothing."""

    def __init__(self, graph: ir.Graph) -> None:
        self.nodes = list(graph)

    @cached_property
    def position(self) -> dict[ir.Node, int]:
        return {node: index for index, node in enumerate(self.nodes)}

    @cached_property
    def producers(self) -> list[list[int]]:
        """In operand order, without repeats."""
        source = {value: index for index, node in enumerate(self.nodes) for value in node.outputs}
        return [
            list({source[value]: None for value in inputs_of(node) if value in source})  #
            for node in self.nodes
        ]

    @cached_property
    def consumers(self) -> list[list[int]]:
        """In graph order, without repeats."""
        consumers: list[list[int]] = [[] for _ in self.nodes]
        for index, producers in enumerate(self.producers):
            for producer in producers:
                consumers[producer].append(index)
        return consumers


def inputs_of(node: ir.Node) -> list[ir.Value]:
    """`values_read`, made quick for the many nodes that have no attribute to hold a body."""
    if node.attributes.data:
        return values_read(node)
    return [value for value in node.inputs if value is not None]


def readers_of(value: ir.Value) -> list[ir.Node]:
    """Return the nodes that read the value, those in control-flow bodies included."""
    return [node for node in value.consumers() if node.graph is not None]


def why_visible(value: ir.Value, members: Container[ir.Node]) -> str | None:
    """Say who besides `members` can see the value, or return None if no one can."""
    if value.is_graph_output():
        return f"{value.name} is also a graph output"
    for reader, _ in value.uses():
        if reader not in members and reader.graph is not None:
            place = "" if reader.graph is value.graph else " in a control-flow body"
            return f"{value.name} is also read by {reader.name}{place}"
    return None
