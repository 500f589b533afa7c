"""Small questions about values and nodes."""

from collections.abc import Iterator, Sequence

import numpy as np
import onnx_ir as ir

from graphweld.errors import GraphweldError
from graphweld.graph.plain import to_array, to_op, to_tensor
from graphweld.operators import lookup
from graphweld.operators.creation import CONSTANT_FORMS

GRADIENT_FACTOR = "graphweld.gradient_factor:1"
_GRAPH_TYPES = (ir.AttributeType.GRAPH, ir.AttributeType.GRAPHS)


def is_op(node: ir.Node | None, *op_types: str) -> bool:
    """Whether the node is one of these standard operators."""
    return node is not None and node.op_type in op_types and node.domain == ""


def is_custom(node: ir.Node) -> bool:
    """Whether a user has defined the node's operator."""
    return node.domain != "" and (operator := lookup(node.op_type, node.domain)) is not None and operator.is_custom


def has_formula(node: ir.Node) -> bool:
    """Whether the node's operator is element-wise and has native code."""
    operator = lookup(node.op_type, node.domain)
    # Rules that have asked this go on to tell operators apart by their type alone.
    is_namesake = node.domain != "" and lookup(node.op_type) is not None
    return operator is not None and operator.elementwise and operator.translate is not None and not is_namesake


def producer_of(value: ir.Value | None, *op_types: str) -> ir.Node | None:
    """The node that writes the value. If operators are named, it must be one of them."""
    producer = None if value is None else value.producer()
    return producer if not op_types or is_op(producer, *op_types) else None


def is_constant(value: ir.Value | None) -> bool:
    """Whether `constant_of` has an answer. This reads no weights."""
    if value is None:
        return False
    producer = value.producer()
    if producer is None:
        return value.const_value is not None and not value.is_graph_input()
    return _constant_attribute(producer) is not None


def constant_of(value: ir.Value | None) -> np.ndarray | None:
    """Return the array of an initializer or a Constant node. Do not write to it.

    An initializer that is also a graph input is only a default, so it gives None.
    """
    tensor = constant_tensor(value)
    return None if tensor is None else to_array(tensor)


def constant_tensor(value: ir.Value | None) -> ir.TensorProtocol | None:
    """Like `constant_of`, but reads no weights."""
    if value is None or not is_constant(value):
        return None
    producer = value.producer()
    if producer is None:
        return value.const_value
    attribute = _constant_attribute(producer)
    assert attribute is not None
    if attribute.name == "value":
        return attribute.value
    return to_tensor(np.array(attribute.value, dtype=CONSTANT_FORMS[attribute.name]))


def _constant_attribute(node: ir.Node) -> ir.Attr | None:
    if not is_op(node, "Constant"):
        return None
    for name, attribute in node.attributes.items():
        known = attribute.type == ir.AttributeType.TENSOR if name == "value" else name in CONSTANT_FORMS
        if known and not attribute.is_ref():
            return attribute
    return None


def bodies_of(node: ir.Node) -> list[ir.Graph]:
    """Return the graphs that the node holds as attributes."""
    bodies: list[ir.Graph] = []
    # Every pass asks this of every node, and the plain dict is several times quicker than its wrapper.
    for attribute in node.attributes.data.values():
        kind = attribute.type
        if kind in _GRAPH_TYPES and not attribute.is_ref():
            bodies += [attribute.value] if kind == ir.AttributeType.GRAPH else attribute.value
    return bodies


def graphs_within(graph: ir.Graph) -> Iterator[ir.Graph]:
    """Yield the graph and then its control-flow bodies, outer ones first."""
    yield graph
    for node in graph:
        for body in bodies_of(node):
            yield from graphs_within(body)


def all_graphs(model: ir.Model) -> Iterator[ir.Graph]:
    """Yield the main graph, the graphs of the functions, and every body in them."""
    yield from graphs_within(model.graph)
    for function in list(model.functions.values()):
        yield from graphs_within(function.graph)


def defined_values(graph: ir.Graph) -> Iterator[ir.Value]:
    """Yield the graph's own inputs, initializers and node outputs."""
    yield from graph.inputs
    yield from (value for value in graph.initializers.values() if not value.is_graph_input())
    for node in graph:
        yield from node.outputs


def captured_values(node: ir.Node) -> list[ir.Value]:
    """Return what the node's bodies read from outside, in order of first use."""
    captured: dict[ir.Value, None] = {}
    for body in bodies_of(node):
        local = set(defined_values(body))
        read = [value for inner in body for value in values_read(inner)]
        captured.update((value, None) for value in (*read, *body.outputs) if value not in local)
    return list(captured)


def values_read(node: ir.Node) -> list[ir.Value]:
    """Return the node's inputs, less the omitted ones, and then its captured values."""
    return [value for value in node.inputs if value is not None] + captured_values(node)


def rank_of(value: ir.Value | None) -> int | None:
    return None if value is None or value.shape is None else len(value.shape)


def input_at(node: ir.Node, index: int) -> ir.Value | None:
    """Return an optional input, which may be omitted or cut off."""
    return node.inputs[index] if index < len(node.inputs) else None


def integers_at(node: ir.Node, index: int) -> list[int] | None:
    """The numbers in an input of the operator's current form: none if it is omitted, and None unless it is constant."""
    inputs: Sequence[ir.Value | np.ndarray | None] = node.inputs
    if node.attributes:
        inputs = to_op(node).arrange(inputs, lambda array: array)
    given = inputs[index] if index < len(inputs) else None
    array = constant_of(given) if isinstance(given, ir.Value) else given
    return [] if given is None else None if array is None else array.ravel().tolist()


def is_read(value: ir.Value) -> bool:
    return bool(value.uses()) or value.is_graph_output()


def describe(node: ir.Node) -> str:
    """How a message names a node."""
    return f"node {node.name or next((value.name for value in node.outputs), '')!r} ({node.op_type})"


def named_constants(model: ir.Model) -> list[ir.Value]:
    """The initializers and the results of Constant nodes, in the main graph and the bodies within it."""
    values: list[ir.Value] = []
    for graph in graphs_within(model.graph):
        values += graph.initializers.values()
        values += (value for node in graph if is_op(node, "Constant") for value in node.outputs)
    return values


def gradient_factor(node: ir.Node) -> float:
    """What an Identity multiplies the gradient by. ONNX has no operator that stops one, so it is marked."""
    text = node.metadata_props.get(GRADIENT_FACTOR, "1") if is_op(node, "Identity") else "1"
    try:
        return float(text)
    except ValueError:
        raise GraphweldError(f"the metadata {GRADIENT_FACTOR!r} of {describe(node)} is not a number") from None
