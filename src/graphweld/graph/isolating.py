"""Copies one node into a model of its own, where it can be expanded or opened without touching its graph."""

from collections.abc import Iterable, Sequence

import onnx_ir as ir

from graphweld.graph.copying import Copier, copy_type
from graphweld.graph.queries import constant_tensor, is_read


def isolate(node: ir.Node, inputs: Sequence[ir.Value | None], attributes: Iterable[ir.Attr] | None = None) -> ir.Model:
    """`inputs` are new values, and those without a constant become the inputs. The outputs are those that are read."""
    assert node.graph is not None
    given = [value for value in inputs if value is not None]
    for position, value in enumerate(given):
        # Naming a value also names its tensor, which the real graph shares.
        tensor, value.const_value = value.const_value, None
        value.name = f"{node.name}/input_{position}"
        value.const_value = tensor
    outputs = [Copier().copy_value(value) or ir.Value() for value in node.outputs]
    attributes = node.attributes.values() if attributes is None else attributes
    copy = ir.Node(
        node.domain, node.op_type, inputs, attributes, overload=node.overload, outputs=outputs, name=node.name
    )
    graph = ir.Graph(
        [value for value in given if value.const_value is None],
        [new for old, new in zip(node.outputs, outputs, strict=True) if is_read(old)],
        nodes=[copy],
        initializers=[value for value in given if value.const_value is not None],
        opset_imports=dict(node.graph.opset_imports),
    )
    return ir.Model(graph, ir_version=10)


def placeholders(node: ir.Node) -> list[ir.Value | None]:
    """A new value for each input of the node, with its type, its shape and any constant."""
    return [
        value and ir.Value(type=copy_type(value.type), shape=value.shape, const_value=constant_tensor(value))
        for value in node.inputs
    ]
