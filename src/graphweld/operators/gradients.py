"""What gradient rules share."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from graphweld.operators.shapes import PartialShape
from graphweld.operators.terms import Count, Term

if TYPE_CHECKING:
    from graphweld.autodiff.backward import Backward


class NoGradient(Exception):
    """Why a rule cannot differentiate its node."""


def total(terms: Iterable[Term]) -> Term:
    return functools.reduce(operator.add, terms)


def size_product(sizes: Iterable[Count]) -> Count:
    listed = list(sizes)
    return functools.reduce(operator.mul, listed) if listed else 1


def unbroadcast(gradient: Term, operand: Term, broadcast: PartialShape | None) -> Term:
    """Sum a gradient over the axes along which `operand` was broadcast.

    `broadcast` is what shape inference knows of the gradient's shape.
    """
    own = operand.dims
    if own is not None and broadcast is not None and len(own) <= len(broadcast):
        added = len(broadcast) - len(own)
        pairs = list(zip(own, broadcast[added:], strict=True))
        if all(isinstance(size, int) or size == full for size, full in pairs):
            stretched = [added + axis for axis, (size, full) in enumerate(pairs) if size == 1 and full != 1]
            if stretched:
                return gradient.sum([*range(added), *stretched]).reshape(operand.shape())
            return gradient.sum(range(added), keep=False)
    # A free axis may turn out to be 1, so the axes are found at run time.
    shape = operand.shape()
    missing = gradient.apply("Shape").apply("Shape") - shape.apply("Shape")
    aligned = shape.full(1, missing).apply("Concat", shape, axis=0)
    return gradient.sum(aligned.equals(1).apply("NonZero").reshape([-1])).reshape(shape)


def unbroadcast_all(node: Backward, parts: Sequence[Term | None]) -> list[Term | None]:
    """From gradients of the output's shape to gradients of the inputs' shapes."""
    return [
        unbroadcast(part, operand, node.outputs[0].dims) if wanted and part is not None else None
        for part, operand, wanted in zip(parts, node.inputs, node.wanted, strict=False)
    ]


def numbered(x: Term) -> Term:
    """A tensor of the shape of `x` that counts its elements."""
    return x.integers(0).apply("Range", x.apply("Size"), 1).reshape(x.shape())


def positions_along(x: Term, axis: int) -> Term:
    """The indices along an axis, which broadcast against `x`."""
    return x.builder.term(x.builder.unsqueeze(x.builder.positions(x.value, axis), range(1, x.rank - axis)))


def added_at(gradient: Term, positions: Term, count: Term) -> Term:
    """A vector of length `count` that sums each element of `gradient` at its flat position."""
    zeros = gradient.full(0, count.reshape([1]))
    return zeros.apply("ScatterElements", positions.reshape([-1]), gradient.reshape([-1]), reduction="add")


def by_provenance(node: Backward) -> list[Term]:
    """Run the operator on the elements' numbers, to learn where each output came from."""
    x, _, gradient = node.first()
    sources = numbered(x).apply(node.op.type, *node.inputs[1:], **node.op.attributes)
    return [added_at(gradient, sources, x.apply("Size")).reshape(x.shape())]


def own_adjoint(node: Backward) -> list[Term]:
    return [node.first()[2].apply(node.op.type, *node.inputs[1:], **node.op.attributes)]
