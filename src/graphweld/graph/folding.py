"""Computes ahead of time what does not depend on the model's data."""

import math

import numpy as np
import onnx_ir as ir

from graphweld.errors import GraphweldError
from graphweld.graph.dependence import is_pure
from graphweld.graph.editing import Editor
from graphweld.graph.inference.facts import RULE_ERRORS, Fact
from graphweld.graph.limits import LARGEST_CONSTANT, LARGEST_FOLD_GROWTH, TOTAL_FOLD_GROWTH
from graphweld.graph.plain import to_op
from graphweld.graph.queries import constant_of, constant_tensor, describe, is_constant, is_custom, is_op
from graphweld.graph.widening import note_widening
from graphweld.operators import bind

# Their results are at most a few times the size of their operand, so they need no limit.
_PROPORTIONAL = frozenset({"Cast", "Compress", "NonZero", "Unique"})


class Folder:
    """A rule that replaces a node by constants.

    It leaves alone random operators, the defaults of optional inputs, DequantizeLinear (so that quantized weights
    stay small), nodes that fail (which may be in a branch that never runs) and results that would grow too large.
    """

    name = "fold_constants"

    def __init__(self) -> None:
        self._growth_left = TOTAL_FOLD_GROWTH

    def __call__(self, editor: Editor, node: ir.Node) -> bool:
        if is_op(node, "If"):
            return _take_branch(editor, node)
        if node.domain != "" and not is_custom(node):
            return False
        if is_op(node, "Identity") and node.outputs and node.outputs[0].is_graph_output():
            return False
        results = self._results(editor, node)
        if not results:
            return False
        build = editor.after(node)
        constants = [build.constant(result) for result in results]
        if is_op(node, "Cast"):
            note_widening(node.inputs[0], constants[0])
        return build.finish(constants)

    def _results(self, editor: Editor, node: ir.Node) -> list[np.ndarray | ir.TensorProtocol] | None:
        if is_op(node, "Constant"):
            return [tensor for value in node.outputs if (tensor := constant_tensor(value)) is not None]
        facts = [editor.fact(value) for value in node.outputs]
        if all(fact.constant is not None for fact in facts):
            return [fact.constant for fact in facts if fact.constant is not None]
        operands = [value for value in node.inputs if value is not None]
        if not all(map(editor.is_foldable, operands)) or not is_pure(node) or is_op(node, "DequantizeLinear"):
            return None
        growth = 0.0
        if not is_op(node, *_PROPORTIONAL):
            growth = sum(map(_bytes_in, facts)) - sum(_bytes_in(editor.fact(value)) for value in set(operands))
        if growth > min(LARGEST_FOLD_GROWTH, self._growth_left):
            return None
        self._growth_left -= max(int(growth), 0)
        return _evaluate(node)


def refuse_huge_constants(editor: Editor) -> None:
    """Raise if the main graph is sure to make a tensor past the limit, from its constants alone."""
    fixed: set[ir.Value | None] = {None}
    for node in editor.model.graph:
        if all(value in fixed or is_constant(value) for value in node.inputs):
            fixed.update(node.outputs)
            size = max((_bytes_in(editor.fact(value)) for value in node.outputs), default=0)
            if LARGEST_CONSTANT < size < math.inf and not is_op(node, "DequantizeLinear", "Identity"):
                limit = LARGEST_CONSTANT >> 30
                raise GraphweldError(
                    f"{describe(node)} would make a constant of {int(size) >> 30:,} GiB, past the limit of {limit} GiB"
                )


def _bytes_in(fact: Fact) -> float:
    if fact.dtype is None or fact.container is not None or fact.static_shape is None:
        return math.inf
    return min(math.prod(fact.static_shape), 2**100) * fact.dtype.numpy().itemsize


def _evaluate(node: ir.Node) -> list[np.ndarray | ir.TensorProtocol] | None:
    try:
        compute = bind(to_op(node))
        with np.errstate(all="ignore"):
            results = [] if compute is None else list(compute(*map(constant_of, node.inputs)))
    except (MemoryError, *RULE_ERRORS):
        return None
    complete = len(results) == len(node.outputs) and all(isinstance(result, np.ndarray) for result in results)
    return results if complete else None


def _take_branch(editor: Editor, node: ir.Node) -> bool:
    condition = editor.inference.call(node).fact(0).constant
    if condition is None or condition.size != 1:
        return False
    chosen = node.attributes.get("then_branch" if condition.item() else "else_branch")
    branch, graph = chosen and chosen.value, node.graph
    if not isinstance(branch, ir.Graph) or branch.inputs or len(branch.outputs) != len(node.outputs) or graph is None:
        return False
    nodes, results, constants = list(branch), list(branch.outputs), list(branch.initializers.values())
    branch.outputs.clear()
    branch.remove(nodes)
    for value in constants:
        del branch.initializers[value.name or ""]
        graph.register_initializer(value)
    graph.insert_after(node, nodes)
    editor.replace(node, results, nodes[-1] if nodes else None)
    return True
