"""Einsum. With two operands it expands to a batched MatMul between views."""

from __future__ import annotations

import string
from typing import TYPE_CHECKING

import numpy as np

from graphweld.operators.dtypes import widened
from graphweld.operators.gradients import NoGradient, unbroadcast
from graphweld.operators.op import Op
from graphweld.operators.record import Compute, Operator
from graphweld.operators.registry import define, required
from graphweld.operators.shapes import PartialShape, Shape, broadcast_shapes
from graphweld.operators.terms import Term

if TYPE_CHECKING:
    from graphweld.autodiff.backward import Backward
    from graphweld.graph.inference.facts import Call


def _einsum(op: Op) -> Compute:
    equation = required(op, "equation").replace(" ", "")
    if not set(equation) <= set(string.ascii_letters + ",.->"):
        raise ValueError(f"{equation!r} is not an Einsum equation")
    # Finding a path through BLAS costs tens of microseconds, which small operands do not repay.
    return widened(
        lambda *operands: np.einsum(equation, *operands, optimize=max(operand.size for operand in operands) > 1024)
    )


def _einsum_shape(call: Call) -> PartialShape:
    operands, arrow, result = call.attribute("equation").replace(" ", "").replace("...", ".").partition("->")
    sizes: dict[str, Shape] = {}
    for index, labels in enumerate(operands.split(",")):
        dims = list(call.shape(index))
        hidden = len(dims) - len(labels) + 1
        for label in labels:
            count = hidden if label == "." else 1
            sizes[label] = broadcast_shapes(sizes.get(label, ()), tuple(dims[:count]))
            del dims[:count]
    if not arrow:
        result = "".join(sorted(label for label in sizes if label == "." or operands.count(label) == 1))
    return [dim for label in result for dim in sizes.get(label, ())]


def _subscripts(node: Backward) -> tuple[list[str], str]:
    """The letters of each operand and of the result, with the ellipsis spelled out."""
    equation = node.get("equation").replace(" ", "")
    operands, arrow, result = equation.partition("->")
    if not arrow:
        once = [letter for letter in operands if letter.isalpha() and operands.count(letter) == 1]
        result = "..." + "".join(sorted(once))
    words = operands.split(",")
    hidden = [term.rank - len(word) + 3 if "..." in word else 0 for word, term in zip(words, node.inputs, strict=True)]
    spare = "".join(letter for letter in string.ascii_letters if letter not in equation)[: max(hidden)]
    words = [word.replace("...", spare[len(spare) - count :]) for word, count in zip(words, hidden, strict=True)]
    return words, result.replace("...", spare)


def _einsum_gradient(node: Backward) -> list[Term | None]:
    (_, _, gradient), (words, result) = node.first(), _subscripts(node)
    gradients: list[Term | None] = []
    for position, (word, operand) in enumerate(zip(words, node.inputs, strict=True)):
        if not node.wanted[position]:
            gradients.append(None)
            continue
        if len(set(word)) < len(word):
            raise NoGradient(f"its operand {word!r} repeats an index")
        sources = [result, *words[:position], *words[position + 1 :]]
        shared = "".join(letter for letter in word if any(letter in source for source in sources))
        others = [*node.inputs[:position], *node.inputs[position + 1 :]]
        part = gradient.apply("Einsum", *others, equation=f"{','.join(sources)}->{shared}")
        if shared != word:
            part = part.apply("Unsqueeze", [axis for axis, letter in enumerate(word) if letter not in shared])
        # Einsum broadcasts, so an axis may be longer here than in the operand, or shorter.
        gradients.append(unbroadcast(part.apply("Expand", operand.shape()), operand, [None] * len(word)))
    return gradients


define(Operator("Einsum", bind=_einsum, shape=_einsum_shape, backward=_einsum_gradient))
