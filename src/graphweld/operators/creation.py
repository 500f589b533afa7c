"""Operators that make a tensor from attributes, a shape or a few scalars."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from graphweld.operators.axes import along, integers, normalize_axis
from graphweld.operators.dtypes import ElementType, dtype_of, element_type_of, is_integer, widen
from graphweld.operators.op import Op
from graphweld.operators.record import Compute, Numerics, Operator
from graphweld.operators.registry import define
from graphweld.operators.shapes import PartialShape
from graphweld.operators.sizes import floor_quotient, is_nonnegative

if TYPE_CHECKING:
    from graphweld.graph.inference.facts import Call


# The attributes that can hold a Constant's value, and their types. A tensor has its own.
CONSTANT_FORMS: dict[str, Any] = {
    "value": None,
    "value_float": np.float32,
    "value_floats": np.float32,
    "value_int": np.int64,
    "value_ints": np.int64,
    "value_string": object,
    "value_strings": object,
}


def _constant(op: Op) -> Compute | None:
    name = next((name for name in CONSTANT_FORMS if name in op.attributes), None)
    if name is None:
        return None
    value = np.asarray(op.attributes[name], CONSTANT_FORMS[name])
    return lambda: value


define(Operator("Constant", bind=_constant))


def _constant_of_shape(op: Op) -> Compute:
    value = np.asarray(op.attributes.get("value", np.float32(0))).reshape(())
    return lambda shape: np.full(integers(shape), value, value.dtype)


def _constant_of_shape_types(call: Call) -> tuple[ElementType]:
    value = call.attribute("value")
    return (ElementType.FLOAT if value is None else element_type_of(value.dtype),)


define(
    Operator(
        "ConstantOfShape",
        bind=_constant_of_shape,
        shape=lambda call: call.sizes(0),
        types=_constant_of_shape_types,
        elements=lambda shape: math.prod(shape.tolist()),
        controls=(0,),
    )
)


def _shape(op: Op) -> Compute:
    span = slice(op.attributes.get("start", 0), op.attributes.get("end"))
    return lambda x: np.array(x.shape[span], np.int64)


def _size(op: Op) -> Compute:
    return lambda x: np.array(math.prod(x.shape), np.int64)


def _shape_length(call: Call) -> PartialShape:
    if call.fact(0).shape is None:
        return [None]
    return [len(call.shape()[call.attribute("start", 0) : call.attribute("end")])]


define(
    Operator(
        "Shape",
        bind=_shape,
        shape=_shape_length,
        types=(ElementType.INT64,),
        reads_only_shape=True,
        flat=True,
        numerics=Numerics.BLIND,
    ),
    Operator(
        "Size",
        bind=_size,
        shape=lambda call: [],
        types=(ElementType.INT64,),
        reads_only_shape=True,
        flat=True,
        numerics=Numerics.BLIND,
    ),
)


def _range(op: Op) -> Compute:
    def run(start: np.ndarray, limit: np.ndarray, delta: np.ndarray) -> np.ndarray:
        if delta.item() == 0:
            raise ValueError("delta is zero")
        if is_integer(start.dtype):
            return np.arange(start.item(), limit.item(), delta.item(), dtype=start.dtype)
        first, last, step = (widen(bound).reshape(()) for bound in (start, limit, delta))
        count = np.ceil(float(last - first) / float(step))
        if not np.isfinite(count):
            raise ValueError(f"the range from {first} to {last} by {step} has no end")
        return (first + np.arange(max(int(count), 0), dtype=first.dtype) * step).astype(start.dtype, copy=False)

    return run


def _range_shape(call: Call) -> PartialShape:
    (start,), (limit,), (step,) = (call.sizes(index) for index in range(3))
    if any(item is None for item in (start, limit, step)):
        return [None]
    if isinstance(step, int) and isinstance(limit - start, int):
        return [max(-((start - limit) // step), 0)]
    if isinstance(step, int) and step > 0 and is_nonnegative(limit - start):
        return [floor_quotient(limit - start + step - 1, step)]
    # Rounding decides the length of a range of floats, so the count is left to the operator.
    return [None]


define(
    Operator(
        "Range",
        bind=_range,
        shape=_range_shape,
        elements=lambda start, limit, delta: (limit.item() - start.item()) / delta.item(),
        controls=(0, 1, 2),
    )
)


def _eye_like(op: Op) -> Compute:
    dtype = dtype_of(op.attributes["dtype"]) if "dtype" in op.attributes else None

    def run(x: np.ndarray) -> np.ndarray:
        if x.ndim != 2:
            raise ValueError(f"the input must be a matrix, but has shape {x.shape}")
        return np.eye(x.shape[0], x.shape[1], op.attributes.get("k", 0), x.dtype if dtype is None else dtype)

    return run


define(Operator("EyeLike", bind=_eye_like, flat=True))


def _one_hot(op: Op) -> Compute:
    def run(indices: np.ndarray, depth: np.ndarray, values: np.ndarray) -> np.ndarray:
        count, rank = int(depth.item()), indices.ndim + 1
        axis = normalize_axis(op.attributes.get("axis", -1), rank)
        classes = np.expand_dims(indices.astype(np.int64), axis)
        classes = np.where(classes < 0, classes + count, classes)
        return np.where(classes == along(np.arange(count), axis, rank), values[1:2], values[0:1])

    return run


define(
    Operator(
        "OneHot", bind=_one_hot, elements=lambda indices, depth, values: indices.size * depth.item(), controls=(1,)
    )
)
