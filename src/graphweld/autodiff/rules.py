"""The table of gradient rules, and what they share."""

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from graphweld.operators import Op
from graphweld.operators.terms import Count, Term


class NoGradient(Exception):
    """Why a rule cannot differentiate its node."""


@dataclass(frozen=True)
class Step:
    """A node on the way back: its inputs and outputs, and the gradients that reached its outputs."""

    op: Op
    inputs: Sequence[Any]  # Terms, and None for an omitted input.
    outputs: Sequence[Term]
    gradients: Sequence[Term | None]
    wanted: Sequence[bool]

    def get(self, name: str, default: Any = None) -> Any:
        return self.op.attributes.get(name, default)

    def input(self, position: int) -> Any:
        return self.inputs[position] if position < len(self.inputs) else None

    def first(self) -> tuple[Term, Term, Term]:
        """The first input, the first output, and its gradient. No other output may have a gradient."""
        for output, gradient in zip(self.outputs[1:], self.gradients[1:], strict=True):
            if gradient is not None:
                raise NoGradient(f"only its first output has a gradient, and {output.value.name!r} is another")
        assert self.gradients[0] is not None
        return self.inputs[0], self.outputs[0], self.gradients[0]

    def refuse_gradient_for(self, *positions: int) -> None:
        for position in positions:
            if position < len(self.wanted) and self.wanted[position]:
                raise NoGradient(f"it has no gradient for its input {self.inputs[position].value.name!r}")


# Gives a gradient of the input's own shape and type for each input. None, or a short list, means zero.
# What nobody wants is dropped afterwards, so a rule need not look at `wanted`.
Rule = Callable[[Step], Sequence[Term | None]]
RULES: dict[str, Rule] = {}


def rule(*op_types: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(op_types, function))
        return function

    return register


def total(terms: Iterable[Term]) -> Term:
    return functools.reduce(operator.add, terms)


def product(sizes: Iterable[Count]) -> Count:
    listed = list(sizes)
    return functools.reduce(operator.mul, listed) if listed else 1


def unbroadcast(gradient: Term, operand: Term, broadcast: ir.Shape | Sequence[Any] | None) -> Term:
    """Sum a gradient over the axes along which `operand` was broadcast.

    `broadcast` is what shape inference knows of the gradient's shape.
    """
    own = operand.value.shape
    if own is not None and broadcast is not None and len(own) <= len(broadcast):
        added = len(broadcast) - len(own)
        pairs = list(zip(own, list(broadcast)[added:], strict=True))
        if all(isinstance(size, int) or same_size(size, full) for size, full in pairs):
            stretched = [added + axis for axis, (size, full) in enumerate(pairs) if size == 1 and full != 1]
            if stretched:
                return gradient.sum([*range(added), *stretched]).reshape(operand.shape())
            return gradient.sum(range(added), keep=False)
    # A free axis may turn out to be 1, so the axes are found at run time.
    shape = operand.shape()
    missing = gradient.apply("Shape").apply("Shape") - shape.apply("Shape")
    aligned = shape.full(1, missing).apply("Concat", shape, axis=0)
    return gradient.sum(aligned.equals(1).apply("NonZero").reshape([-1])).reshape(shape)


def same_size(first: Any, second: Any) -> bool:
    """Whether two inferred sizes are proven equal."""
    return first == second and getattr(first, "value", first) is not None
