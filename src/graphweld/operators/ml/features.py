"""Operators that scale, fill, pick and join numeric features."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np

from graphweld.operators.dtypes import ElementType, is_float
from graphweld.operators.ml.tables import (
    as_rows,
    check_range,
    float_table,
    in_blocks,
    integers,
    numbers,
    reals,
    row_count,
)
from graphweld.operators.op import Op
from graphweld.operators.record import Compute, Operator
from graphweld.operators.registry import choice, define, required
from graphweld.operators.shapes import same_shape
from graphweld.operators.signatures import Signature
from graphweld.operators.sizes import product

if TYPE_CHECKING:
    import onnx_ir as ir

    from graphweld.graph.building import Builder
    from graphweld.graph.expansion.use import Use
    from graphweld.graph.inference.facts import Call
    from graphweld.operators.shapes import PartialShape

_FLOAT = (ElementType.FLOAT,)


def _per_feature(name: str, values: np.ndarray, x: np.ndarray) -> np.ndarray:
    if values.size != 1 and x.shape[-1:] != values.shape:
        raise ValueError(f"{name} has {values.size} entries, which do not fit an input of the shape {x.shape}")
    return values.reshape(()) if values.size == 1 else values


def _scaler(op: Op) -> Compute:
    offset, scale = (np.array(op.attributes.get(*item), np.float32) for item in (("offset", 0), ("scale", 1)))

    def run(x: np.ndarray) -> np.ndarray:
        x = x if numbers(x).dtype == np.float64 else x.astype(np.float32, copy=False)
        return ((x - _per_feature("offset", offset, x)) * _per_feature("scale", scale, x)).astype(
            np.float32, copy=False
        )

    return run


def _scaler_expansion(build: Builder, use: Use) -> list[ir.Value]:
    offset, scale = (np.array(use.attribute(*item), np.float32) for item in (("offset", 0), ("scale", 1)))
    float_table(build, use, scale.size)
    return [build.op("Mul", build.op("Sub", float_table(build, use, offset.size), offset), scale)]


def _normalizer_expansion(build: Builder, use: Use) -> list[ir.Value] | None:
    """Classifiers end with this one. The squares of L2 could leave the range of float32."""
    if use.attribute("norm") != "L1":
        return None
    x = build.term(float_table(build, use))
    total = x.apply("Abs").sum([1])
    return [(x / total.unless(total.equals(0), 1)).value]


def _normalizer(op: Op) -> Compute:
    norm = choice(op, "norm", "MAX", "L1", "L2")

    def run(x: np.ndarray) -> np.ndarray:
        rows = as_rows(x).astype(np.float64)
        if norm == "MAX":
            divisor = np.fmax.reduce(rows, axis=1, initial=-np.inf)
        else:
            divisor = np.abs(rows).sum(axis=1) if norm == "L1" else np.sqrt(np.vecdot(rows, rows))
        return (rows / np.where(divisor == 0, 1, divisor)[:, None]).astype(np.float32).reshape(x.shape)

    return run


def _imputer(op: Op) -> Compute:
    floats = "imputed_value_floats", reals(op, "imputed_value_floats"), op.attributes.get("replaced_value_float", 0.0)
    whole = "imputed_value_int64s", integers(op, "imputed_value_int64s"), op.attributes.get("replaced_value_int64", 0)

    def run(x: np.ndarray) -> np.ndarray:
        name, fills, replaced = floats if is_float(numbers(x).dtype) else whole
        missing = np.isnan(x) if math.isnan(replaced) else x == replaced
        return np.where(missing, _per_feature(name, fills, x).astype(x.dtype), x)

    return run


def _imputer_expansion(build: Builder, use: Use) -> list[ir.Value]:
    fills, replaced = reals(use.op, "imputed_value_floats"), use.attribute("replaced_value_float", 0.0)
    x = float_table(build, use, fills.size)
    missing = build.op("IsNaN", x) if math.isnan(replaced) else build.op("Equal", x, replaced)
    return [build.op("Where", missing, fills, x)]


def _binarizer(op: Op) -> Compute:
    threshold = np.float32(op.attributes.get("threshold", 0))
    return lambda x: (numbers(x) > threshold).astype(x.dtype)


def _extract(x: np.ndarray, indices: np.ndarray) -> np.ndarray:
    if not x.ndim:
        raise ValueError("its input is a scalar")
    check_range("its list of indices", indices.ravel(), x.shape[-1])
    return np.atleast_2d(x).take(indices.ravel(), axis=-1)


def _extract_expansion(build: Builder, use: Use) -> list[ir.Value] | None:
    """Gather would count a negative index from the end, so this is for indices that cannot be one."""
    (x, indices), known, source = (use[0], use[1]), build.array_of(use[1]), use[1].producer()
    if use.widened or not build.shape(x):
        return None
    if known is not None and known.size and 0 <= known.min() <= known.max() < build.fixed_size(x, -1):
        indices = build.constant(known.ravel())
    elif known is None and source is not None and source.op_type in ("ArgMax", "ArgMin"):
        indices = build.reshape(indices, [-1])
    else:
        return None
    return [build.op("Gather", x if len(build.shape(x)) > 1 else build.unsqueeze(x, [0]), indices, axis=-1)]


def _extracted_shape(call: Call) -> PartialShape:
    indices = call.fact(1).shape
    return [*(call.shape()[:-1] or [1]), None if indices is None else product(indices)]


def _vectorizer(op: Op) -> Compute:
    widths = required(op, "inputdimensions")

    def run(*inputs: np.ndarray) -> np.ndarray:
        tables = [np.atleast_2d(numbers(x)) for x in inputs]
        if len(tables) != len(widths) or len({len(table) for table in tables}) > 1:
            raise ValueError(f"it takes {len(widths)} inputs of equal length, not {[x.shape for x in inputs]}")
        result, start = np.zeros((len(tables[0]), sum(widths)), np.float32), 0
        for table, width in zip(tables, widths, strict=True):
            # An input is cut to its width, or padded with zeros.
            part = table.reshape(len(table), math.prod(table.shape[1:]))[:, :width]
            result[:, start : start + part.shape[1]] = part
            start += width
        return result

    return run


def _distances(op: Op) -> Compute:
    is_squared = choice(op, "metric", "sqeuclidean", "euclidean") == "sqeuclidean"

    def run(first: np.ndarray, second: np.ndarray) -> np.ndarray:
        if first.ndim != 2 or first.shape[1:] != second.shape[1:]:
            raise ValueError(f"it takes two tables of equal width, not {first.shape} and {second.shape}")
        squares = in_blocks(lambda rows: np.vecdot(*[rows[:, None] - second] * 2), first, second.size)
        return squares if is_squared else np.sqrt(squares)

    return run


define(
    Operator("ai.onnx.ml::Scaler", bind=_scaler, expand=_scaler_expansion, shape=same_shape, types=_FLOAT),
    Operator("ai.onnx.ml::Normalizer", bind=_normalizer, expand=_normalizer_expansion, shape=same_shape, types=_FLOAT),
    Operator("ai.onnx.ml::Imputer", bind=_imputer, expand=_imputer_expansion, shape=same_shape),
    Operator("ai.onnx.ml::Binarizer", bind=_binarizer, shape=same_shape),
    Operator(
        "ai.onnx.ml::ArrayFeatureExtractor", bind=lambda op: _extract, expand=_extract_expansion, shape=_extracted_shape
    ),
    Operator(
        "ai.onnx.ml::FeatureVectorizer",
        bind=_vectorizer,
        shape=lambda call: [row_count(call), sum(call.attribute("inputdimensions"))],
        types=_FLOAT,
    ),
    Operator(
        "com.microsoft::CDist",
        bind=_distances,
        signature=Signature(2, "metric"),
        shape=lambda call: [call.shape(0)[0], call.shape(1)[0]],
    ),
)
