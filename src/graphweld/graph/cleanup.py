"""Removes what no output needs."""

from collections.abc import Container

import onnx_ir as ir

from graphweld.graph.queries import bodies_of, is_read


def remove_dead_nodes(graph: ir.Graph, keep: Container[ir.Value] = ()) -> None:
    """Remove the unread nodes and initializers of a sorted graph and its bodies, except the initializers in `keep`."""
    for node in reversed(graph):
        if any(map(is_read, node.outputs)):
            for body in bodies_of(node):
                remove_dead_nodes(body, keep)
        else:
            discard(node)
    for name, value in list(graph.initializers.items()):
        if not (is_read(value) or value.is_graph_input() or value in keep):
            del graph.initializers[name]


def discard(node: ir.Node) -> None:
    """Take a node out of its graph, so that neither it nor its bodies count as readers any more."""
    for reader in (node, *(inner for body in bodies_of(node) for inner in body.all_nodes())):
        for index in range(len(reader.inputs)):
            reader.replace_input_with(index, None)
    if node.graph is not None:
        node.graph.remove(node)
