"""Adds nodes and constants to a model under names that nothing else has."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from graphweld.graph.copying import copy_type
from graphweld.graph.names import Names
from graphweld.graph.queries import all_graphs, defined_values


class Inserter:
    """Every addition is made at a `place`: in that node's graph, and just before it."""

    def __init__(self, model: ir.Model) -> None:
        graphs = list(all_graphs(model))
        values = [value.name for graph in graphs for value in defined_values(graph)]
        self._names = Names([*values, *(node.name for graph in graphs for node in graph)])

    def name(self, wish: str) -> str:
        return self._names.fresh(wish)

    def constant(self, place: ir.Node, name: str, array: np.ndarray) -> ir.Value:
        assert place.graph is not None
        tensor = ir.Tensor(np.asarray(array), name=self.name(name))
        value = ir.Value(name=tensor.name, type=ir.TensorType(tensor.dtype), shape=tensor.shape, const_value=tensor)
        place.graph.register_initializer(value)
        return value

    def node(
        self, place: ir.Node, name: str, op_type: str, inputs: Sequence[ir.Value | None], **attributes: Any
    ) -> ir.Value:
        """Add a node with one output, which is returned and has the node's name."""
        assert place.graph is not None
        output = ir.Value(name=self.name(name))
        place.graph.insert_before(place, ir.node(op_type, inputs, attributes, outputs=[output], name=output.name))
        return output

    def repeat(self, place: ir.Node, node: ir.Node, inputs: Sequence[ir.Value | None] | None = None) -> ir.Value:
        """Add a copy of a node that has one output."""
        inputs = node.inputs if inputs is None else inputs
        output = self.node(place, node.name or node.op_type, node.op_type, inputs, **node.attributes)
        return typed_like(output, node.outputs[0])


def typed_like(value: ir.Value, pattern: ir.Value, dtype: ir.DataType | None = None) -> ir.Value:
    """Give the value the pattern's shape, and its type unless another is named."""
    value.type = copy_type(pattern.type) if dtype is None else ir.TensorType(dtype)
    value.shape = None if pattern.shape is None else pattern.shape.copy()
    return value


def take_over(old: ir.Value, new: ir.Value) -> None:
    """Give a newly made value the readers and the name of the old one, whose producer is left dead."""
    old.replace_all_uses_with(new, replace_graph_outputs=True)
    old.name, new.name = new.name, old.name
