"""What shape rules share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from graphweld.operators.sizes import Dim, broadcast

if TYPE_CHECKING:
    from graphweld.graph.inference.facts import Call


Shape = tuple[Dim, ...]
# What a rule gives: None stands for a size about which nothing is known.
PartialShape = Sequence[Dim | None]


def same_shape(call: Call) -> PartialShape:
    return call.shape()


def broadcast_shape(call: Call) -> PartialShape:
    # Before operator set 7 this attribute fits the second operand to the first.
    if call.attribute("broadcast"):
        return call.shape()
    return broadcast_shapes(*(call.shape(index) for index in range(len(call.inputs))))


def broadcast_shapes(*shapes: Shape) -> Shape:
    rank = max(map(len, shapes))
    result: list[Dim] = [1] * rank
    for shape in shapes:
        for axis, dim in enumerate(shape, rank - len(shape)):
            result[axis] = broadcast(result[axis], dim)
    return tuple(result)
