"""Operators that encode categories."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from graphweld.operators.dtypes import ElementType, element_type_of, is_float
from graphweld.operators.ml.tables import check_lengths, integers, typed_list
from graphweld.operators.ml.vocabulary import Vocabulary
from graphweld.operators.op import Op
from graphweld.operators.record import Compute, Operator
from graphweld.operators.registry import define
from graphweld.operators.shapes import same_shape

if TYPE_CHECKING:
    from graphweld.graph.inference.facts import Call

# By the kind of the values.
_DEFAULTS = {"O": ("default_string", "_Unused"), "i": ("default_int64", -1), "f": ("default_float", -0.0)}


def _mapping(op: Op, keys: np.ndarray, values: np.ndarray) -> Compute:
    check_lengths(keys=keys, values=values)
    default = op.attributes.get("default_tensor", op.attributes.get(*_DEFAULTS[values.dtype.kind]))
    find, table = Vocabulary(keys), np.concatenate([values, np.array(default, values.dtype).reshape(1)])
    return lambda x: table[find(x).ravel()].reshape(x.shape)


def _either_way(op: Op, texts: np.ndarray, codes: np.ndarray) -> Compute:
    encode, decode = _mapping(op, texts, codes), _mapping(op, codes, texts)
    return lambda x: encode(x) if x.dtype == object else decode(x)


def _category_mapper(op: Op) -> Compute:
    return _either_way(op, np.array(op.attributes.get("cats_strings", ()), object), integers(op, "cats_int64s"))


def _has_classes(op: Op) -> bool:
    """Version 1 has a list of classes where later ones have keys and values."""
    return "classes_strings" in op.attributes


def _label_encoder(op: Op) -> Compute:
    if _has_classes(op):
        classes = np.array(op.attributes.get("classes_strings", ()), object)
        return _either_way(op, classes, np.arange(len(classes)))
    return _mapping(op, typed_list(op, "keys"), typed_list(op, "values"))


def _opposite_type(call: Call) -> list[ElementType]:
    types = {ElementType.STRING: ElementType.INT64, ElementType.INT64: ElementType.STRING}
    return [types[ElementType(call.fact(0).dtype or 0)]]


def _encoded_type(call: Call) -> list[ElementType]:
    return _opposite_type(call) if _has_classes(call.op) else [element_type_of(typed_list(call.op, "values").dtype)]


def _one_hot_encoder(op: Op) -> Compute:
    categories, allows_unknown = typed_list(op, "cats"), op.attributes.get("zeros", 1)
    find = Vocabulary(categories)

    def run(x: np.ndarray) -> np.ndarray:
        positions = find(np.trunc(x) if is_float(x.dtype) else x)
        if not allows_unknown and (unknown := x[positions < 0]).size:
            raise ValueError(f"{unknown.tolist()[0]!r} is not one of its categories")
        return (positions[..., None] == np.arange(len(categories))).astype(np.float32)

    return run


define(
    Operator("ai.onnx.ml::CategoryMapper", bind=_category_mapper, shape=same_shape, types=_opposite_type),
    Operator("ai.onnx.ml::LabelEncoder", bind=_label_encoder, shape=same_shape, types=_encoded_type),
    Operator(
        "ai.onnx.ml::OneHotEncoder",
        bind=_one_hot_encoder,
        shape=lambda call: [*call.shape(), len(typed_list(call.op, "cats"))],
        types=(ElementType.FLOAT,),
    ),
)
