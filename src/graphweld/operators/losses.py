"""Classification losses."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from graphweld.operators.dtypes import widen
from graphweld.operators.gradients import total
from graphweld.operators.op import Op
from graphweld.operators.record import Compute, Operator
from graphweld.operators.registry import choice, define
from graphweld.operators.softmax import log_softmax
from graphweld.operators.terms import Term

if TYPE_CHECKING:
    from graphweld.autodiff.backward import Backward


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


def _to_log_probabilities(node: Backward, gradient: Term) -> Term:
    scores, labels, class_weights = node.inputs[0], node.inputs[1], node.input(2)
    weights = scores.full(1, labels.shape())
    if node.get("ignore_index") is not None:
        ignored = labels.equals(node.get("ignore_index"))
        labels, weights = labels.unless(ignored), weights.unless(ignored)
    if class_weights is not None:
        weights = weights * class_weights.apply("Gather", labels)
    if node.get("reduction", "mean") == "mean":
        gradient = gradient / weights.apply("ReduceSum", keepdims=0)
    picked = (-gradient * weights).apply("Unsqueeze", [1])
    return scores.full(0).apply("ScatterElements", labels.apply("Unsqueeze", [1]), picked, axis=1)


def _loss_gradient(node: Backward) -> list[Term]:
    node.refuse_gradient_for(2)
    to_loss, *others = node.gradients
    parts = [to_loss and _to_log_probabilities(node, to_loss), *others]
    gradient = total(part for part in parts if part is not None)
    if node.op.type == "NegativeLogLikelihoodLoss":
        return [gradient]
    return [gradient - node.inputs[0].apply("Softmax", axis=1) * gradient.sum([1])]


define(
    Operator("NegativeLogLikelihoodLoss", bind=_loss, many=True, backward=_loss_gradient),
    Operator("SoftmaxCrossEntropyLoss", bind=_loss, many=True, backward=_loss_gradient),
)
