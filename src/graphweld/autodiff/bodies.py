"""Turns what a builder has made into parts of a graph."""

from collections.abc import Sequence

import onnx_ir as ir

from graphweld.graph.annotations import typed_like
from graphweld.graph.building import Builder
from graphweld.graph.plain import opset_of
from graphweld.graph.queries import bodies_of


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
