"""The three tree ensemble operators."""

import numpy as np

from graphweld.operators.dtypes import ElementType
from graphweld.operators.ml.forest import read_branches_and_leaves, read_node_lists
from graphweld.operators.ml.scores import (
    TRANSFORMS,
    both_classes,
    classifier_shapes,
    classifier_types,
    labels_of,
    takes_margins,
    transform_of,
    transformed,
)
from graphweld.operators.ml.tables import check_range, reals, row_count
from graphweld.operators.ml.traversal import AGGREGATES, Traversal
from graphweld.operators.op import Op
from graphweld.operators.record import Compute, Operator
from graphweld.operators.registry import choice, define, required


def _base_values(op: Op, *sizes: int) -> np.ndarray:
    values = reals(op, "base_values")
    if values.size not in (0, *sizes):
        raise ValueError(f"base_values must have {sizes[0]} entries, but has {values.size}")
    return values if values.size else np.zeros(1)


def _regressor(op: Op) -> Compute:
    count, transform = required(op, "n_targets"), transform_of(op)
    aggregate = choice(op, "aggregate_function", "SUM", "AVERAGE", "MIN", "MAX")
    score, base = Traversal(read_node_lists(op, "target", count), aggregate), _base_values(op, count)
    return lambda x: transformed(score(x) + base, transform)


def _classifier(op: Op) -> Compute:
    labels, transform = labels_of(op), transform_of(op)
    forest = read_node_lists(op, "class", len(labels))
    score, base = Traversal(forest, "SUM"), _base_values(op, len(labels), 1 if len(labels) == 2 else 0)
    # Converters give a binary classifier weights for one class only. Whatever its id, they speak for the second.
    weighted = np.flatnonzero(np.bincount(forest.targets.ravel())[: len(labels)]).tolist()
    is_binary = len(labels) == 2 and len(weighted) == 1
    is_margin = takes_margins(transform) or bool((forest.weights < 0).any())
    if base.size < len(labels) and not (is_binary and weighted == [0]):
        base = np.pad(base, (0, len(labels) - 1))

    def run(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        exact = score(x) + base
        # Rounding restores the ties that the weights lost when they were rounded, as when votes split evenly.
        scores = exact.astype(np.float32)
        if not is_binary:
            return labels[scores.argmax(axis=1)], transformed(exact, transform)
        chosen = scores[:, weighted[0]] > (0 if is_margin else 0.5)
        if base.size == 1:
            exact = both_classes(exact[:, :1], is_margin)
        return labels[chosen.astype(np.intp)], transformed(exact, transform)

    return run


def _ensemble(op: Op) -> Compute:
    def named(name: str, default: int, names: tuple[str, ...]) -> str:
        number = op.attributes.get(name, default)
        check_range(name, np.array([number]), len(names))
        return names[number]

    score = Traversal(read_branches_and_leaves(op), named("aggregate_function", 1, AGGREGATES))
    transform = TRANSFORMS[named("post_transform", 0, tuple(TRANSFORMS))]
    return lambda x: transform(score(x)).astype(x.dtype)


define(
    Operator(
        "ai.onnx.ml::TreeEnsemble", bind=_ensemble, shape=lambda call: [row_count(call), call.attribute("n_targets")]
    ),
    Operator(
        "ai.onnx.ml::TreeEnsembleRegressor",
        bind=_regressor,
        shape=lambda call: [row_count(call), call.attribute("n_targets")],
        types=(ElementType.FLOAT,),
    ),
    Operator(
        "ai.onnx.ml::TreeEnsembleClassifier",
        bind=_classifier,
        many=True,
        shapes=classifier_shapes,
        types=classifier_types,
    ),
)
