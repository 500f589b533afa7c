"""Merges common subexpressions."""

from collections.abc import Hashable
from typing import Any

import numpy as np
import onnx_ir as ir

from graphweld.graph.dependence import is_pure
from graphweld.graph.editing import Editor
from graphweld.graph.plain import attributes_of
from graphweld.graph.queries import is_op


class Merger:
    """A rule that replaces a node by an earlier one of the same graph that gives the same results.

    Small constants are compared by value. Weights are compared by identity, as reading them would slow the start.
    """

    name = "merge_equal_nodes"

    def __init__(self) -> None:
        self._nodes: dict[Hashable, ir.Node] = {}
        self._constants: dict[Hashable, ir.Value] = {}

    def __call__(self, editor: Editor, node: ir.Node) -> bool:
        # An Identity that makes a graph output is there for its name.
        if not node.outputs or not is_pure(node) or (is_op(node, "Identity") and node.outputs[0].is_graph_output()):
            return False
        for index, value in enumerate(node.inputs):
            if value is not None and editor.is_foldable(value) and (array := editor.fact(value).constant) is not None:
                key = (node.graph, _hashable(array))
                # Folding may have dropped the first of its kind since.
                if key not in self._constants or not self._constants[key].is_initializer():
                    self._constants[key] = value
                node.replace_input_with(index, self._constants[key])
        earlier = self._nodes.setdefault((node.graph, _identity(editor, node)), node)
        if earlier is not node:
            editor.replace(node, earlier.outputs)
        return earlier is not node


def _identity(editor: Editor, node: ir.Node) -> Hashable:
    fact = editor.fact(node.outputs[0])
    if len(node.outputs) == 1 and fact.content is not None and fact.constant is None:
        sizes = tuple(fact.content.flat)
        if None not in sizes:
            return fact.dtype, fact.shape, sizes
    attributes = tuple(sorted((name, _hashable(value)) for name, value in attributes_of(node).items()))
    return node.domain, node.op_type, node.inputs, attributes, tuple(bool(value.name) for value in node.outputs)


def _hashable(item: Any) -> Hashable:
    if isinstance(item, np.ndarray):
        return item.dtype, item.shape, item.tobytes()
    if isinstance(item, tuple):
        return tuple(map(_hashable, item))
    # Unlike `==`, this tells 0.0 from -0.0.
    return repr(item)
