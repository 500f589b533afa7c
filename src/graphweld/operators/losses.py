"""Classification losses."""

from typing import Any

import numpy as np

from graphweld.operators.dtypes import widen
from graphweld.operators.normalization import log_softmax
from graphweld.operators.op import Op
from graphweld.operators.registry import Compute, choice, implements


@implements("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss", many=True)
def _loss(op: Op) -> Compute:
    reduction, ignored = choice(op, "reduction", "mean", "sum", "none"), op.attributes.get("ignore_index")

    def run(scores: np.ndarray, labels: np.ndarray, class_weights: Any = None) -> list[np.ndarray]:
        if scores.ndim < 2 or labels.shape != scores.shape[:1] + scores.shape[2:]:
            raise ValueError(f"labels of shape {labels.shape} do not fit scores of shape {scores.shape}")
        logs = log_softmax(widen(scores), 1) if op.type == "SoftmaxCrossEntropyLoss" else widen(scores)
        counted = np.full(labels.shape, True) if ignored is None else labels != ignored
        labels = np.where(counted, labels, 0)
        weights = counted if class_weights is None else counted * widen(class_weights)[labels]
        loss = np.where(counted, -np.take_along_axis(logs, labels[:, None], 1)[:, 0] * weights, 0)
        if reduction != "none":
            loss = loss.sum() / (weights.sum() if reduction == "mean" else 1)
        return [loss.astype(scores.dtype), logs.astype(scores.dtype, copy=False)]

    return run
