"""What expanding a node would give, found without expanding it."""

from collections.abc import Iterable

import onnx_ir as ir

from graphweld.graph.editing import Editor
from graphweld.graph.expansion import Expander, expansion_of, needs_expansion
from graphweld.graph.inference import Inference
from graphweld.graph.inference.facts import Fact
from graphweld.graph.isolating import isolate, placeholders
from graphweld.graph.plain import to_tensor
from graphweld.graph.queries import is_read
from graphweld.graph.widening import Widener


def would_expand(node: ir.Node) -> bool:
    """Go by the annotations. Some operators, such as Softmax, are expanded in some of their forms only."""
    if needs_expansion(node):
        return True
    return expansion_of(node) is not None and _expand(Editor(isolate(node, placeholders(node))))


def facts_by_expansion(outer: Inference, node: ir.Node, attributes: Iterable[ir.Attr]) -> list[Fact] | None:
    """The types and shapes of an operator that has an expansion in place of a rule for them."""
    if expansion_of(node) is None or node.graph is None:
        return None
    facts = [outer.fact(value) if value else None for value in node.inputs]
    inputs = [_placeholder(fact) if fact else None for fact in facts]
    editor = Editor(isolate(node, inputs, attributes))
    editor.inference.facts.update((value, fact) for value, fact in zip(inputs, facts, strict=True) if value and fact)
    editor.inference.fresh_names = outer.fresh_names
    if not _expand(editor):
        return None
    results = iter(editor.model.graph.outputs)
    return [editor.fact(next(results)) if is_read(value) else Fact() for value in node.outputs]


def _placeholder(fact: Fact) -> ir.Value:
    return ir.Value(const_value=None if fact.constant is None else to_tensor(fact.constant))


def _expand(editor: Editor) -> bool:
    node = editor.model.graph[0]
    editor.inference.will_expand = lambda _: True
    editor.sweep([Expander(Widener())])
    return node.graph is None
