"""Operators between maps and tensors."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from graphweld.operators.dtypes import ElementType, dtype_of
from graphweld.operators.map_types import Map, MapType
from graphweld.operators.ml.scores import labels_of
from graphweld.operators.ml.tables import as_rows
from graphweld.operators.op import Op
from graphweld.operators.record import Compute, Operator
from graphweld.operators.registry import choice, define
from graphweld.operators.sizes import UnknownError

if TYPE_CHECKING:
    from graphweld.graph.inference.facts import Call
    from graphweld.operators.shapes import PartialShape

_MOST_SPELLED_KEYS = 64
_TARGETS = {"TO_FLOAT": ElementType.FLOAT, "TO_INT64": ElementType.INT64, "TO_STRING": ElementType.STRING}


def _zip_map(op: Op) -> Compute:
    labels = labels_of(op)
    order = np.argsort(labels, kind="stable")  # ONNX Runtime's maps are sorted
    keys = labels[order].tolist()
    if len(keys) > _MOST_SPELLED_KEYS:
        return lambda x: [dict(zip(keys, row, strict=True)) for row in as_rows(x, len(keys))[:, order].tolist()]
    # A dict that is spelled out is built several times as fast. The code has names alone, and nothing of the model.
    entries, row = "".join(f"key{at}: p{at}, " for at in order), "".join(f"p{at}, " for at in range(len(keys)))
    scope = {f"key{at}": key for at, key in enumerate(labels.tolist())}
    to_maps = eval(f"lambda columns: [{{{entries}}} for {row} in zip(*columns)]", scope)
    shape = (len(keys),)

    def run(x: np.ndarray) -> list[dict[Any, float]]:
        is_plain = x.shape[1:] == shape and x.dtype == np.float32
        return to_maps((x if is_plain else as_rows(x, len(keys))).T.tolist())

    return run


def _dtype_of_values(given: object) -> np.dtype:
    if not isinstance(given, dict):
        raise TypeError(f"it takes a map, not {type(given).__name__}")
    return given.dtype if isinstance(given, Map) else np.dtype(np.float32)  # only ZipMap makes plain ones


def _vocabulary_of(op: Op) -> tuple[Any, ...]:
    return op.attributes.get("string_vocabulary") or op.attributes.get("int64_vocabulary", ())


def _dict_vectorizer(op: Op) -> Compute:
    vocabulary = _vocabulary_of(op)

    def run(given: dict[Any, Any]) -> np.ndarray:
        dtype = _dtype_of_values(given)
        if given and vocabulary and type(next(iter(given))) is not type(vocabulary[0]):
            raise TypeError("the keys of its input are not of the type of its vocabulary")
        zero = "" if dtype.hasobject else 0
        return np.array([[given.get(key, zero) for key in vocabulary]], dtype)

    return run


def _value_type(call: Call) -> list[ElementType]:
    kind = MapType.behind(call.fact(0).container)
    if kind is None:
        raise UnknownError
    return [ElementType(kind.value)]


def _cast_map(op: Op) -> Compute:
    target, length = choice(op, "cast_to", *_TARGETS), op.attributes.get("max_map", 1)
    is_sparse = choice(op, "map_form", "DENSE", "SPARSE") == "SPARSE"
    # The text of a number, and of an absent one, are ONNX Runtime's.
    casts: dict[str, Callable[[Any], Any]] = {
        "TO_FLOAT": float,
        "TO_INT64": lambda value: int(value.partition(".")[0] if isinstance(value, str) else value),
        "TO_STRING": lambda value: value if isinstance(value, str) else f"{value:f}",
    }
    cast, absent = casts[target], "0.f" if target == "TO_STRING" else 0

    def run(given: dict[int, Any]) -> np.ndarray:
        _dtype_of_values(given)
        if is_sparse and min(given, default=0) < 0:
            raise ValueError(f"the key {min(given)} is negative")
        values = [
            cast(given[key]) if key in given else absent for key in (range(length) if is_sparse else sorted(given))
        ]
        return np.array([values], dtype_of(_TARGETS[target]))

    return run


def _cast_shape(call: Call) -> PartialShape:
    return [1, call.attribute("max_map", 1) if call.attribute("map_form") == "SPARSE" else None]


define(
    Operator("ai.onnx.ml::ZipMap", bind=_zip_map, repacks=True, data_dependent=True),
    Operator(
        "ai.onnx.ml::DictVectorizer",
        bind=_dict_vectorizer,
        shape=lambda call: [1, len(_vocabulary_of(call.op))],
        types=_value_type,
    ),
    Operator(
        "ai.onnx.ml::CastMap",
        bind=_cast_map,
        shape=_cast_shape,
        types=lambda call: [_TARGETS[call.attribute("cast_to", "TO_FLOAT")]],
        data_dependent=True,
    ),
)
