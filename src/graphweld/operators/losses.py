"""Classification losses."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from graphweld.operators.dtypes import ElementType, widen
from graphweld.operators.gradients import positions_along, total
from graphweld.operators.op import Op
from graphweld.operators.record import Compute, Operator
from graphweld.operators.registry import choice, define
from graphweld.operators.softmax import log_softmax
from graphweld.operators.terms import Term

if TYPE_CHECKING:
    import onnx_ir as ir

    from graphweld.autodiff.backward import Backward
    from graphweld.graph.building import Builder
    from graphweld.graph.expansion.use import Use

# Whole numbers up to this can be compared as floats, within a fused kernel.
_EXACT_IN_FLOAT = 1 << 24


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


def _weighed(op: Op, scores: Term, labels: Term, class_weights: Term | None) -> tuple[Term, Term, Term | None]:
    """The labels with 0 for those that are ignored, the weight of each, and which of them count."""
    counted = None if (ignored := op.attributes.get("ignore_index")) is None else ~labels.equals(ignored)
    labels = labels if counted is None else labels.where(counted)
    weights = scores.full(1, labels.shape()) if class_weights is None else class_weights.apply("Gather", labels)
    return labels, weights if counted is None else weights.where(counted), counted


def _loss_expansion(build: Builder, use: Use) -> list[ir.Value] | None:
    scores, labels, class_weights = build.term(use[0]), build.term(use[1]), use.optional(2)
    if scores.dtype != ElementType.FLOAT or scores.rank < 2 or labels.rank != scores.rank - 1:
        return None
    (batch, _, *others), reduction = scores.sizes(), choice(use.op, "reduction", "mean", "sum", "none")
    pairs = zip(labels.sizes(), (batch, *others), strict=True)
    if any(isinstance(given, int) and isinstance(size, int) and given != size for given, size in pairs):
        return None
    logs = scores.apply("LogSoftmax", axis=1) if use.op.type == "SoftmaxCrossEntropyLoss" else scores
    labels, weights, counted = _weighed(use.op, scores, labels, build.term(class_weights) if class_weights else None)
    # The gather refuses too many labels along an axis, and the reshape too few.
    picked = logs.apply("GatherElements", labels.apply("Unsqueeze", [1]), axis=1).reshape([batch, *others])
    loss = -picked * weights
    loss = loss if counted is None else loss.where(counted)
    if reduction != "none":
        loss = loss.apply("ReduceSum", keepdims=0)
    return [(loss / weights.apply("ReduceSum", keepdims=0) if reduction == "mean" else loss).value, logs.value]


def _through_labels(node: Backward, gradient: Term) -> Term:
    """One element-wise pass over the scores, which may be as many as a vocabulary has words."""
    scores = node.inputs[0]
    labels, weights, counted = _weighed(node.op, scores, node.inputs[1].cast(ElementType.INT64), node.input(2))
    if node.get("reduction", "mean") == "mean":
        gradient = gradient / weights.apply("ReduceSum", keepdims=0)
    factors = gradient * weights if counted is None else (gradient * weights).where(counted)
    labels, classes = (labels + scores.size(1)).where(labels < 0, labels), positions_along(scores, 1)
    if isinstance(count := scores.size(1), int) and count <= _EXACT_IN_FLOAT:
        labels, classes = labels.cast(ElementType.FLOAT), classes.cast(ElementType.FLOAT)
    wanted = classes.equals(labels.apply("Unsqueeze", [1]))
    if node.op.type == "NegativeLogLikelihoodLoss":
        return (-factors).apply("Unsqueeze", [1]).where(wanted)
    return (scores.apply("LogSoftmax", axis=1).apply("Exp") - wanted) * factors.apply("Unsqueeze", [1])


def _loss_gradient(node: Backward) -> list[Term]:
    node.refuse_gradient_for(2)
    to_loss, to_logs = [*node.gradients, None][:2]
    parts = [] if to_loss is None else [_through_labels(node, to_loss)]
    if to_logs is not None:
        parts.append(to_logs - node.outputs[1].apply("Exp") * to_logs.sum([1]))
    return [total(parts)]


define(
    Operator("NegativeLogLikelihoodLoss", bind=_loss, many=True, backward=_loss_gradient, expand=_loss_expansion),
    Operator("SoftmaxCrossEntropyLoss", bind=_loss, many=True, backward=_loss_gradient, expand=_loss_expansion),
)
