"""An Einsum of two operands, as a batched MatMul between views."""

from collections.abc import Sequence

import onnx_ir as ir

from graphweld.graph.building import Builder
from graphweld.graph.expansion.registry import Use, expands
from graphweld.operators.sizes import Dim, product

# A letter, or for an axis under the ellipsis its position counted from the right.
Label = str | int


@expands("Einsum")
def _einsum(build: Builder, use: Use) -> list[ir.Value] | None:
    if len(use.inputs) != 2 or build.dtype(use[0]) != ir.DataType.FLOAT:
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
