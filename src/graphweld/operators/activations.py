"""Activation functions. At a kink, a gradient takes the side that PyTorch takes."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from graphweld.operators import special
from graphweld.operators.dtypes import widened
from graphweld.operators.elementwise import broadcasting, instruction, unary
from graphweld.operators.op import Op
from graphweld.operators.record import Compute, Numerics, Operator
from graphweld.operators.registry import choice, define
from graphweld.operators.shapes import same_shape
from graphweld.operators.terms import Term

if TYPE_CHECKING:
    from graphweld.autodiff.backward import Backward
    from graphweld.kernels.formulas.elements import Element, Translation


def _ramp_gradient(x: Term, gradient: Term, alpha: float, beta: float) -> Term:
    line = alpha * x + beta
    return (alpha * gradient).where((line > 0) & (line < 1))


def _ramp_formula(x: Element, alpha: float, beta: float) -> Element:
    return (x * alpha + beta).emit("AtLeast", 0).emit("AtMost", 1)


def _exponential_unit_slope(x: Term, alpha: float, rate: float = 1) -> Term:
    return (alpha * (rate * x.apply("Min", 0)).apply("Exp")).unless(x > 0, 1)


def _swish_slope(scaled: Term) -> Term:
    gate = scaled.apply("Sigmoid")
    return gate * (1 + scaled * (1 - gate))


def _mish_slope(x: Term) -> Term:
    gate = x.apply("Softplus").apply("Tanh")
    return gate + x * x.apply("Sigmoid") * (1 - gate * gate)


def _mish_formula(x: Element) -> Element:
    power = x.emit("AtMost", 20).emit("Exp")
    grown = power * (power + 2)
    return x * (grown / (grown + 2))


define(
    unary(
        "Relu",
        lambda x: np.maximum(x, x.dtype.type(0)),
        gradient=lambda x, y, g: g.where(y > 0),
        formula=instruction("Relu"),
        exact=True,
        numerics=Numerics.STEADY | Numerics.NO_LARGER,
    ),
    unary(
        "LeakyRelu",
        lambda x, alpha: np.where(x < 0, alpha * x, x),
        gradient=lambda x, y, g, alpha: g.where(x > 0, g * alpha),
        formula=lambda x, alpha: x.emit("LeakyRelu", alpha),
        alpha=0.01,
        numerics=Numerics.STEADY,
    ),
    unary(
        "ThresholdedRelu",
        lambda x, alpha: np.where(x > alpha, x, 0),
        gradient=lambda x, y, g, alpha: g.where(x > alpha),
        formula=lambda x, alpha: x.where(x > alpha),
        alpha=1.0,
    ),
    unary(
        "Shrink",
        lambda x, bias, lambd: np.where(x < -lambd, x + bias, np.where(x > lambd, x - bias, 0)),
        gradient=lambda x, y, g, bias, lambd: g.where(x.apply("Abs") > lambd),
        formula=lambda x, bias, lambd: (x + bias).where(x < -lambd, (x - bias).where(x > lambd)),
        bias=0.0,
        lambd=0.5,
    ),
    unary(
        "Elu",
        lambda x, alpha: np.where(x > 0, x, alpha * np.expm1(np.minimum(x, 0))),
        gradient=lambda x, y, g, alpha: g * _exponential_unit_slope(x, alpha),
        formula=lambda x, alpha: x.where(x > 0, alpha * x.emit("ExpMinusOne")),
        alpha=1.0,
        numerics=Numerics.STEADY,
    ),
    unary(
        "Celu",
        lambda x, alpha: np.where(x > 0, x, alpha * np.expm1(x / alpha)),
        gradient=lambda x, y, g, alpha: g * _exponential_unit_slope(x, 1, 1 / alpha),
        formula=lambda x, alpha: x.where(x > 0, alpha * (x / alpha).emit("ExpMinusOne")),
        alpha=1.0,
        numerics=Numerics.STEADY,
    ),
    unary(
        "Selu",
        lambda x, alpha, gamma: gamma * np.where(x > 0, x, alpha * np.expm1(np.minimum(x, 0))),
        gradient=lambda x, y, g, alpha, gamma: g * gamma * _exponential_unit_slope(x, alpha),
        formula=lambda x, alpha, gamma: gamma * x.apply("Elu", alpha=alpha),
        alpha=1.67326319217681884765625,
        gamma=1.05070102214813232421875,
        numerics=Numerics.STEADY,
    ),
    unary(
        "Sigmoid",
        special.sigmoid,
        gradient=lambda x, y, g: g * y * (1 - y),
        formula=instruction("Sigmoid"),
        numerics=Numerics.BLIND | Numerics.EXPONENTIAL | Numerics.WITHIN_ONE,
    ),
    unary(
        "HardSigmoid",
        lambda x, alpha, beta: np.clip(alpha * x + beta, 0, 1),
        gradient=lambda x, y, g, alpha, beta: _ramp_gradient(x, g, alpha, beta),
        formula=_ramp_formula,
        alpha=0.2,
        beta=0.5,
        numerics=Numerics.BLIND | Numerics.WITHIN_ONE,
    ),
    unary(
        "Swish",
        lambda x, alpha: x * special.sigmoid(alpha * x),
        gradient=lambda x, y, g, alpha: g * _swish_slope(x * alpha),
        formula=lambda x, alpha: x * (x * alpha).emit("Sigmoid"),
        alpha=1.0,
        numerics=Numerics.STEADY | Numerics.NO_LARGER,
    ),
    unary(
        "HardSwish",
        lambda x: x * np.clip(x / 6 + 0.5, 0, 1),
        gradient=lambda x, y, g: (g * (x / 3 + 0.5)).where(x < 3, g).where(x > -3),
        formula=lambda x: x * _ramp_formula(x, 1 / 6, 0.5),
        numerics=Numerics.STEADY | Numerics.NO_LARGER,
    ),
    unary(
        "Softplus",
        special.softplus,
        gradient=lambda x, y, g: g * x.apply("Sigmoid"),
        formula=instruction("Softplus"),
        numerics=Numerics.BLIND | Numerics.EXPONENTIAL,
    ),
    unary(
        "Softsign",
        lambda x: x / (1 + np.abs(x)),
        gradient=lambda x, y, g: g / (1 + x.apply("Abs")) ** 2,
        formula=instruction("Softsign"),
        numerics=Numerics.STEADY | Numerics.WITHIN_ONE,
    ),
    unary(
        "Mish",
        lambda x: x * np.tanh(special.softplus(x)),
        gradient=lambda x, y, g: g * _mish_slope(x),
        formula=_mish_formula,
        numerics=Numerics.STEADY | Numerics.NO_LARGER,
    ),
)


def _gelu(op: Op) -> Compute:
    return widened(special.gelu if choice(op, "approximate", "none", "tanh") == "none" else special.gelu_tanh)


def _gelu_slope(x: Term, approximate: str) -> Term:
    if approximate == "none":
        density = (-0.5 * x * x).apply("Exp") / math.sqrt(2 * math.pi)
        return 0.5 * (1 + (x * math.sqrt(0.5)).apply("Erf")) + x * density
    scale, square = math.sqrt(2 / math.pi), x * x
    gate = (scale * x * (1 + 0.044715 * square)).apply("Tanh")
    return 0.5 * (1 + gate + x * (1 - gate * gate) * scale * (1 + 3 * 0.044715 * square))


def _gelu_gradient(node: Backward) -> list[Term]:
    x, _, gradient = node.first()
    return [gradient * _gelu_slope(x, node.get("approximate", "none"))]


def _gelu_formula(node: Translation) -> Element:
    return node.read(0).emit("Gelu" if choice(node.op, "approximate", "none", "tanh") == "none" else "GeluByTanh")


define(
    Operator(
        "Gelu",
        bind=_gelu,
        backward=_gelu_gradient,
        translate=_gelu_formula,
        elementwise=True,
        numerics=Numerics.STEADY | Numerics.NO_LARGER,
    )
)


def _prelu(op: Op) -> Compute:
    def run(x: np.ndarray, slope: np.ndarray) -> np.ndarray:
        if op.attributes.get("broadcast") and slope.ndim == 1 and x.ndim > 2:
            slope = slope.reshape((-1,) + (1,) * (x.ndim - 2))  # One slope a channel.
        return np.where(x < 0, x * slope, x)

    return run


def _prelu_gradient(node: Backward, y: Term, gradient: Term) -> list[Term]:
    x, slope = node.inputs
    return [gradient.where(x > 0, gradient * slope), (gradient * x).unless(x > 0)]


def _prelu_formula(node: Translation) -> Element:
    x, slope = node.operands(2)
    return x.emit("LeakyRelu", slope)


define(
    Operator(
        "PRelu",
        bind=_prelu,
        shape=same_shape,
        backward=broadcasting(_prelu_gradient),
        translate=_prelu_formula,
        elementwise=True,
    )
)


def _clip(op: Op) -> Compute:
    def run(x: np.ndarray, low: Any = None, high: Any = None) -> np.ndarray:
        if low is not None:
            x = np.maximum(x, low.reshape(()).astype(x.dtype, copy=False))
        return x if high is None else np.minimum(x, high.reshape(()).astype(x.dtype, copy=False))

    return run


def _clip_gradient(node: Backward, y: Term, gradient: Term) -> list[Term | None]:
    x, low, high = (node.input(position) for position in range(3))
    to_low = to_high = None
    if high is not None:
        capped = (x if low is None else x.apply("Max", low)) > high
        to_high, gradient = gradient.where(capped), gradient.unless(capped)
    if low is not None:
        to_low, gradient = gradient.where(x < low), gradient.unless(x < low)
    return [gradient, to_low, to_high]


def _clip_formula(node: Translation) -> Element:
    x = node.read(0)
    for position, name, limit in ((1, "min", "AtLeast"), (2, "max", "AtMost")):
        if (array := node.constant(position)) is not None and array.size == 1 and not np.isnan(array.item()):
            x = x.emit(limit, array.item())
        elif node.has(position):
            if node.rank(position):
                raise node.refusal(f"has a {name} that is not a scalar")
            x = x.emit("Max" if name == "min" else "Min", node.read(position))
    return x


define(
    Operator(
        "Clip",
        bind=_clip,
        shape=same_shape,
        backward=broadcasting(_clip_gradient),
        translate=_clip_formula,
        elementwise=True,
        numerics=Numerics.STEADY,
    )
)
