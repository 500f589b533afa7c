"""The code for each element-wise instruction. NaN and infinity come out as they do in NumPy."""

import math
from collections.abc import Callable

from graphweld.kernels.formulas import levels
from graphweld.kernels.language import F32, Code, Term, maths


def maximum(a: Term, b: Term) -> Term:
    return ((a > b) | a.differs(a)).select(a, b)


def minimum(a: Term, b: Term) -> Term:
    return ((a < b) | a.differs(a)).select(a, b)


def _hard_sigmoid(x: Term, slope: Term | float, shift: Term | float) -> Term:
    return (x * slope + shift).at_least(0.0).at_most(1.0)


def _power(code: Code, x: Term, exponent: float) -> Term:
    """The exponent is a whole number or a half."""
    if exponent < 0:
        return 1.0 / _power(code, x, -exponent)
    if exponent == 0.5:
        return x.intrinsic("sqrt")
    result = x.like(1.0)
    for _ in range(int(exponent)):
        result = result * x
    return result


def _tanh_of_softplus(code: Code, x: Term) -> Term:
    power = maths.exp(code, x.at_most(20.0))
    grown = power * (power + 2.0)
    return grown / (grown + 2.0)


# Each takes the code, the inputs and then the instruction's details.
OPERATIONS: dict[str, Callable[..., Term]] = {
    "Abs": lambda code, x: abs(x),
    "Add": lambda code, a, b: a + b,
    "And": lambda code, a, b: a & b,
    "AtLeast": lambda code, x, bound: x.at_least(bound),
    "AtMost": lambda code, x, bound: x.at_most(bound),
    "Ceil": lambda code, x: x.intrinsic("ceil"),
    "Celu": lambda code, x, alpha: (x > 0.0).select(x, alpha * maths.exp_minus_one(code, x / alpha)),
    "Cos": lambda code, x: maths.sine(code, x, cosine=True),
    "Div": lambda code, a, b: a / b,
    "Elu": lambda code, x, alpha: (x > 0.0).select(x, alpha * maths.exp_minus_one(code, x)),
    "Equal": lambda code, a, b: a.equals(b),
    "Erf": maths.erf,
    "Exp": maths.exp,
    "ExpOfNegative": maths.exp_of_negative,
    "Floor": lambda code, x: x.intrinsic("floor"),
    "Gelu": maths.gelu,
    "GeluByTanh": maths.gelu_by_tanh,
    "Greater": lambda code, a, b: a > b,
    "GreaterOrEqual": lambda code, a, b: a >= b,
    "HardSigmoid": lambda code, x, alpha, beta: _hard_sigmoid(x, alpha, beta),
    "HardSwish": lambda code, x: x * _hard_sigmoid(x, 1 / 6, 0.5),
    "IsInf": lambda code, x, low, high: (
        x.equals(-math.inf if low else math.nan) | x.equals(math.inf if high else math.nan)
    ),
    "IsNaN": lambda code, x: x.differs(x),
    "LeakyRelu": lambda code, x, alpha: (x < 0.0).select(x * alpha, x),
    "Less": lambda code, a, b: a < b,
    "LessOrEqual": lambda code, a, b: a <= b,
    "Level": levels.level,
    "Log": maths.log,
    "Max": lambda code, a, b: maximum(a, b),
    "Min": lambda code, a, b: minimum(a, b),
    "Mish": lambda code, x: x * _tanh_of_softplus(code, x),
    "Mul": lambda code, a, b: a * b,
    "MulAdd": lambda code, a, b, c: a.times_plus(b, c),
    "Neg": lambda code, x: -x,
    "Not": lambda code, x: ~x,
    "Or": lambda code, a, b: a | b,
    "Pow": lambda code, a, b: a.intrinsic("pow", b),
    "PowerOf": _power,
    "Quotient": levels.quotient,
    "Reciprocal": lambda code, x: 1.0 / x,
    "Relu": lambda code, x: x.at_least(0.0),
    "Round": maths.round_to_even,
    "Selu": lambda code, x, alpha, gamma: gamma * (x > 0.0).select(x, alpha * maths.exp_minus_one(code, x)),
    "Sigmoid": maths.sigmoid,
    "Sign": lambda code, x: (x > 0.0).select(1.0, (x < 0.0).select(-1.0, x)),
    "Sin": maths.sine,
    "Softplus": maths.softplus,
    "Softsign": lambda code, x: x / (abs(x) + 1.0),
    "Sqrt": lambda code, x: x.intrinsic("sqrt"),
    "Sub": lambda code, a, b: a - b,
    "Swish": lambda code, x, alpha: x * maths.sigmoid(code, x * alpha),
    "Tanh": maths.tanh,
    "ThresholdedRelu": lambda code, x, alpha: (x > alpha).select(x, 0.0),
    "ToBool": lambda code, x: x.differs(0.0),
    "ToFloat": lambda code, x: x.to(F32),
    "Where": lambda code, condition, a, b: condition.select(a, b),
    "Xor": lambda code, a, b: a ^ b,
}

# The starting value, and how two partial results combine. `RowPeak` is a maximum that may lose a NaN.
REDUCERS: dict[str, tuple[float, Callable[[Term, Term], Term]]] = {
    "RowMax": (-math.inf, maximum),
    "RowMin": (math.inf, minimum),
    "RowPeak": (-math.inf, Term.at_least),
    "RowSum": (0.0, Term.__add__),
}
