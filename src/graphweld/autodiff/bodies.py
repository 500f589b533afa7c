"""Turns what a builder has made into parts of a graph."""

from collections.abc import Container, Iterable, Sequence

import onnx_ir as ir

from graphweld.graph.annotations import typed_like
from graphweld.graph.building import Builder
from graphweld.graph.cleanup import discard
from graphweld.graph.dependence import is_pure
from graphweld.graph.plain import opset_of
from graphweld.graph.queries import bodies_of, constant_of, input_at, is_op, values_read


def draws_numbers(node: ir.Node) -> bool:
    """Whether a node without a body may give other results when it runs again."""
    if is_op(node, "Dropout"):
        flags = [constant_of(input_at(node, position)) for position in (1, 2)]
        return input_at(node, 2) is not None and all(flag is None or flag.any() for flag in flags)
    return not bodies_of(node) and not is_pure(node)


def loop_controls() -> list[ir.Value]:
    """The first two inputs of a Loop's body."""
    return [ir.Value(type=ir.TensorType(kind), shape=ir.Shape([])) for kind in (ir.DataType.INT64, ir.DataType.BOOL)]


def prune(builder: Builder, results: Iterable[ir.Value], known: Container[ir.Value] = ()) -> set[ir.Value]:
    """Drop the nodes that the results do not need, if `known` values come from elsewhere. Gives the values read."""
    needed, kept = set(results), []
    for node in reversed(builder.nodes):
        if any(value in needed and value not in known for value in node.outputs):
            needed.update(values_read(node))
            kept.append(node)
        else:
            discard(node)
    builder.nodes[:] = reversed(kept)
    return needed


def body_of(builder: Builder, name: str, inputs: Sequence[ir.Value], results: Sequence[ir.Value]) -> ir.Graph:
    # Each output must be made in the body, and differ from the others.
    outputs = [typed_like(builder.op("Identity", result), result) for result in results]
    for value in inputs:
        value.name = value.name or f"{name}/input"
    nodes = finished_nodes(builder, name)
    return ir.Graph(inputs, outputs, nodes=nodes, name=name, opset_imports={"": opset_of(nodes[-1])})


def finished_nodes(builder: Builder, stem: str) -> list[ir.Node]:
    """The builder's nodes after those of their constants, all with names, which may repeat."""
    nodes = [*_constant_nodes(builder.nodes), *builder.nodes]
    for node in nodes:
        node.name = node.name or f"{stem}/{node.op_type}"
        for value in node.outputs:
            value.name = value.name or f"{node.name}_output"
    return nodes


def _constant_nodes(nodes: Sequence[ir.Node]) -> list[ir.Node]:
    """Make one node for each distinct new constant. As initializers, they would be taken for weights."""
    made: dict[tuple[object, ...], ir.Node] = {}
    nested = [inner for node in nodes for body in bodies_of(node) for inner in body.all_nodes()]
    for reader in (*nodes, *nested):
        for index, value in enumerate(reader.inputs):
            if value is not None and value.graph is None and (tensor := value.const_value) is not None:
                key = (tensor.dtype, tensor.shape.numpy(), tensor.tobytes())
                if key not in made:
                    result = ir.Value(type=value.type, shape=value.shape)
                    made[key] = ir.node("Constant", [], {"value": tensor}, outputs=[result])
                reader.replace_input_with(index, made[key].outputs[0])
    return list(made.values())
