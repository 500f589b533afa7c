"""Keeps types and shapes on the values, for selectors to read."""

import onnx_ir as ir

from graphweld.graph.copying import copy_type
from graphweld.graph.inference import Inference
from graphweld.graph.inference.facts import Fact
from graphweld.graph.queries import is_constant
from graphweld.operators.sizes import Dim, symbol
from graphweld.partitioner.edges import inputs_of


def annotate_new_nodes(model: ir.Model, nodes: list[ir.Node]) -> None:
    """Work out the types and shapes that a property left off its new nodes, from those of their operands."""
    if all(value.type is not None and value.shape is not None for node in nodes for value in node.outputs):
        return
    inference = Inference(model)
    # Named sizes go in under aliases, so that the names which inference invents cannot be mistaken for them.
    aliases: dict[object, Dim] = {}

    def alias(size: int | ir.SymbolicDim) -> Dim:
        if isinstance(size, int):
            return size
        return aliases.setdefault(size.value or object(), symbol(f"given_{len(aliases)}"))

    for node in nodes:
        for value in inputs_of(node):
            if not is_constant(value):
                shape = None if value.shape is None else tuple(alias(size) for size in value.shape)
                inference.facts[value] = Fact.of_type(value.type, shape)
        inference.visit(node)
        names = {size: name for name, size in aliases.items() if isinstance(name, str)}
        for value in node.outputs:
            fact = inference.fact(value)
            if value.type is None and fact.dtype is not None:
                value.type = copy_type(fact.container) or ir.TensorType(fact.dtype)
            if value.shape is None and fact.shape is not None:
                value.shape = ir.Shape([size if isinstance(size, int) else names.get(size) for size in fact.shape])


def unannotated_values(model: ir.Model) -> set[ir.Value]:
    values = (value for node in model.graph for value in node.outputs)
    return {value for value in values if value.name and (value.type is None or value.shape is None)}
