"""Annotates values with their element types and symbolic shapes."""

import onnx_ir as ir

from graphweld.graph.copying import copy_type, share_opsets
from graphweld.graph.inference import Inference
from graphweld.graph.inference.facts import Fact, common_shape
from graphweld.graph.queries import all_graphs, defined_values
from graphweld.operators.shapes import PartialShape
from graphweld.operators.sizes import Dim, Size


def infer_shapes(model: ir.Model) -> None:
    """Give every value the type and shape that follow from the model's inputs, in place.

    Earlier annotations are replaced. Two sizes with the same name are equal on every run, and an unknown size gets a
    name of its own. The graphs must be in topological order.
    """
    share_opsets(model)
    inference = Inference(model)
    inference.visit_model()
    annotate(inference)


def annotate(inference: Inference) -> None:
    """Write what the inference has found onto the values of its model."""
    model = inference.model
    names = _output_axis_names(inference)
    for graph in all_graphs(model):
        for value in defined_values(graph):
            if graph is model.graph and value.is_graph_input():
                continue
            facts = inference.function_facts.get(value) or [inference.fact(value)]
            shape: PartialShape | None = facts[0].shape
            for other in facts[1:]:
                shape = common_shape(shape, other.shape)
            if shape is None and value.shape is not None and value.is_graph_output() and graph is model.graph:
                # A file is not valid without the ranks of its outputs.
                shape = [None] * len(value.shape)
            _set_type(value, facts)
            value.shape = _to_shape(shape, names)


def _set_type(value: ir.Value, facts: list[Fact]) -> None:
    first = facts[0]
    if any(fact.dtype != first.dtype for fact in facts):
        value.type = None
    elif first.container is not None:
        value.type = copy_type(first.container)
    elif first.dtype is not None:
        value.type = ir.TensorType(first.dtype)


def _to_shape(shape: PartialShape | None, names: dict[Dim, str]) -> ir.Shape | None:
    if shape is None:
        return None
    return ir.Shape([names.get(dim, dim.text) if isinstance(dim, Size) else dim for dim in shape])


def _output_axis_names(inference: Inference) -> dict[Dim, str]:
    """Keep the names that the author gave to the axes of the outputs, where they claim nothing that is unproven."""
    graph = inference.model.graph
    given = {dim for value in graph.inputs for dim in inference.fact(value).shape or ()}
    taken = {str(dim) for value in graph.inputs for dim in value.shape or ()}
    names: dict[Dim, str] = {}
    for value in graph.outputs:
        for dim, declared in zip(inference.fact(value).shape or (), value.shape or (), strict=False):
            name = declared.value if isinstance(declared, ir.SymbolicDim) else None
            authored = name is not None and name.isidentifier() and not name.startswith(("unknown_", "size_"))
            if name and authored and name not in taken and isinstance(dim, Size) and dim not in given:
                names.setdefault(dim, name)
                taken.add(name)
    return names
