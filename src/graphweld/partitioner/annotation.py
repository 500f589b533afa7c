"""Keeps types and shapes on the values, for selectors to read."""

import onnx_ir as ir

from graphweld.graph.annotations import Annotations


def annotate_new_nodes(model: ir.Model, nodes: list[ir.Node]) -> None:
    """Work out the types and shapes that a property left off its new nodes, from those of their operands."""
    if all(value.type is not None and value.shape is not None for node in nodes for value in node.outputs):
        return
    annotations = Annotations(model)
    for node in nodes:
        annotations.add(node)


def unannotated_values(model: ir.Model) -> set[ir.Value]:
    values = (value for node in model.graph for value in node.outputs)
    return {value for value in values if value.name and (value.type is None or value.shape is None)}
