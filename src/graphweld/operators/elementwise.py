"""Short ways to write the record of an element-wise operator."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from graphweld.operators.dtypes import widened
from graphweld.operators.gradients import unbroadcast_all
from graphweld.operators.op import Op
from graphweld.operators.record import Compute, Numerics, Operator
from graphweld.operators.terms import Term

if TYPE_CHECKING:
    from graphweld.autodiff.backward import Backward
    from graphweld.kernels.formulas.elements import Element


def unary(
    name: str,
    compute: Compute,
    *,
    gradient: Callable[..., Term] | None = None,
    formula: Callable[..., Element] | None = None,
    exact: bool = False,
    flat: bool = False,
    numerics: Numerics = Numerics.UNKNOWN,
    on_sizes: Callable[..., Any] | None = None,
    **defaults: float,
) -> Operator:
    """The record of a function of one input, whose attributes have these `defaults`.

    `compute` and `formula` take the input, and `gradient` the input x, the output y and its gradient g. Then each
    takes the attributes as keywords. Unless the function is `exact`, 16-bit floats are computed in float32.
    """

    def with_attributes(function: Callable[..., Any], op: Op) -> Callable[..., Any]:
        return functools.partial(function, **{key: op.attributes.get(key, value) for key, value in defaults.items()})

    return Operator(
        name,
        bind=lambda op: compute if exact else widened(with_attributes(compute, op)),
        backward=None if gradient is None else lambda node: [with_attributes(gradient, node.op)(*node.first())],
        translate=None if formula is None else lambda node: with_attributes(formula, node.op)(*node.operands(1)),
        elementwise=True,
        flat=flat,
        numerics=numerics,
        on_sizes=on_sizes,
    )


def binary(compute: Compute) -> Callable[[Op], Compute]:
    def bind(op: Op) -> Compute:
        if not op.attributes.get("broadcast") or "axis" not in op.attributes:
            return compute
        axis = op.attributes["axis"]

        def run(left: np.ndarray, right: np.ndarray) -> np.ndarray:
            # Before opset 7, `axis` says where the second operand's axes begin.
            trailing = left.ndim - axis % left.ndim - right.ndim
            return compute(left, right.reshape(right.shape + (1,) * trailing))

        return run

    return bind


def broadcasting(
    rule: Callable[[Backward, Term, Term], Sequence[Term | None]],
) -> Callable[[Backward], list[Term | None]]:
    """`rule` takes the node, the output y and its gradient g, and gives gradients of the output's shape."""
    return lambda node: unbroadcast_all(node, rule(node, *node.first()[1:]))


def instruction(name: str) -> Callable[..., Element]:
    """The formula of an operator that is one instruction of native kernels."""
    return lambda first, *rest: first.emit(name, *rest)
