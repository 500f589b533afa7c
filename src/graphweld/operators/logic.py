"""Comparisons, logic and operations on bits."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from graphweld.operators.dtypes import ElementType
from graphweld.operators.elementwise import binary, broadcasting, instruction, unary
from graphweld.operators.op import Op
from graphweld.operators.record import Compute, Numerics, Operator
from graphweld.operators.registry import choice, define, required
from graphweld.operators.sizes import Dim, is_nonnegative, terms_of

if TYPE_CHECKING:
    from graphweld.kernels.formulas.elements import Element, Translation


_FLAG = np.dtype(bool)


def _comparison(name: str, compute: np.ufunc, on_sizes: Callable[[Dim, Dim], bool | None] | None = None) -> Operator:
    return Operator(
        name,
        bind=binary(compute),
        types=(ElementType.BOOL,),
        on_sizes=on_sizes,
        translate=lambda node: instruction(name)(*node.operands(2)),
        elementwise=True,
        flat=True,
    )


def _equal_sizes(left: Dim, right: Dim) -> bool | None:
    difference = left - right
    if difference == 0:
        return True
    constant = terms_of(difference).get((), 0)
    return False if constant and is_nonnegative(difference * constant) else None


define(
    _comparison("Equal", np.equal, _equal_sizes),
    _comparison("Greater", np.greater),
    _comparison("GreaterOrEqual", np.greater_equal),
    _comparison("Less", np.less),
    _comparison("LessOrEqual", np.less_equal),
)


def _is_inf(op: Op) -> Compute:
    positive, negative = (bool(op.attributes.get(name, 1)) for name in ("detect_positive", "detect_negative"))
    return lambda x: np.isinf(x) & np.where(np.signbit(x), negative, positive)


def _is_inf_formula(node: Translation) -> Element:
    return node.read(0).emit(
        "IsInf", detail=(bool(node.get("detect_negative", 1)), bool(node.get("detect_positive", 1)))
    )


define(
    Operator(
        "IsInf",
        bind=_is_inf,
        types=(ElementType.BOOL,),
        translate=_is_inf_formula,
        elementwise=True,
        flat=True,
        numerics=Numerics.BLIND,
    ),
    Operator(
        "IsNaN",
        bind=lambda op: np.isnan,
        types=(ElementType.BOOL,),
        translate=lambda node: node.read(0).emit("IsNaN"),
        elementwise=True,
        flat=True,
        numerics=Numerics.BLIND,
    ),
)


def _connective(name: str, compute: np.ufunc) -> Operator:
    return Operator(
        name,
        bind=binary(compute),
        translate=lambda node: instruction(name)(*node.operands(compute.nin, _FLAG)),
        elementwise=True,
    )


define(
    _connective("And", np.logical_and),
    _connective("Or", np.logical_or),
    _connective("Xor", np.logical_xor),
    _connective("Not", np.logical_not),
)


def _where_formula(node: Translation) -> Element:
    condition, chosen = node.read(0, _FLAG), node.read(1, np.dtype(np.float32), _FLAG)
    return chosen.where(condition, node.read(2, chosen.dtype))


define(
    Operator(
        "Where",
        bind=lambda op: np.where,
        types=(1,),
        on_sizes=lambda condition, left, right: left if condition else right,
        backward=broadcasting(lambda node, y, g: [None, g.where(node.inputs[0]), g.unless(node.inputs[0])]),
        translate=_where_formula,
        elementwise=True,
        numerics=Numerics.STEADY,
    )
)


def _bit_shift(op: Op) -> Compute:
    required(op, "direction")
    return np.left_shift if choice(op, "direction", "LEFT", "RIGHT") == "LEFT" else np.right_shift


define(
    Operator("BitwiseAnd", bind=binary(np.bitwise_and), elementwise=True),
    Operator("BitwiseOr", bind=binary(np.bitwise_or), elementwise=True),
    Operator("BitwiseXor", bind=binary(np.bitwise_xor), elementwise=True),
    unary("BitwiseNot", np.invert, exact=True),
    Operator("BitShift", bind=_bit_shift, elementwise=True),
)
