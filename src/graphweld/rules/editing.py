"""Puts a graph right after an edit in place."""

import onnx_ir as ir

from graphweld.graph.cleanup import remove_dead_nodes
from graphweld.graph.ordering import put_in_order
from graphweld.graph.prepare import prepare
from graphweld.graph.shapes import infer_shapes


def refresh(model: ir.Model) -> None:
    """Sort the nodes, drop the dead ones, and infer types and shapes again."""
    put_in_order(model.graph)
    remove_dead_nodes(model.graph)
    infer_shapes(model)


def simplify(model: ir.Model) -> None:
    """Refresh, and also fold constants and merge equal nodes. Whole operators stay whole."""
    prepare(model, expands=lambda node: False)
