"""How a group is stored: an ONNX function that holds its operators, and a node that calls it."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import onnx_ir as ir

from graphweld.graph.plain import attributes_of
from graphweld.graph.queries import graphs_within
from graphweld.operators.op import GROUP_DOMAIN

DOMAIN = GROUP_DOMAIN
DOMAIN_VERSION = 1

# Keys in `metadata_props`. The call repeats the function's kind, because a selector sees only nodes.
KIND_KEY = "graphweld.kind"
PROPERTY_KEY = "graphweld.property"
# On a call whose property lets its leading axes be changed.
ROW_WISE_KEY = "graphweld.row_wise"
# On a node that a rewrite made: the names of the nodes that it stands for, as a JSON list.
REPLACES_KEY = "graphweld.replaces"

# The first version in which functions and nodes have metadata, and functions have types.
IR_VERSION = 10


@dataclass(frozen=True)
class Group:
    """`node.inputs` feed `function.inputs` by position, so the weights are found on `node`."""

    node: ir.Node
    function: ir.Function
    kind: str
    property: str
    attributes: Mapping[str, Any]
    # The session's settings, for `create_kernel`.
    threads: int = 1
    precision: str = "f32"
    options: Mapping[str, Any] = field(default_factory=dict)


def find_group(model: ir.Model, node: ir.Node) -> Group | None:
    """Return the group that the node calls, or None for an operator or a user's own function."""
    function = model.functions.get(node.op_identifier())
    if function is None or not is_group(function):
        return None
    metadata = function.metadata_props
    attributes = attributes_of(node)
    return Group(node, function, metadata[KIND_KEY], metadata.get(PROPERTY_KEY, ""), attributes)


def is_group(function: ir.Function) -> bool:
    return KIND_KEY in function.metadata_props


def kind_of(node: ir.Node) -> str | None:
    """Return the kind of the group that the node calls, if it calls one."""
    return node.metadata_props.get(KIND_KEY) if node.domain else None


def is_row_wise_group(node: ir.Node) -> bool:
    """Whether the node calls a group whose property is `row_wise`."""
    return kind_of(node) is not None and ROW_WISE_KEY in node.metadata_props


def original_names(node: ir.Node) -> list[str]:
    """Return the names of the model's own nodes that an operator stands for, which a rewrite may have merged."""
    try:
        names = json.loads(node.metadata_props.get(REPLACES_KEY, "null"))
    except ValueError:
        names = None
    return [str(name) for name in names] if isinstance(names, list) else [node.name or node.op_type]


def operators_in(model: ir.Model, node: ir.Node) -> list[ir.Node]:
    """Return the nodes of a group's body in order, with nested groups opened. Any other node stands for itself."""
    operators = []
    pending = [node]
    while pending:
        current = pending.pop()
        function = model.functions.get(current.op_identifier())
        if function is not None and is_group(function):
            pending.extend(reversed(function))
        else:
            operators.append(current)
    return operators


def functions_called(model: ir.Model, graph: ir.Graph) -> list[ir.Function]:
    """Return the functions that the graph calls, directly or not, in the model's order."""
    called = set()
    pending = [graph]
    while pending:
        for inner in graphs_within(pending.pop()):
            for node in inner:
                identifier = node.op_identifier()
                if identifier in model.functions and identifier not in called:
                    called.add(identifier)
                    pending.append(model.functions[identifier].graph)
    return [function for identifier, function in model.functions.items() if identifier in called]


def drop_unused_groups(model: ir.Model) -> None:
    groups = [function for function in model.functions.values() if is_group(function)]
    if groups:
        roots = [model.graph, *(function.graph for function in model.functions.values() if not is_group(function))]
        used = {function.identifier() for root in roots for function in functions_called(model, root)}
        for function in groups:
            if function.identifier() not in used:
                del model.functions[function.identifier()]
