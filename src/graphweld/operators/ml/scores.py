"""What classifiers and regressors do with their raw scores."""

from __future__ import annotations

import statistics
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from graphweld.operators.dtypes import ElementType
from graphweld.operators.ml.tables import row_count, typed_list
from graphweld.operators.op import Op
from graphweld.operators.registry import choice
from graphweld.operators.special import sigmoid

if TYPE_CHECKING:
    from graphweld.graph.inference.facts import Call
    from graphweld.operators.shapes import PartialShape

# SOFTMAX_ZERO takes a score of at most this size for zero, as ONNX Runtime does.
NEGLIGIBLE = 1e-7


def _softmax(scores: np.ndarray) -> np.ndarray:
    powers = np.exp(scores - scores.max(axis=1, keepdims=True))
    return powers / powers.sum(axis=1, keepdims=True)


def _softmax_of_nonzero(scores: np.ndarray) -> np.ndarray:
    return _softmax(np.where(np.abs(scores) <= NEGLIGIBLE, -np.inf, scores))


def _probit(scores: np.ndarray) -> np.ndarray:
    result = np.select([scores == 0, scores == 1], [-np.inf, np.inf], np.nan)
    inside = (scores > 0) & (scores < 1)
    result[inside] = list(map(statistics.NormalDist().inv_cdf, scores[inside].tolist()))
    return result


# In the order of the numbers that TreeEnsemble gives them.
TRANSFORMS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "NONE": lambda scores: scores,
    "SOFTMAX": _softmax,
    "LOGISTIC": sigmoid,
    "SOFTMAX_ZERO": _softmax_of_nonzero,
    "PROBIT": _probit,
}


def transform_of(op: Op) -> str:
    return choice(op, "post_transform", *TRANSFORMS)


def transformed(scores: np.ndarray, transform: str) -> np.ndarray:
    return TRANSFORMS[transform](scores).astype(np.float32, copy=False)


def takes_margins(transform: str) -> bool:
    return transform not in ("NONE", "PROBIT")


def both_classes(positive: np.ndarray, is_margin: bool) -> np.ndarray:
    """Given a column with the second class's margin or probability, put the first class's beside it."""
    return np.concatenate([-positive if is_margin else 1 - positive, positive], axis=1)


def labels_of(op: Op) -> np.ndarray:
    labels = typed_list(op, "classlabels")
    if not labels.size:
        raise ValueError("it has no class labels")
    return labels


def classifier_types(call: Call) -> tuple[ElementType, ElementType]:
    return ElementType.STRING if call.attribute("classlabels_strings") else ElementType.INT64, ElementType.FLOAT


def classifier_shapes(call: Call) -> list[PartialShape]:
    return [[row_count(call)], [row_count(call), len(labels_of(call.op))]]
