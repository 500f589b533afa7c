"""Evaluates a forest in NumPy, one level of all trees and many rows at a time."""

import numpy as np

from graphweld.operators.ml.forest import EQUAL, GREATER, LESS, MEMBER, MISSING, Forest
from graphweld.operators.ml.tables import as_rows, in_blocks

AGGREGATES = ("AVERAGE", "SUM", "MIN", "MAX")  # in the order of the numbers that TreeEnsemble gives them
_COMPARISONS = {
    LESS: np.less,
    LESS | EQUAL: np.less_equal,
    GREATER: np.greater,
    GREATER | EQUAL: np.greater_equal,
}


class Traversal:
    """Called with a table, it gives each row's score for each target, in float64."""

    def __init__(self, forest: Forest, aggregate: str) -> None:
        self._forest, self._aggregate = forest, aggregate
        self._branches, self._feature_count = len(forest.features), forest.feature_count
        # A leaf leads to itself, so that finished walks need not be taken out at every level.
        leaves = np.arange(self._branches, self._branches + len(forest.targets))
        self._children = np.concatenate([forest.children.ravel(), leaves.repeat(2)])
        self._features, self._thresholds, self._outcomes = (
            np.pad(array, (0, len(leaves))) for array in (forest.features, forest.thresholds, forest.outcomes)
        )
        kinds = np.flatnonzero(np.bincount(forest.outcomes & ~np.uint8(MISSING))).tolist()
        self._compare = _COMPARISONS.get(kinds[0]) if len(kinds) == 1 else None
        self._values, places = np.unique(forest.member_values, return_inverse=True)
        self._members = np.sort(forest.member_branches * len(self._values) + places)
        # Whether every leaf has a weight for each of the first targets, in order.
        self._is_dense = bool((forest.targets == np.arange(forest.targets.shape[1])).all())

    def __call__(self, x: np.ndarray) -> np.ndarray:
        rows = as_rows(x)
        if rows.shape[1] < self._feature_count:
            raise ValueError(f"its trees read {self._feature_count} features, but its input has {rows.shape[1]}")
        dtype = np.float64 if np.float64 in (rows.dtype, self._thresholds.dtype) else np.float32
        return in_blocks(self._scores, np.ascontiguousarray(rows, dtype), len(self._forest.roots))

    def _scores(self, rows: np.ndarray) -> np.ndarray:
        forest, leaves = self._forest, self._leaves(rows)
        weights, columns = forest.weights.take(leaves, axis=0), forest.target_count + 1
        scores = np.zeros((len(rows), columns))  # the last column takes the padding
        if self._is_dense and self._aggregate in ("SUM", "AVERAGE"):
            scores[:, : weights.shape[2]] = weights.sum(axis=0)
        else:
            places = (forest.targets.take(leaves, axis=0) + columns * np.arange(len(rows))[:, None]).ravel()
            if self._aggregate in ("MIN", "MAX"):
                scores.flat[places] = weights.ravel()  # any one will do to start from, and a target with none stays 0
            combine = {"MIN": np.minimum, "MAX": np.maximum}.get(self._aggregate, np.add)
            combine.at(scores.ravel(), places, weights.ravel())
        return scores[:, :-1] / len(forest.roots) if self._aggregate == "AVERAGE" else scores[:, :-1]

    def _leaves(self, rows: np.ndarray) -> np.ndarray:
        """The leaf that each tree gives each row, as [trees, rows]."""
        roots, table, has_missing = self._forest.roots, rows.ravel(), bool(np.isnan(rows).any())
        result = nodes = roots.repeat(len(rows))
        starts = np.tile(np.arange(len(rows)) * rows.shape[1], len(roots))
        walks = np.arange(len(nodes))
        while count := np.count_nonzero(going := nodes < self._branches):
            if 2 * count < len(nodes):
                result[walks] = nodes
                kept = np.flatnonzero(going)
                nodes, starts, walks = nodes.take(kept), starts.take(kept), walks.take(kept)
            values = table.take(starts + self._features.take(nodes))
            nodes = self._children.take(2 * nodes + self._holds(nodes, values, has_missing))
        result[walks] = nodes
        return result.reshape(len(roots), len(rows)) - self._branches

    def _holds(self, nodes: np.ndarray, values: np.ndarray, has_missing: bool) -> np.ndarray:
        thresholds = self._thresholds.take(nodes)
        if self._compare is not None and not has_missing:
            return self._compare(values, thresholds)
        tests = {LESS: values < thresholds, EQUAL: values == thresholds, GREATER: values > thresholds}
        if has_missing:
            tests[MISSING] = np.isnan(values)
        if self._members.size:
            places = np.searchsorted(self._values, values).clip(max=len(self._values) - 1)
            keys = nodes * len(self._values) + places
            found = self._members.take(np.searchsorted(self._members, keys), mode="clip")
            tests[MEMBER] = (found == keys) & (self._values.take(places) == values)
        outcomes = sum(test * np.uint8(outcome) for outcome, test in tests.items())
        return (outcomes & self._outcomes.take(nodes)) != 0
