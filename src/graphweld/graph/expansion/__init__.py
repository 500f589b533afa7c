"""Rewrites operators that have no kernel in terms of standard ones that have, so that they fuse like any others."""

from collections.abc import Callable

import onnx_ir as ir

from graphweld.graph.editing import Editor
from graphweld.graph.expansion.definitions import IMPLEMENTED, expand_by_definition, has_definition
from graphweld.graph.expansion.use import Use
from graphweld.graph.inference.facts import RULE_ERRORS
from graphweld.graph.plain import to_op
from graphweld.graph.queries import input_at, is_op, is_read
from graphweld.graph.refusals import note_refusal, objection_to
from graphweld.graph.widening import SINGLE, Widener, is_half
from graphweld.operators import lookup
from graphweld.operators.record import Expansion


def expansion_of(node: ir.Node) -> Expansion | None:
    operator = lookup(node.op_type, node.domain)
    return None if operator is None else operator.expand


def needs_expansion(node: ir.Node) -> bool:
    """Whether the operator has no implementation, but can be spelled with others."""
    operator = lookup(node.op_type, node.domain)
    return not (operator and operator.bind) and (expansion_of(node) is not None or has_definition(node))


class Expander:
    """A rule that expands a node. One that it cannot expand stays, and what was built for it is dead."""

    name = "expand_operators"

    def __init__(self, widener: Widener, wanted: Callable[[ir.Node], bool] = lambda node: True) -> None:
        self._widener, self._wanted = widener, wanted
        self.has_expanded = False

    def __call__(self, editor: Editor, node: ir.Node) -> bool:
        # For a constant, this is a part of folding.
        wanted = self._wanted(node) or (is_op(node, "CastLike") and editor.is_foldable(input_at(node, 0)))
        expanded = wanted and (self._expand(editor, node) or expand_by_definition(editor, node))
        self.has_expanded |= expanded
        return expanded

    def _expand(self, editor: Editor, node: ir.Node) -> bool:
        expansion = expansion_of(node)
        if expansion is None or (node.op_type in IMPLEMENTED and node.domain == "" and _is_empty(editor, node)):
            return False
        if objection := objection_to(node):
            note_refusal(node, objection)
            return False
        build, read = editor.after(node), [is_read(value) for value in node.outputs]
        widened = any(is_half(editor, value) for value in node.inputs)
        try:
            inputs = [self._widener.widen(build, value) for value in node.inputs]
            results = expansion(build, Use(to_op(node), inputs, node.outputs, read, widened))
        except RULE_ERRORS as error:
            note_refusal(node, str(error) or "an input is missing, or its type, rank or number of channels is unknown")
            return False
        results = [*(results or ()), *[None] * len(read)][: len(read)]
        if any(wanted and result is None for wanted, result in zip(read, results, strict=True)):
            return False
        if widened:
            results = [
                self._widener.narrow(build, result) if result and editor.fact(result).dtype == SINGLE else result
                for result in results
            ]
        return build.finish(results)


def _is_empty(editor: Editor, node: ir.Node) -> bool:
    """There is nothing to gain then, and Reshape would read a size of zero as a copy."""
    return any(0 in (editor.fact(value).shape or ()) for value in node.inputs if value is not None)
