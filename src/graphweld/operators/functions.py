"""The functions of mathematics, and rounding."""

import math
import operator

import numpy as np

from graphweld.operators import special
from graphweld.operators.elementwise import instruction, unary
from graphweld.operators.record import Numerics
from graphweld.operators.registry import define

define(
    unary(
        "Abs",
        np.abs,
        exact=True,
        gradient=lambda x, y, g: g * x.apply("Sign"),
        formula=instruction("Abs"),
        numerics=Numerics.STEADY | Numerics.NO_LARGER,
    ),
    unary(
        "Neg",
        np.negative,
        exact=True,
        on_sizes=operator.neg,
        gradient=lambda x, y, g: -g,
        formula=instruction("Neg"),
        numerics=Numerics.STEADY | Numerics.NO_LARGER,
    ),
    unary("Sign", np.sign, exact=True, flat=True, formula=instruction("Sign"), numerics=Numerics.WITHIN_ONE),
    unary("Ceil", np.ceil, exact=True, flat=True, formula=instruction("Ceil")),
    unary("Floor", np.floor, exact=True, flat=True, formula=instruction("Floor")),
    unary("Round", np.rint, exact=True, flat=True, formula=instruction("Round"), numerics=Numerics.BLIND),
    unary("Reciprocal", np.reciprocal, gradient=lambda x, y, g: -g * y * y, formula=instruction("Reciprocal")),
    unary("Sqrt", np.sqrt, gradient=lambda x, y, g: g / (2 * y), formula=instruction("Sqrt")),
    unary(
        "Exp",
        np.exp,
        gradient=lambda x, y, g: g * y,
        formula=instruction("Exp"),
        numerics=Numerics.BLIND | Numerics.EXPONENTIAL,
    ),
    unary("Expm1", np.expm1, gradient=lambda x, y, g: g * x.apply("Exp")),
    unary("Log", np.log, gradient=lambda x, y, g: g / x, formula=instruction("Log")),
    unary("Log1p", np.log1p, gradient=lambda x, y, g: g / (1 + x)),
    unary(
        "Erf",
        special.erf,
        gradient=lambda x, y, g: g * (-x * x).apply("Exp") * (2 / math.sqrt(math.pi)),
        formula=instruction("Erf"),
        numerics=Numerics.STEADY | Numerics.WITHIN_ONE,
    ),
    unary(
        "Sin",
        np.sin,
        gradient=lambda x, y, g: g * x.apply("Cos"),
        formula=instruction("Sin"),
        numerics=Numerics.STEADY | Numerics.WITHIN_ONE,
    ),
    unary(
        "Cos",
        np.cos,
        gradient=lambda x, y, g: -g * x.apply("Sin"),
        formula=instruction("Cos"),
        numerics=Numerics.BLIND | Numerics.WITHIN_ONE,
    ),
    unary("Tan", np.tan, gradient=lambda x, y, g: g * (1 + y * y)),
    unary("Asin", np.arcsin, gradient=lambda x, y, g: g / (1 - x * x).apply("Sqrt")),
    unary("Acos", np.arccos, gradient=lambda x, y, g: -g / (1 - x * x).apply("Sqrt")),
    unary("Atan", np.arctan, gradient=lambda x, y, g: g / (1 + x * x)),
    unary("Sinh", np.sinh, gradient=lambda x, y, g: g * x.apply("Cosh")),
    unary("Cosh", np.cosh, gradient=lambda x, y, g: g * x.apply("Sinh")),
    unary(
        "Tanh",
        np.tanh,
        gradient=lambda x, y, g: g * (1 - y * y),
        formula=instruction("Tanh"),
        numerics=Numerics.STEADY | Numerics.WITHIN_ONE,
    ),
    unary("Asinh", np.arcsinh, gradient=lambda x, y, g: g / (x * x + 1).apply("Sqrt")),
    unary("Acosh", np.arccosh, gradient=lambda x, y, g: g / (x * x - 1).apply("Sqrt")),
    unary("Atanh", np.arctanh, gradient=lambda x, y, g: g / (1 - x * x)),
)
