"""Einsum. With two operands it expands to a batched MatMul between views."""

from __future__ import annotations

import string
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from graphweld.operators.dtypes import ElementType, widened
from graphweld.operators.gradients import positions_along, unbroadcast
from graphweld.operators.op import Op
from graphweld.operators.record import Compute, Operator
from graphweld.operators.registry import define, required
from graphweld.operators.shapes import PartialShape, Shape, broadcast_shapes
from graphweld.operators.sizes import Dim, product
from graphweld.operators.terms import Term

if TYPE_CHECKING:
    import onnx_ir as ir

    from graphweld.autodiff.backward import Backward
    from graphweld.graph.building import Builder
    from graphweld.graph.expansion.use import Use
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
        sources = [result, *words[:position], *words[position + 1 :]]
        shared = "".join(letter for letter in dict.fromkeys(word) if any(letter in source for source in sources))
        others = [*node.inputs[:position], *node.inputs[position + 1 :]]
        part = gradient.apply("Einsum", *others, equation=f"{','.join(sources)}->{shared}")
        repeats = [axis for axis, letter in enumerate(word) if word.index(letter) < axis]
        if shared != word:
            lost = [axis for axis, letter in enumerate(word) if letter not in shared or axis in repeats]
            part = part.apply("Unsqueeze", lost)
        for axis in repeats:  # only the diagonal was read
            part = part.where(positions_along(operand, axis).equals(positions_along(operand, word.index(word[axis]))))
        # Einsum broadcasts, so an axis may be longer here than in the operand, or shorter.
        gradients.append(unbroadcast(part.apply("Expand", operand.shape()), operand, [None] * len(word)))
    return gradients


# A letter, or for an axis under the ellipsis its position counted from the right.
Label = str | int


def _einsum_expansion(build: Builder, use: Use) -> list[ir.Value] | None:
    if len(use.inputs) != 2 or build.dtype(use[0]) != ElementType.FLOAT:
        return None
    shapes = [build.shape(use[0]), build.shape(use[1])]
    left, right, result = _labels(use.attribute("equation"), [len(shape) for shape in shapes])
    if any(len(set(labels)) < len(labels) for labels in (left, right, result)):
        return None
    batch = [label for label in result if label in left and label in right]
    rows = [label for label in result if label not in right]
    columns = [label for label in result if label not in left]
    summed = [label for label in left if label not in result]
    if not summed or {*batch, *rows, *summed} != set(left) or {*batch, *summed, *columns} != set(right):
        return None
    sizes = [dict(zip(labels, shape, strict=True)) for labels, shape in zip((left, right), shapes, strict=True)]
    if any(sizes[0][label] != sizes[1][label] for label in summed):
        return None
    alone: list[list[Label]] = [[label] for label in batch]
    # Without batch axes, the left operand keeps its own, as in any dense layer.
    row_groups = [rows] if batch or not rows else [[label] for label in rows]
    matrices = build.op(
        "MatMul",
        _arrange(build, use[0], sizes[0], [*alone, *row_groups, summed]),
        _arrange(build, use[1], sizes[1], [*alone, summed, columns]),
    )
    shape = [
        *build.shape(matrices)[: len(batch)],
        *(sizes[0][label] for label in rows),
        *(sizes[1][label] for label in columns),
    ]
    order = [*batch, *rows, *columns]
    return [build.transpose(_reshape(build, matrices, shape), [order.index(label) for label in result])]


def _labels(equation: str, ranks: Sequence[int]) -> tuple[list[Label], list[Label], list[Label]]:
    operands, arrow, result = equation.replace(" ", "").replace("...", ".").partition("->")
    first, second = operands.split(",")
    hidden = [rank - len(text) + 1 if "." in text else 0 for text, rank in zip((first, second), ranks, strict=True)]
    if not arrow:
        result = "." + "".join(sorted(label for label in first + second if label != "." and operands.count(label) == 1))

    def spell(text: str, count: int) -> list[Label]:
        return [item for label in text for item in (range(-count, 0) if label == "." else label)]

    return spell(first, hidden[0]), spell(second, hidden[1]), spell(result, max(hidden))


def _arrange(build: Builder, value: ir.Value, sizes: dict[Label, Dim], groups: list[list[Label]]) -> ir.Value:
    """Give the value one axis for each group of labels."""
    moved = build.transpose(value, [list(sizes).index(label) for group in groups for label in group])
    return _reshape(build, moved, [product(sizes[label] for label in group) for group in groups])


def _reshape(build: Builder, value: ir.Value, shape: list[Dim]) -> ir.Value:
    return value if build.shape(value) == tuple(shape) else build.reshape(value, shape)


define(Operator("Einsum", bind=_einsum, shape=_einsum_shape, backward=_einsum_gradient, expand=_einsum_expansion))
