"""The code for each element-wise instruction. NaN and infinity come out as they do in NumPy."""

import math
from collections.abc import Callable

from graphweld.kernels.formulas import levels
from graphweld.kernels.language import F32, Code, Term, maths
from graphweld.kernels.language.halves import narrow_to_half, widen_half


def maximum(a: Term, b: Term) -> Term:
    return ((a > b) | a.differs(a)).select(a, b)


def minimum(a: Term, b: Term) -> Term:
    return ((a < b) | a.differs(a)).select(a, b)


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


# Each takes the code, the inputs and then the instruction's details.
OPERATIONS: dict[str, Callable[..., Term]] = {
    "Abs": lambda code, x: abs(x),
    "Add": lambda code, a, b: a + b,
    "And": lambda code, a, b: a & b,
    "AtLeast": lambda code, x, bound: x.at_least(bound),
    "AtMost": lambda code, x, bound: x.at_most(bound),
    "Ceil": lambda code, x: x.intrinsic("ceil"),
    "Cos": lambda code, x: maths.sine(code, x, cosine=True),
    "Div": lambda code, a, b: a / b,
    "Equal": lambda code, a, b: a.equals(b),
    "Erf": maths.erf,
    "Exp": maths.exp,
    "ExpMinusOne": maths.exp_minus_one,
    "ExpOfNegative": maths.exp_of_negative,
    "Floor": lambda code, x: x.intrinsic("floor"),
    "Gelu": maths.gelu,
    "GeluByTanh": maths.gelu_by_tanh,
    "Greater": lambda code, a, b: a > b,
    "GreaterOrEqual": lambda code, a, b: a >= b,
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
    "Sigmoid": maths.sigmoid,
    "Sign": lambda code, x: (x > 0.0).select(1.0, (x < 0.0).select(-1.0, x)),
    "Sin": maths.sine,
    "Softplus": maths.softplus,
    "Softsign": lambda code, x: x / (abs(x) + 1.0),
    "Sqrt": lambda code, x: x.intrinsic("sqrt"),
    "Sub": lambda code, a, b: a - b,
    "Tanh": maths.tanh,
    "ToBool": lambda code, x: x.differs(0.0),
    "ToHalf": lambda code, x: widen_half(code, narrow_to_half(code, x)),
    "ToFloat": lambda code, x: x.to(F32),
    "Where": lambda code, condition, a, b: condition.select(a, b),
    "Xor": lambda code, a, b: a ^ b,
}

# These give bool.
TESTS = frozenset({"Equal", "Greater", "GreaterOrEqual", "IsInf", "IsNaN", "Less", "LessOrEqual", "ToBool"})
LOGIC = frozenset({"And", "Not", "Or", "Xor"})
# These take about eight times as long as the others.
COSTLY = ("Cos", "Erf", "Exp", "ExpMinusOne", "ExpOfNegative", "Gelu", "GeluByTanh", "Log", "Sigmoid", "Sin", "Tanh")

# The starting value, and how two partial results combine. `RowPeak` is a maximum that may lose a NaN.
REDUCERS: dict[str, tuple[float, Callable[[Term, Term], Term]]] = {
    "RowMax": (-math.inf, maximum),
    "RowMin": (math.inf, minimum),
    "RowPeak": (-math.inf, Term.at_least),
    "RowSum": (0.0, Term.__add__),
}
