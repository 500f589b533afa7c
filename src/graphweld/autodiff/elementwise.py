"""Gradients of element-wise operators. At a kink, they take the side that PyTorch takes."""

import math
from collections.abc import Callable, Sequence

from graphweld.autodiff.rules import Step, rule, total, unbroadcast
from graphweld.operators.terms import Term


def _ramp(x: Term, gradient: Term, alpha: float, beta: float) -> Term:
    line = alpha * x + beta
    return (alpha * gradient).where((line > 0) & (line < 1))


def _mish(x: Term) -> Term:
    gate = x.apply("Softplus").apply("Tanh")
    return gate + x * x.apply("Sigmoid") * (1 - gate * gate)


def _swish(scaled: Term) -> Term:
    gate = scaled.apply("Sigmoid")
    return gate * (1 + scaled * (1 - gate))


def _gelu(x: Term, approximate: str) -> Term:
    if approximate == "none":
        density = (-0.5 * x * x).apply("Exp") / math.sqrt(2 * math.pi)
        return 0.5 * (1 + (x * math.sqrt(0.5)).apply("Erf")) + x * density
    scale, square = math.sqrt(2 / math.pi), x * x
    gate = (scale * x * (1 + 0.044715 * square)).apply("Tanh")
    return 0.5 * (1 + gate + x * (1 - gate * gate) * scale * (1 + 3 * 0.044715 * square))


def _exponential_unit(x: Term, alpha: float, rate: float = 1) -> Term:
    return (alpha * (rate * x.apply("Min", 0)).apply("Exp")).unless(x > 0, 1)


# The input's gradient, from the input x, the output y, the output's gradient g, and the attributes.
_UNARY: dict[str, Callable[[Term, Term, Term, Callable], Term]] = {
    "Abs": lambda x, y, g, get: g * x.apply("Sign"),
    "Acos": lambda x, y, g, get: -g / (1 - x * x).apply("Sqrt"),
    "Acosh": lambda x, y, g, get: g / (x * x - 1).apply("Sqrt"),
    "Asin": lambda x, y, g, get: g / (1 - x * x).apply("Sqrt"),
    "Asinh": lambda x, y, g, get: g / (x * x + 1).apply("Sqrt"),
    "Atan": lambda x, y, g, get: g / (1 + x * x),
    "Atanh": lambda x, y, g, get: g / (1 - x * x),
    "Cast": lambda x, y, g, get: g.cast(x.dtype),
    "CastLike": lambda x, y, g, get: g.cast(x.dtype),
    "Celu": lambda x, y, g, get: g * _exponential_unit(x, 1, 1 / get("alpha", 1.0)),
    "Cos": lambda x, y, g, get: -g * x.apply("Sin"),
    "Cosh": lambda x, y, g, get: g * x.apply("Sinh"),
    "Elu": lambda x, y, g, get: g * _exponential_unit(x, get("alpha", 1.0)),
    "Erf": lambda x, y, g, get: g * (-x * x).apply("Exp") * (2 / math.sqrt(math.pi)),
    "Exp": lambda x, y, g, get: g * y,
    "Expm1": lambda x, y, g, get: g * x.apply("Exp"),
    "Gelu": lambda x, y, g, get: g * _gelu(x, get("approximate", "none")),
    "HardSigmoid": lambda x, y, g, get: _ramp(x, g, get("alpha", 0.2), get("beta", 0.5)),
    "HardSwish": lambda x, y, g, get: (g * (x / 3 + 0.5)).where(x < 3, g).where(x > -3),
    "Identity": lambda x, y, g, get: g,
    "LeakyRelu": lambda x, y, g, get: g.where(x > 0, g * get("alpha", 0.01)),
    "Log": lambda x, y, g, get: g / x,
    "Log1p": lambda x, y, g, get: g / (1 + x),
    "Mish": lambda x, y, g, get: g * _mish(x),
    "Neg": lambda x, y, g, get: -g,
    "Reciprocal": lambda x, y, g, get: -g * y * y,
    "Relu": lambda x, y, g, get: g.where(y > 0),
    "Selu": lambda x, y, g, get: g * get("gamma", 1.05070102) * _exponential_unit(x, get("alpha", 1.67326319)),
    "Shrink": lambda x, y, g, get: g.where(x.apply("Abs") > get("lambd", 0.5)),
    "Sigmoid": lambda x, y, g, get: g * y * (1 - y),
    "Sin": lambda x, y, g, get: g * x.apply("Cos"),
    "Sinh": lambda x, y, g, get: g * x.apply("Cosh"),
    "Softplus": lambda x, y, g, get: g * x.apply("Sigmoid"),
    "Softsign": lambda x, y, g, get: g / (1 + x.apply("Abs")) ** 2,
    "Sqrt": lambda x, y, g, get: g / (2 * y),
    "Swish": lambda x, y, g, get: g * _swish(x * get("alpha", 1.0)),
    "Tan": lambda x, y, g, get: g * (1 + y * y),
    "Tanh": lambda x, y, g, get: g * (1 - y * y),
    "ThresholdedRelu": lambda x, y, g, get: g.where(x > get("alpha", 1.0)),
}


@rule(*_UNARY)
def _unary(step: Step) -> list[Term]:
    return [_UNARY[step.op.type](*step.first(), step.get)]


def _power(step: Step, y: Term, gradient: Term) -> list[Term]:
    base, exponent = step.inputs[0], step.inputs[1].cast(y.dtype)
    known = step.inputs[1].constant
    if known is not None and known.size == 1 and known.item() == 2:
        slope = 2 * base
    else:
        # Both rules would multiply zero by infinity where the base is zero.
        slope = (exponent * base ** (exponent - 1)).unless(exponent.equals(0))
    growth = (y * base.apply("Log")).unless(base.equals(0) & (exponent >= 0))
    return [gradient * slope, (gradient * growth).cast(step.inputs[1].dtype)]


def _remainder(step: Step, y: Term, gradient: Term) -> list[Term]:
    dividend, divisor = step.inputs
    return [gradient, -gradient * ((dividend - y) / divisor).apply("Round")]


def _extreme(step: Step, y: Term, gradient: Term) -> list[Term]:
    """Operands that tie share the gradient."""
    winners = [operand.equals(y).cast(y.dtype) for operand in step.inputs]
    share = gradient / total(winners)
    return [share * winner for winner in winners]


def _clip(step: Step, y: Term, gradient: Term) -> list[Term | None]:
    x, low, high = (step.input(position) for position in range(3))
    to_low = to_high = None
    if high is not None:
        capped = (x if low is None else x.apply("Max", low)) > high
        to_high, gradient = gradient.where(capped), gradient.unless(capped)
    if low is not None:
        to_low, gradient = gradient.where(x < low), gradient.unless(x < low)
    return [gradient, to_low, to_high]


def _prelu(step: Step, y: Term, gradient: Term) -> list[Term]:
    x, slope = step.inputs
    return [gradient.where(x > 0, gradient * slope), (gradient * x).unless(x > 0)]


# Each gives gradients of the output's shape, from the output y and its gradient g.
_BROADCASTING: dict[str, Callable[[Step, Term, Term], Sequence[Term | None]]] = {
    "Add": lambda step, y, g: [g, g],
    "Clip": _clip,
    "Div": lambda step, y, g: [g / step.inputs[1], -g * y / step.inputs[1]],
    "Expand": lambda step, y, g: [g],
    "Max": _extreme,
    "Mean": lambda step, y, g: [g / len(step.inputs)] * len(step.inputs),
    "Min": _extreme,
    "Mod": _remainder,
    "Mul": lambda step, y, g: [g * step.inputs[1], g * step.inputs[0]],
    "Pow": _power,
    "PRelu": _prelu,
    "Sub": lambda step, y, g: [g, -g],
    "Sum": lambda step, y, g: [g] * len(step.inputs),
    "Where": lambda step, y, g: [None, g.where(step.inputs[0]), g.unless(step.inputs[0])],
}


@rule(*_BROADCASTING)
def _broadcasting(step: Step) -> list[Term | None]:
    _, y, gradient = step.first()
    parts = _BROADCASTING[step.op.type](step, y, gradient)
    return [
        unbroadcast(part, operand, y.value.shape) if wanted and part is not None else None
        for part, operand, wanted in zip(parts, step.inputs, step.wanted, strict=False)
    ]


@rule("Dropout")
def _dropout(step: Step) -> list[Term]:
    _, _, gradient = step.first()
    ratio, training = step.input(1), step.input(2)
    if training is None or (training.constant is not None and not training.constant.item()):
        return [gradient]
    step.refuse_gradient_for(1)
    kept = gradient.where(step.outputs[1]) / (0.5 if ratio is None else 1 - ratio.cast(gradient.dtype))
    return [kept.where(training, gradient)]
