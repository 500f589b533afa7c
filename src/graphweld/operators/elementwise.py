"""Element-wise arithmetic, logic and activations."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from graphweld.operators import special
from graphweld.operators.dtypes import is_integer, widen, widened
from graphweld.operators.op import Op
from graphweld.operators.registry import Compute, choice, implements, required

_EXACT_UNARY: dict[str, Compute] = {
    "Abs": np.abs,
    "BitwiseNot": np.invert,
    "Ceil": np.ceil,
    "Floor": np.floor,
    "IsNaN": np.isnan,
    "Neg": np.negative,
    "Not": np.logical_not,
    "Relu": lambda x: np.maximum(x, x.dtype.type(0)),
    "Round": np.rint,
    "Sign": np.sign,
}

_ROUNDED_UNARY: dict[str, Compute] = {
    "Acos": np.arccos,
    "Acosh": np.arccosh,
    "Asin": np.arcsin,
    "Asinh": np.arcsinh,
    "Atan": np.arctan,
    "Atanh": np.arctanh,
    "Cos": np.cos,
    "Cosh": np.cosh,
    "Erf": special.erf,
    "Exp": np.exp,
    "Expm1": np.expm1,
    "HardSwish": lambda x: x * np.clip(x / 6 + 0.5, 0, 1),
    "Log": np.log,
    "Log1p": np.log1p,
    "Mish": lambda x: x * np.tanh(special.softplus(x)),
    "Reciprocal": np.reciprocal,
    "Sigmoid": special.sigmoid,
    "Sin": np.sin,
    "Sinh": np.sinh,
    "Softplus": special.softplus,
    "Softsign": lambda x: x / (1 + np.abs(x)),
    "Sqrt": np.sqrt,
    "Tan": np.tan,
    "Tanh": np.tanh,
}

# Each has its formula, and the defaults of the attributes that the formula takes.
_PARAMETRIC: dict[str, tuple[Callable[..., Any], dict[str, float]]] = {
    "Celu": (lambda x, alpha: np.where(x > 0, x, alpha * np.expm1(x / alpha)), {"alpha": 1.0}),
    "Elu": (lambda x, alpha: np.where(x > 0, x, alpha * np.expm1(np.minimum(x, 0))), {"alpha": 1.0}),
    "HardSigmoid": (lambda x, alpha, beta: np.clip(alpha * x + beta, 0, 1), {"alpha": 0.2, "beta": 0.5}),
    "LeakyRelu": (lambda x, alpha: np.where(x < 0, alpha * x, x), {"alpha": 0.01}),
    "Selu": (
        lambda x, alpha, gamma: gamma * np.where(x > 0, x, alpha * np.expm1(np.minimum(x, 0))),
        {"alpha": 1.67326319217681884765625, "gamma": 1.05070102214813232421875},
    ),
    "Shrink": (
        lambda x, bias, lambd: np.where(x < -lambd, x + bias, np.where(x > lambd, x - bias, 0)),
        {"bias": 0.0, "lambd": 0.5},
    ),
    "Swish": (lambda x, alpha: x * special.sigmoid(alpha * x), {"alpha": 1.0}),
    "ThresholdedRelu": (lambda x, alpha: np.where(x > alpha, x, 0), {"alpha": 1.0}),
}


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


_BINARY: dict[str, Compute] = {
    "Add": np.add,
    "And": np.logical_and,
    "BitwiseAnd": np.bitwise_and,
    "BitwiseOr": np.bitwise_or,
    "BitwiseXor": np.bitwise_xor,
    "Div": _divide,
    "Equal": np.equal,
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Mul": np.multiply,
    "Or": np.logical_or,
    "Pow": _power,
    "Sub": np.subtract,
    "Xor": np.logical_xor,
}

_VARIADIC = {"Max": np.maximum, "Min": np.minimum, "Sum": np.add}


@implements(*_EXACT_UNARY)
def _exact_unary(op: Op) -> Compute:
    return _EXACT_UNARY[op.type]


@implements(*_ROUNDED_UNARY)
def _rounded_unary(op: Op) -> Compute:
    return widened(_ROUNDED_UNARY[op.type])


@implements(*_PARAMETRIC)
def _parametric(op: Op) -> Compute:
    formula, defaults = _PARAMETRIC[op.type]
    settings = {name: op.attributes.get(name, default) for name, default in defaults.items()}
    return widened(functools.partial(formula, **settings))


@implements(*_BINARY)
def _binary(op: Op) -> Compute:
    compute = _BINARY[op.type]
    if op.opset >= 7 or "axis" not in op.attributes:
        return compute
    axis = op.attributes["axis"]

    def run(left: np.ndarray, right: np.ndarray) -> np.ndarray:
        # Before opset 7, `axis` says where the second operand's axes begin.
        trailing = left.ndim - axis % left.ndim - right.ndim
        return compute(left, right.reshape(right.shape + (1,) * trailing))

    return run


@implements(*_VARIADIC)
def _variadic(op: Op) -> Compute:
    combine = _VARIADIC[op.type]
    return lambda *operands: functools.reduce(combine, operands)


@implements("Mean")
def _mean(op: Op) -> Compute:
    return widened(lambda *operands: functools.reduce(np.add, operands) / len(operands))


@implements("Mod")
def _mod(op: Op) -> Compute:
    remainder = np.fmod if op.attributes.get("fmod", 0) else np.mod

    def run(dividend: np.ndarray, divisor: np.ndarray) -> np.ndarray:
        if is_integer(dividend.dtype) and dividend.size:
            _check_divisor(divisor)
        return remainder(dividend, divisor)

    return widened(run)


@implements("BitShift")
def _bit_shift(op: Op) -> Compute:
    required(op, "direction")
    return np.left_shift if choice(op, "direction", "LEFT", "RIGHT") == "LEFT" else np.right_shift


@implements("Gelu")
def _gelu(op: Op) -> Compute:
    return widened(special.gelu if choice(op, "approximate", "none", "tanh") == "none" else special.gelu_tanh)


@implements("PRelu")
def _prelu(op: Op) -> Compute:
    def run(x: np.ndarray, slope: np.ndarray) -> np.ndarray:
        if op.opset < 7 and slope.ndim == 1 and x.ndim > 2:
            slope = slope.reshape((-1,) + (1,) * (x.ndim - 2))  # One slope a channel.
        return np.where(x < 0, x * slope, x)

    return run


@implements("Clip")
def _clip(op: Op) -> Compute:
    def run(x: np.ndarray, low: Any = None, high: Any = None) -> np.ndarray:
        if low is not None:
            x = np.maximum(x, low.reshape(()))
        return x if high is None else np.minimum(x, high.reshape(()))

    if op.opset >= 11:
        return run
    largest = float(np.finfo(np.float32).max)
    bounds = np.array([op.attributes.get("min", -largest), op.attributes.get("max", largest)])
    return lambda x: run(x, *bounds.astype(x.dtype))


@implements("IsInf")
def _is_inf(op: Op) -> Compute:
    positive, negative = (bool(op.attributes.get(name, 1)) for name in ("detect_positive", "detect_negative"))
    return lambda x: np.isinf(x) & np.where(np.signbit(x), negative, positive)


@implements("Where")
def _where(op: Op) -> Compute:
    return np.where
