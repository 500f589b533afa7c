"""Brings a model into the form that properties and kernels expect."""

import onnx_ir as ir

from graphweld.graph.copying import share_opsets
from graphweld.graph.queries import constant_of, graphs_within, is_constant, is_op
from graphweld.graph.shapes import infer_shapes


def prepare(model: ir.Model) -> None:
    """Simplify the model in place."""
    share_opsets(model)
    for graph in graphs_within(model.graph):
        for node in list(graph):
            if is_op(node, "Constant") and is_constant(value := node.outputs[0]) and not value.is_graph_output():
                constant = ir.Value(name=value.name, const_value=ir.tensor(constant_of(value)))
                value.replace_all_uses_with(constant)
                graph.remove(node, safe=True)
                graph.register_initializer(constant)
    infer_shapes(model)
