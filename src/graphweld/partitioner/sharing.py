"""Keeps a model with very many groups within the number of functions that ONNX allows."""

from collections.abc import Hashable

import onnx_ir as ir

from graphweld.graph.groups import is_group
from graphweld.graph.queries import all_graphs, defined_values

# onnx's checker refuses a model with more.
MOST_FUNCTIONS = 10_000

_Type = ir.AttributeType
_COMPARABLE = (_Type.INT, _Type.INTS, _Type.FLOAT, _Type.FLOATS, _Type.STRING, _Type.STRINGS)


def share_functions(model: ir.Model) -> None:
    """Let groups with equal bodies call one function. That loses their inner names, so do no more than is needed."""
    excess = len(model.functions) - MOST_FUNCTIONS
    if excess <= 0:
        return
    first_with: dict[Hashable, ir.Function] = {}
    merged: dict[ir.OperatorIdentifier, ir.Function] = {}
    # Inner groups come first, so the groups that call them can turn out equal too.
    for function in model.functions.values():
        key = _structure(function, merged) if is_group(function) and len(merged) < excess else None
        if key is not None and first_with.setdefault(key, function) is not function:
            merged[function.identifier()] = first_with[key]
    for identifier in merged:
        del model.functions[identifier]
    for function in dict.fromkeys(merged.values()):
        for value in defined_values(function.graph):
            value.type = value.shape = None
    for graph in all_graphs(model):
        for node in graph:
            if (shared := merged.get(node.op_identifier())) is not None:
                node.domain, node.op_type, node.overload = shared.identifier()


def _structure(function: ir.Function, merged: dict[ir.OperatorIdentifier, ir.Function]) -> Hashable | None:
    """Return all that decides what the function computes, or None if it holds a tensor or a graph."""
    number: dict[ir.Value | None, int] = {value: index for index, value in enumerate(defined_values(function.graph))}
    nodes = []
    for node in function:
        if any(attribute.type not in _COMPARABLE for attribute in node.attributes.values()):
            return None
        operator = node.op_identifier()
        nodes.append(
            (
                merged[operator].identifier() if operator in merged else operator,
                tuple(number.get(value) for value in node.inputs),
                tuple(bool(value.name) for value in node.outputs),
                tuple((name, repr(attribute.value)) for name, attribute in node.attributes.items()),
            )
        )
    return (
        tuple(function.metadata_props.items()),
        tuple(map(id, function.meta.values())),
        tuple(function.attributes),
        len(function.inputs),
        tuple(nodes),
        tuple(number[value] for value in function.outputs),
    )
