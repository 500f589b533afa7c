"""Groups that hold operators which run only once they are expanded, such as those of com.microsoft."""

from typing import Any

import onnx_ir as ir

from graphweld.graph.expansion.registry import EXPANSIONS
from graphweld.graph.groups import is_group, operators_in
from graphweld.graph.inlining import inline_call
from graphweld.graph.queries import graphs_within
from graphweld.partitioner import Property, has_plugin
from graphweld.partitioner.plugins import attach_to_saved_groups
from graphweld.partitioner.registry import resolve


def open_foreign_groups(model: ir.Model, backend: Any) -> None:
    """Put back the nodes of each such group that no plug-in will run, since `prepare` does not enter groups."""
    if not any(_is_foreign(node) for function in model.functions.values() for node in function):
        return
    for stage in resolve(backend):
        if isinstance(stage, Property):
            attach_to_saved_groups(model, stage)
    for graph in graphs_within(model.graph):
        # The loop also comes to the nodes that it inserts, and so to nested groups.
        for node in graph:
            function = model.functions.get(node.op_identifier())
            if function is None or not is_group(function) or has_plugin(model, node):
                continue
            if any(map(_is_foreign, operators_in(model, node))):
                inline_call(node, function)


def _is_foreign(node: ir.Node) -> bool:
    return node.domain != "" and (node.domain, node.op_type) in EXPANSIONS
