"""The gradient of a sequence of tensors is a sequence of their gradients."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING

import numpy as np
import onnx_ir as ir

from graphweld.autodiff.bodies import body_of, loop_controls
from graphweld.graph.building import Builder
from graphweld.operators.terms import Term

if TYPE_CHECKING:
    from graphweld.autodiff.backward import Backward


def is_sequence(value: ir.Value) -> bool:
    return isinstance(value.type, ir.SequenceType)


def mapped(function: Callable[..., Term], *sequences: Term, count: Term | None = None) -> Term:
    """The sequence of the function's results on the first `count` elements. SequenceMap needs a later operator set."""
    outer = sequences[0].builder
    inner, (trip, going) = Builder(outer.opset), loop_controls()
    result = function(*(inner.term(inner.op("SequenceAt", sequence.value, trip)) for sequence in sequences))
    before = ir.Value(type=ir.SequenceType(ir.TensorType(result.dtype)))
    body = body_of(inner, "map", [trip, going, before], [going, inner.op("SequenceInsert", before, result)])
    empty = outer.op("SequenceEmpty", dtype=int(result.dtype))
    return outer.term(outer.op("Loop", count or sequences[0].apply("SequenceLength"), np.array(True), empty, body=body))


def filled(like: Term, number: float) -> Term:
    """For a tensor or a sequence."""
    return mapped(lambda element: element.full(number), like) if is_sequence(like.value) else like.full(number)


def summed(terms: Iterable[Term]) -> Term:
    """Of tensors or of sequences."""
    return functools.reduce(lambda a, b: mapped(Term.__add__, a, b) if is_sequence(a.value) else a + b, terms)


def _insert(node: "Backward") -> list[Term]:
    gradient, given = node.first()[2], node.input(2)
    position = gradient.integers(-1) if given is None else (given - 1).where(given < 0, given)
    return [gradient.apply("SequenceErase", position), gradient.apply("SequenceAt", position)]


def _put_back(others: Term, element: Term, position: Term | None) -> list[Term]:
    """Undoes SequenceErase."""
    if position is not None:
        position = position.cast(ir.DataType.INT64)
        position = (position + others.apply("SequenceLength") + 1).where(position < 0, position)
    return [others.apply("SequenceInsert", element, position)]


def _erase(node: "Backward") -> list[Term]:
    (sequence, _, gradient), position = node.first(), node.input(1)
    return _put_back(gradient, sequence.apply("SequenceAt", position or sequence.integers(-1)).full(0), position)


def _element_at(node: "Backward") -> list[Term]:
    (sequence, _, gradient), position = node.first(), node.inputs[1]
    return _put_back(filled(sequence, 0).apply("SequenceErase", position), gradient, position)


def _construct(node: "Backward") -> list[Term]:
    gradient = node.first()[2]
    return [gradient.apply("SequenceAt", gradient.integers(position)) for position in range(len(node.inputs))]


def _concat(node: "Backward") -> list[Term]:
    (sequence, _, gradient), axis = node.first(), node.get("axis")
    if node.get("new_axis"):
        return [gradient.apply("SplitToSequence", axis=axis, keepdims=0)]
    sizes = mapped(lambda element: element.apply("Shape", start=axis, end=axis + 1 or None), sequence)
    return [gradient.apply("SplitToSequence", sizes.apply("ConcatFromSequence", axis=0), axis=axis)]


def _split(node: "Backward") -> list[Term]:
    stacks = node.input(1) is None and not node.get("keepdims", 1)
    return [node.first()[2].apply("ConcatFromSequence", axis=node.get("axis", 0), new_axis=int(stacks))]


# These need loops, which the records of operators cannot build.
RULES: dict[str, Callable[["Backward"], Sequence[Term]]] = {
    "ConcatFromSequence": _concat,
    "SequenceAt": _element_at,
    "SequenceConstruct": _construct,
    "SequenceErase": _erase,
    "SequenceInsert": _insert,
    "SplitToSequence": _split,
}
