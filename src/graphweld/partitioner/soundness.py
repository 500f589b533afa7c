"""Checks that a graph is still whole after a property has run, and puts its nodes back in order."""

import onnx_ir as ir

from graphweld.errors import GraphweldError
from graphweld.graph.names import Names
from graphweld.graph.ordering import put_in_order
from graphweld.graph.queries import bodies_of, describe, graphs_within


def settle(model: ir.Model) -> None:
    """Sort the main graph and its bodies. Raises if a value is undefined or defined twice, or if there is a cycle."""
    if not _is_in_order(model.graph, {None}, model.opset_imports):
        put_in_order(model.graph)


def _is_in_order(graph: ir.Graph, outer: set[ir.Value | None], imports: dict[str, int]) -> bool:
    """One quick pass, since it follows nearly every property. It also checks names and operator sets."""
    given = (*graph.inputs, *graph.initializers.values())
    defined = {*outer, *given}
    named = {value.name: value for value in given}
    in_order = True
    for node in graph:
        if node.domain not in imports:
            raise GraphweldError(f"{describe(node)} is of operator set {node.domain!r}, which is not imported")
        if not defined.issuperset(node.inputs):
            in_order = False
        for body in bodies_of(node):
            in_order &= _is_in_order(body, defined, imports)
        for value in node.outputs:
            defined.add(value)
            name = value.name
            if name and named.setdefault(name, value) is not value:
                raise GraphweldError(f"{describe(node)} makes {name!r}, which is the name of another value")
    return in_order and defined.issuperset(graph.outputs)


def name_nodes(graph: ir.Graph) -> None:
    """Name the nodes that have no name, as decisions and errors refer to nodes by it."""
    nodes = [node for inner in graphs_within(graph) for node in inner]
    names = Names(node.name for node in nodes)
    for node in nodes:
        if not node.name:
            node.name = names.fresh(node.op_type)


def drop_stray_readers(values: list[ir.Value]) -> None:
    """Detach nodes that a property made and then did not return, as they would still count as readers."""
    for value in values:
        for reader, index in value.uses():
            if reader.graph is None:
                reader.replace_input_with(index, None)
