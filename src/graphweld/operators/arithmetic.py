"""Arithmetic on operands that broadcast."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from graphweld.operators.dtypes import is_integer, widen, widened
from graphweld.operators.elementwise import binary, broadcasting, instruction
from graphweld.operators.gradients import total
from graphweld.operators.op import Op
from graphweld.operators.record import Compute, Numerics, Operator
from graphweld.operators.registry import define
from graphweld.operators.sizes import Dim, floor_quotient, is_nonnegative, minimum
from graphweld.operators.terms import Term

if TYPE_CHECKING:
    from graphweld.autodiff.backward import Backward
    from graphweld.kernels.formulas.elements import Element, Translation


def _basic(
    name: str,
    compute: np.ufunc,
    on_sizes: Callable[[Dim, Dim], Dim],
    gradient: Callable[[Backward, Term, Term], list[Term]],
    numerics: Numerics = Numerics.UNKNOWN,
) -> Operator:
    return Operator(
        name,
        bind=binary(compute),
        on_sizes=on_sizes,
        backward=broadcasting(gradient),
        translate=lambda node: instruction(name)(*node.operands(2)),
        elementwise=True,
        numerics=numerics,
    )


define(
    _basic("Add", np.add, operator.add, lambda node, y, g: [g, g], Numerics.STEADY),
    _basic("Sub", np.subtract, operator.sub, lambda node, y, g: [g, -g], Numerics.STEADY),
    _basic("Mul", np.multiply, operator.mul, lambda node, y, g: [g * node.inputs[1], g * node.inputs[0]]),
)


def _if_nonnegative(combine: Callable[[Dim, Dim], Dim]) -> Callable[[Dim, Dim], Dim | None]:
    return lambda left, right: combine(left, right) if is_nonnegative(left) and is_nonnegative(right) else None


def _check_divisor(divisor: np.ndarray) -> None:
    if not divisor.all():
        raise ValueError("an integer is divided by zero")


def _divide(dividend: np.ndarray, divisor: np.ndarray) -> np.ndarray:
    if not is_integer(dividend.dtype):
        return np.divide(dividend, divisor)
    if dividend.size:
        _check_divisor(divisor)
    # ONNX rounds toward zero, where NumPy rounds down.
    return np.floor_divide(np.subtract(dividend, np.fmod(dividend, divisor)), divisor)


def _divide_formula(node: Translation) -> Element:
    dividend, divisor = node.operands(2)
    if divisor.instruction == "Sqrt" and divisor.is_per_row:
        return dividend * divisor.emit("Reciprocal")  # a spelled-out norm
    return dividend / divisor


define(
    Operator(
        "Div",
        bind=binary(_divide),
        on_sizes=_if_nonnegative(floor_quotient),
        backward=broadcasting(lambda node, y, g: [g / node.inputs[1], -g * y / node.inputs[1]]),
        translate=_divide_formula,
        elementwise=True,
    )
)


def _mod(op: Op) -> Compute:
    remainder = np.fmod if op.attributes.get("fmod", 0) else np.mod

    def run(dividend: np.ndarray, divisor: np.ndarray) -> np.ndarray:
        if is_integer(dividend.dtype) and dividend.size:
            _check_divisor(divisor)
        return remainder(dividend, divisor)

    return widened(run)


def _mod_gradient(node: Backward, y: Term, gradient: Term) -> list[Term]:
    dividend, divisor = node.inputs
    return [gradient, -gradient * ((dividend - y) / divisor).apply("Round")]


define(
    Operator(
        "Mod",
        bind=_mod,
        on_sizes=_if_nonnegative(lambda left, right: left - floor_quotient(left, right) * right),
        backward=broadcasting(_mod_gradient),
        elementwise=True,
    )
)


def _power(base: np.ndarray, exponent: np.ndarray) -> np.ndarray:
    if not is_integer(base.dtype):
        wide = widen(base)
        # NumPy is sixty times slower at this on negative numbers, and a spelled-out GELU needs it.
        if exponent.ndim == 0 and exponent == 3:
            return (wide * wide * wide).astype(base.dtype, copy=False)
        return np.power(wide, exponent.astype(wide.dtype, copy=False)).astype(base.dtype, copy=False)
    if not is_integer(exponent.dtype):
        return np.power(base.astype(np.float64), exponent.astype(np.float64)).astype(base.dtype)
    whole = np.power(base, np.abs(exponent).astype(base.dtype))
    # A negative power is a fraction, which truncates to zero, unless the base is 1 or -1.
    return np.where((exponent < 0) & (np.abs(base) != 1), base.dtype.type(0), whole)


def _power_gradient(node: Backward, y: Term, gradient: Term) -> list[Term]:
    base, exponent = node.inputs[0], node.inputs[1].cast(y.dtype)
    known = node.inputs[1].constant
    if known is not None and known.size == 1 and known.item() == 2:
        slope = 2 * base
    else:
        # Both rules would multiply zero by infinity where the base is zero.
        slope = (exponent * base ** (exponent - 1)).unless(exponent.equals(0))
    growth = (y * base.apply("Log")).unless(base.equals(0) & (exponent >= 0))
    return [gradient * slope, (gradient * growth).cast(node.inputs[1].dtype)]


def _power_formula(node: Translation) -> Element:
    x, exponent = node.read(0), node.constant(1)
    if exponent is not None and exponent.size == 1 and (exponent.ndim == 0 or exponent.ndim <= node.rank(0)):
        return x ** float(exponent.item())
    return x ** node.read(1)


define(
    Operator(
        "Pow", bind=binary(_power), backward=broadcasting(_power_gradient), translate=_power_formula, elementwise=True
    )
)


def _combined(combine: np.ufunc) -> Callable[[Op], Compute]:
    return lambda op: lambda *operands: functools.reduce(combine, operands)


def _combined_formula(name: str) -> Callable[[Translation], Element]:
    return lambda node: functools.reduce(instruction(name), node.operands())


def _mean(op: Op) -> Compute:
    return widened(lambda *operands: functools.reduce(np.add, operands) / len(operands))


def _extreme_gradient(node: Backward, y: Term, gradient: Term) -> list[Term]:
    """Operands that tie share the gradient."""
    winners = [operand.equals(y).cast(y.dtype) for operand in node.inputs]
    share = gradient / total(winners)
    return [share * winner for winner in winners]


def _larger_size(left: Dim, right: Dim) -> Dim | None:
    return left if is_nonnegative(left - right) else right if is_nonnegative(right - left) else None


define(
    Operator(
        "Sum",
        bind=_combined(np.add),
        backward=broadcasting(lambda node, y, g: [g] * len(node.inputs)),
        translate=_combined_formula("Add"),
        elementwise=True,
        numerics=Numerics.STEADY,
    ),
    Operator(
        "Mean",
        bind=_mean,
        backward=broadcasting(lambda node, y, g: [g / len(node.inputs)] * len(node.inputs)),
        translate=lambda node: _combined_formula("Add")(node) / len(node.operands()),
        elementwise=True,
        numerics=Numerics.STEADY,
    ),
    Operator(
        "Max",
        bind=_combined(np.maximum),
        on_sizes=_larger_size,
        backward=broadcasting(_extreme_gradient),
        translate=_combined_formula("Max"),
        elementwise=True,
        numerics=Numerics.STEADY,
    ),
    Operator(
        "Min",
        bind=_combined(np.minimum),
        on_sizes=_if_nonnegative(minimum),
        backward=broadcasting(_extreme_gradient),
        translate=_combined_formula("Min"),
        elementwise=True,
        numerics=Numerics.STEADY,
    ),
)
