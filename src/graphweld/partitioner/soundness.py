"""Checks that a graph is still whole after a property has run, and puts its nodes back in order."""

from collections.abc import Iterator

import onnx_ir as ir

from graphweld.errors import GraphweldError
from graphweld.graph.queries import bodies_of
from graphweld.partitioner.blame import describe
from graphweld.partitioner.edges import inputs_of


def settle(model: ir.Model) -> None:
    """Sort the main graph and its bodies. Raises if a value is undefined or defined twice, or if there is a cycle."""
    _settle(model.graph, set(), model.opset_imports)


def _settle(graph: ir.Graph, outer: set[ir.Value], imports: dict[str, int]) -> None:
    nodes = list(graph)
    defined = {None, *outer, *graph.inputs, *graph.initializers.values()}
    named = {value.name: value for value in (*graph.inputs, *graph.initializers.values())}
    bodies = []
    in_order = True
    for node in nodes:
        if node.domain not in imports:
            raise GraphweldError(f"{describe([node])} is of operator set {node.domain!r}, which is not imported")
        read = node.inputs
        if node.attributes and (held := bodies_of(node)):
            bodies += held
            read = inputs_of(node)
        if not defined.issuperset(read):
            in_order = False
        for value in node.outputs:
            defined.add(value)
            if value.name and named.setdefault(value.name, value) is not value:
                raise GraphweldError(f"{describe([node])} makes {value.name!r}, which is the name of another value")
    for value in graph.outputs:
        if value not in defined:
            raise GraphweldError(f"nothing makes the graph output {value.name!r}")
    if not in_order:
        for node in nodes:
            for value in inputs_of(node):
                if value not in defined:
                    raise GraphweldError(f"{describe([node])} reads {value.name!r}, which nothing makes")
        # Appending a node that is already in the graph moves it.
        graph.extend(list(_in_order(graph, nodes)))
    for body in bodies:
        _settle(body, defined, imports)  # type: ignore[arg-type]


def _in_order(graph: ir.Graph, nodes: list[ir.Node]) -> Iterator[ir.Node]:
    """Yield the nodes as they stand, except that producers are pulled ahead of their readers."""
    done: set[ir.Node] = set()
    for root in nodes:
        if root in done:
            continue
        path = {root: iter(inputs_of(root))}
        while path:
            node = next(reversed(path))
            for value in path[node]:
                producer = value.producer()
                if producer is not None and producer not in done and producer.graph is graph:
                    if producer in path:
                        raise GraphweldError(f"there is a cycle through {describe([producer])}")
                    path[producer] = iter(inputs_of(producer))
                    break
            else:
                done.add(path.popitem()[0])
                yield node


def drop_stray_readers(values: list[ir.Value]) -> None:
    """Detach nodes that a property made and then did not return, as they would still count as readers."""
    for value in values:
        for reader, index in value.uses():
            if reader.graph is None:
                reader.replace_input_with(index, None)
