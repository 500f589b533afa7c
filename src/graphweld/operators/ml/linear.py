"""Linear models."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from graphweld.operators.dtypes import ElementType
from graphweld.operators.ml.scores import (
    both_classes,
    classifier_shapes,
    classifier_types,
    labels_of,
    takes_margins,
    transform_of,
    transformed,
)
from graphweld.operators.ml.tables import as_rows, float_table, reals, row_count
from graphweld.operators.op import Op
from graphweld.operators.record import Compute, Operator
from graphweld.operators.registry import define
from graphweld.operators.sizes import UnknownError

if TYPE_CHECKING:
    import onnx_ir as ir

    from graphweld.graph.building import Builder
    from graphweld.graph.expansion.use import Use


def affine(coefficients: np.ndarray, intercepts: np.ndarray, columns: int) -> Callable[[np.ndarray], np.ndarray]:
    """`coefficients` has a run of weights for each column of the result."""
    if columns < 1 or not coefficients.size or coefficients.size % columns or intercepts.size not in (0, 1, columns):
        raise ValueError(
            f"{coefficients.size} coefficients and {intercepts.size} intercepts do not give {columns} scores"
        )
    weights, bias = coefficients.reshape(columns, -1).T, intercepts if intercepts.size else np.float32(0)

    def run(x: np.ndarray) -> np.ndarray:
        rows = as_rows(x, len(weights))
        return (rows if rows.dtype == np.float64 else rows.astype(np.float32, copy=False)) @ weights + bias

    return run


def _regressor(op: Op) -> Compute:
    score = affine(reals(op, "coefficients"), reals(op, "intercepts"), op.attributes.get("targets", 1))
    transform = transform_of(op)
    return lambda x: transformed(score(x), transform)


def _score_count(op: Op) -> int:
    return len(op.attributes.get("intercepts", ())) or len(labels_of(op))


def _classifier(op: Op) -> Compute:
    labels, count, transform = labels_of(op), _score_count(op), transform_of(op)
    score = affine(reals(op, "coefficients"), reals(op, "intercepts"), count)
    if count != len(labels) and (count, len(labels)) != (1, 2):
        raise ValueError(f"it has {count} intercepts for {len(labels)} classes")
    # With one label there is nothing to choose from, and ONNX Runtime answers whether the score is positive.
    answers = labels if len(labels) > 1 else np.array(["0", "1"] if labels.dtype == object else [0, 1], labels.dtype)

    def run(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        scores = score(x)
        chosen = scores.argmax(axis=1) if count > 1 else (scores[:, 0] > 0).astype(np.intp)
        if count < len(labels):
            scores = both_classes(scores, takes_margins(transform))
        return answers[chosen], transformed(scores, transform)

    return run


def _spelled_scores(build: Builder, use: Use, count: int) -> tuple[ir.Value, ir.Value]:
    """The scores, and what the transform makes of them."""
    weights, bias = reals(use.op, "coefficients").reshape(count, -1).T, reals(use.op, "intercepts")
    x, transform = float_table(build, use), transform_of(use.op)
    if build.shape(x)[1] != len(weights) or not weights.size or bias.size not in (0, 1, count):
        raise UnknownError
    if transform not in ("NONE", "LOGISTIC", "SOFTMAX"):
        raise UnknownError
    scores = build.op("MatMul", x, np.ascontiguousarray(weights))
    scores = build.op("Add", scores, bias) if bias.size else scores
    if transform == "NONE":
        return scores, scores
    return scores, build.op("Sigmoid", scores) if transform == "LOGISTIC" else build.op("Softmax", scores, axis=1)


def _classifier_expansion(build: Builder, use: Use) -> list[ir.Value] | None:
    labels = labels_of(use.op)
    if not 1 < len(labels) == _score_count(use.op):
        return None
    scores, results = _spelled_scores(build, use, len(labels))
    return [build.op("Gather", labels, build.op("ArgMax", scores, axis=1, keepdims=0)), results]


define(
    Operator(
        "ai.onnx.ml::LinearRegressor",
        bind=_regressor,
        expand=lambda build, use: _spelled_scores(build, use, use.attribute("targets", 1))[1:],
        shape=lambda call: [row_count(call), call.attribute("targets", 1)],
        types=(ElementType.FLOAT,),
    ),
    Operator(
        "ai.onnx.ml::LinearClassifier",
        bind=_classifier,
        expand=_classifier_expansion,
        many=True,
        shapes=classifier_shapes,
        types=classifier_types,
    ),
)
