"""Linear models."""

from collections.abc import Callable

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
from graphweld.operators.ml.tables import as_rows, reals, row_count
from graphweld.operators.op import Op
from graphweld.operators.record import Compute, Operator
from graphweld.operators.registry import define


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


define(
    Operator(
        "ai.onnx.ml::LinearRegressor",
        bind=_regressor,
        shape=lambda call: [row_count(call), call.attribute("targets", 1)],
        types=(ElementType.FLOAT,),
    ),
    Operator(
        "ai.onnx.ml::LinearClassifier", bind=_classifier, many=True, shapes=classifier_shapes, types=classifier_types
    ),
)
