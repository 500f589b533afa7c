"""Replaces calls to groups by the operators in them. Those and their results keep their names."""

from collections.abc import Callable

import onnx_ir as ir

from graphweld.graph.groups import Group, drop_unused_groups, find_group
from graphweld.graph.inlining import inline_call
from graphweld.graph.names import Names
from graphweld.graph.queries import bodies_of, defined_values, graphs_within


def open_groups(model: ir.Model, chosen: Callable[[Group], bool] = lambda group: True) -> None:
    pending = list(model.graph)
    names = Names(value.name for graph in graphs_within(model.graph) for value in defined_values(graph))
    while pending:
        node = pending.pop()
        pending += [inner for body in bodies_of(node) for inner in body]
        group = find_group(model, node)
        if group is not None and chosen(group):
            pending += _open(group, names)
    drop_unused_groups(model)


def open_static_regions(model: ir.Model) -> None:
    open_groups(model, is_static_region)


def is_static_region(group: Group) -> bool:
    return group.kind.startswith("static_shape:")


def _open(group: Group, value_names: Names) -> list[ir.Node]:
    assert group.node.graph is not None
    for domain, version in group.function.opset_imports.items():
        group.node.graph.opset_imports.setdefault(domain, version)
    results = {value.name for value in group.node.outputs}
    nodes = inline_call(group.node, group.function)
    for node, original in zip(nodes, group.function, strict=False):
        node.name = original.name
        for value, formal in zip(node.outputs, original.outputs, strict=True):
            if formal.name and value.name not in results:
                value.name = value_names.fresh(formal.name)
    return nodes
