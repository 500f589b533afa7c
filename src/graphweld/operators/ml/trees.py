"""The three tree ensemble operators."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from graphweld.operators.dtypes import ElementType
from graphweld.operators.ml.forest import Forest, read_branches_and_leaves, read_node_lists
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

if TYPE_CHECKING:
    import onnx_ir as ir

    from graphweld.graph.building import Builder
    from graphweld.graph.expansion.use import Use


@dataclass(frozen=True, eq=False)
class Ensemble:
    """What any of the operators computes: a score for each target, plus `base`, and then `transform`."""

    forest: Forest
    aggregate: str
    base: np.ndarray
    transform: str
    labels: np.ndarray | None = None
    decisive: int = -1  # the score that alone chooses between two labels. Without one, the highest wins
    is_margin: bool = False  # that score is compared with 0, and not with 0.5
    is_paired: bool = False  # the first score is the second class's, and the first class's follows from it


def read_ensemble(op: Op) -> Ensemble:
    if op.type == "TreeEnsembleClassifier":
        return _read_classifier(op)
    if op.type == "TreeEnsembleRegressor":
        count, aggregate = required(op, "n_targets"), choice(op, "aggregate_function", "SUM", "AVERAGE", "MIN", "MAX")
        return Ensemble(read_node_lists(op, "target", count), aggregate, _base_values(op, count), transform_of(op))

    def named(name: str, default: int, names: tuple[str, ...]) -> str:
        number = op.attributes.get(name, default)
        check_range(name, np.array([number]), len(names))
        return names[number]

    aggregate, transform = named("aggregate_function", 1, AGGREGATES), named("post_transform", 0, tuple(TRANSFORMS))
    return Ensemble(read_branches_and_leaves(op), aggregate, np.zeros(1), transform)


def _base_values(op: Op, *sizes: int) -> np.ndarray:
    values = reals(op, "base_values")
    if values.size not in (0, *sizes):
        raise ValueError(f"base_values must have {sizes[0]} entries, but has {values.size}")
    return values if values.size else np.zeros(1)


def _read_classifier(op: Op) -> Ensemble:
    labels, transform = labels_of(op), transform_of(op)
    forest, base = read_node_lists(op, "class", len(labels)), _base_values(op, len(labels), int(len(labels) == 2))
    # Converters give a binary classifier weights for one class only. Whatever its id, they speak for the second.
    weighted = np.flatnonzero(np.bincount(forest.targets.ravel())[: len(labels)]).tolist()
    is_binary = len(labels) == 2 and len(weighted) == 1
    is_margin = takes_margins(transform) or bool((forest.weights < 0).any())
    if base.size < len(labels) and not (is_binary and weighted == [0]):
        base = np.pad(base, (0, len(labels) - 1))
    decisive = weighted[0] if is_binary else -1
    return Ensemble(forest, "SUM", base, transform, labels, decisive, is_margin, is_binary and base.size == 1)


def _regressor(op: Op) -> Compute:
    ensemble = read_ensemble(op)
    score, transform = Traversal(ensemble.forest, ensemble.aggregate), TRANSFORMS[ensemble.transform]
    return lambda x: transform(score(x) + ensemble.base).astype(x.dtype if op.type == "TreeEnsemble" else np.float32)


def _classifier(op: Op) -> Compute:
    ensemble, labels = read_ensemble(op), labels_of(op)
    score = Traversal(ensemble.forest, ensemble.aggregate)

    def run(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        exact = score(x) + ensemble.base
        # Rounding restores the ties that the weights lost when they were rounded, as when votes split evenly.
        scores = exact.astype(np.float32)
        if ensemble.decisive < 0:
            return labels[scores.argmax(axis=1)], transformed(exact, ensemble.transform)
        chosen = scores[:, ensemble.decisive] > (0 if ensemble.is_margin else 0.5)
        if ensemble.is_paired:
            exact = both_classes(exact[:, :1], ensemble.is_margin)
        return labels[chosen.astype(np.intp)], transformed(exact, ensemble.transform)

    return run


def _numbered_classes(build: Builder, use: Use) -> list[ir.Value] | None:
    """Native code has no strings, so such labels are looked up afterwards."""
    node = use.outputs[0].producer()
    if node is None or not use.attribute("classlabels_strings") or use.widened:
        return None
    labels = labels_of(use.op)
    numbered = {"classlabels_strings": None, "classlabels_int64s": list(range(len(labels)))}
    chosen, *scores = build.repeat(node, sizes=None, **numbered)
    return [build.op("Gather", labels, chosen), *scores]


define(
    Operator(
        "ai.onnx.ml::TreeEnsemble",
        bind=_regressor,
        shape=lambda call: [row_count(call), call.attribute("n_targets")],
        joins_regions=True,
    ),
    Operator(
        "ai.onnx.ml::TreeEnsembleRegressor",
        bind=_regressor,
        shape=lambda call: [row_count(call), call.attribute("n_targets")],
        types=(ElementType.FLOAT,),
        joins_regions=True,
    ),
    Operator(
        "ai.onnx.ml::TreeEnsembleClassifier",
        bind=_classifier,
        many=True,
        shapes=classifier_shapes,
        types=classifier_types,
        expand=_numbered_classes,
        joins_regions=True,
    ),
)
