"""Support vector machines, in libsvm's layout."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from graphweld.operators.dtypes import ElementType
from graphweld.operators.ml.linear import affine
from graphweld.operators.ml.scores import (
    both_classes,
    classifier_types,
    labels_of,
    transform_of,
    transformed,
)
from graphweld.operators.ml.tables import as_rows, in_blocks, integers, reals, row_count
from graphweld.operators.op import Op
from graphweld.operators.record import Compute, Operator
from graphweld.operators.registry import choice, define
from graphweld.operators.special import sigmoid

if TYPE_CHECKING:
    from graphweld.graph.inference.facts import Call
    from graphweld.operators.shapes import PartialShape

# libsvm's constants. It stops well short of convergence, so its probabilities depend on them.
_LEAST_PROBABILITY = 1e-7
_COUPLING_TOLERANCE = 0.005
_MOST_SWEEPS = 100


def _sized(op: Op, name: str, size: int) -> np.ndarray:
    values = reals(op, name).astype(np.float64)
    if values.size != size:
        raise ValueError(f"{name} must have {size} entries, but has {values.size}")
    return values


def _over_kernel(op: Op, count: int, combine: Callable[[np.ndarray], np.ndarray]) -> Callable[[np.ndarray], np.ndarray]:
    """Return the function that applies `combine` to the kernel's values for each row and each of `count` vectors."""
    kind, flat = choice(op, "kernel_type", "LINEAR", "POLY", "RBF", "SIGMOID"), reals(op, "support_vectors")
    if not flat.size or flat.size % count:
        raise ValueError(f"the {flat.size} entries of support_vectors do not make {count} vectors")
    gamma, offset, degree = _sized(op, "kernel_params", 3) if op.attributes.get("kernel_params") else (0.0, 0.0, 0.0)
    vectors = flat.reshape(count, -1).astype(np.float64)
    # Distances come from products, which lose digits to cancellation unless the data lie about the origin.
    center = vectors.mean(axis=0) if kind == "RBF" else np.zeros(vectors.shape[1])
    vectors -= center
    squares = np.square(vectors).sum(axis=1)

    def block(rows: np.ndarray) -> np.ndarray:
        rows = rows - center
        products = rows @ vectors.T
        if kind == "RBF":
            distances = np.square(rows).sum(axis=1, keepdims=True) + squares - 2 * products
            distances[np.isinf(rows).any(axis=1) & ~np.isnan(rows).any(axis=1)] = np.inf
            return combine(np.exp(-gamma * distances))
        if kind == "LINEAR":
            return combine(products)
        products = gamma * products + offset
        return combine(products**degree if kind == "POLY" else np.tanh(products))

    return lambda x: in_blocks(block, as_rows(x, vectors.shape[1]), count)


def _regressor(op: Op) -> Compute:
    count, transform, bias = op.attributes.get("n_supports", 0), transform_of(op), _sized(op, "rho", 1)
    if count > 0:
        weights = _sized(op, "coefficients", count)[:, None]
        score = _over_kernel(op, count, lambda kernel: kernel @ weights + bias)
    else:
        score = affine(reals(op, "coefficients"), bias, 1)
    if op.attributes.get("one_class"):
        return lambda x: np.where(score(x) > 0, np.float32(1), np.float32(-1))
    return lambda x: transformed(score(x), transform)


def _classifier(op: Op) -> Compute:
    labels, counts, transform = labels_of(op), integers(op, "vectors_per_class"), transform_of(op)
    classes, total = len(labels), int(counts.sum())
    if not counts.any():
        score = affine(reals(op, "coefficients"), reals(op, "rho")[:1], classes)
        return lambda x: (labels[(scores := score(x)).argmax(axis=1)], transformed(scores, transform))
    if len(counts) != classes or counts.min() < 0 or classes < 2:
        raise ValueError(f"vectors_per_class does not fit its {classes} classes")
    first, second = np.triu_indices(classes, 1)
    bias = _sized(op, "rho", len(first))
    weights = _sized(op, "coefficients", (classes - 1) * total).reshape(-1, total).T
    spans = [slice(*ends) for ends in itertools.pairwise([0, *counts.cumsum()])]
    platt = [_sized(op, name, len(first)) for name in ("prob_a", "prob_b")] if op.attributes.get("prob_a") else None

    def margins_of(kernel: np.ndarray) -> np.ndarray:
        # A class's vectors have a weight for its contest with each other class.
        parts = np.stack([kernel[:, span] @ weights[span] for span in spans], axis=1)
        return parts[:, first, second - 1] + parts[:, second, first] + bias

    def probabilities_of(margins: np.ndarray) -> np.ndarray:
        assert platt is not None
        wins = np.clip(sigmoid(-(margins * platt[0] + platt[1])), _LEAST_PROBABILITY, 1 - _LEAST_PROBABILITY)
        pairwise = np.zeros((len(margins), classes, classes))
        pairwise[:, first, second], pairwise[:, second, first] = wins, 1 - wins
        return _couple(pairwise)

    decide = _over_kernel(op, total, margins_of)

    def run(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        scores = margins = decide(x)
        winners = np.where(margins > 0, first, second) + classes * np.arange(len(margins))[:, None]
        votes = np.bincount(winners.ravel(), minlength=len(margins) * classes).reshape(-1, classes)
        if platt is not None:
            scores = in_blocks(probabilities_of, margins, classes * classes)
        elif classes == 2:
            scores = both_classes(margins, is_margin=True)
        return labels[votes.argmax(axis=1)], transformed(scores, transform)

    return run


def _couple(pairwise: np.ndarray) -> np.ndarray:
    """Class probabilities from `pairwise[row, i, j]`, the probability of i given i or j.

    This is the second method of Wu, Lin and Weng (2004): minimize p'Qp, one coordinate at a time.
    """
    count, classes, _ = pairwise.shape
    form = -pairwise * pairwise.swapaxes(1, 2)
    form[:, range(classes), range(classes)] = np.square(pairwise).sum(axis=1)
    result, unsettled = np.full((count, classes), 1 / classes), np.arange(count)
    for _ in range(_MOST_SWEEPS):
        estimate = result[unsettled]
        slope = np.einsum("nij,nj->ni", form, estimate)
        error = np.abs(slope - np.vecdot(estimate, slope)[:, None]).max(axis=1)
        result[unsettled[np.isnan(error)]] = np.nan
        going = error >= _COUPLING_TOLERANCE / classes
        if not going.any():
            break
        unsettled, form, estimate, slope = unsettled[going], form[going], estimate[going], slope[going]
        for index in range(classes):
            step = ((np.vecdot(estimate, slope) - slope[:, index]) / form[:, index, index])[:, None]
            estimate[:, index] += step[:, 0]
            estimate, slope = estimate / (1 + step), (slope + step * form[:, index]) / (1 + step)
        result[unsettled] = estimate
    return result


def _classifier_shapes(call: Call) -> list[PartialShape]:
    classes = len(labels_of(call.op))
    by_pair = classes > 2 and any(call.attribute("vectors_per_class", ())) and not call.attribute("prob_a")
    return [[row_count(call)], [row_count(call), classes * (classes - 1) // 2 if by_pair else classes]]


define(
    Operator(
        "ai.onnx.ml::SVMRegressor", bind=_regressor, shape=lambda call: [row_count(call), 1], types=(ElementType.FLOAT,)
    ),
    Operator(
        "ai.onnx.ml::SVMClassifier", bind=_classifier, many=True, shapes=_classifier_shapes, types=classifier_types
    ),
)
