"""Gradients of classification losses."""

from graphweld.autodiff.rules import Step, rule, total
from graphweld.operators.terms import Term


def _to_log_probabilities(step: Step, gradient: Term) -> Term:
    scores, labels, class_weights = step.inputs[0], step.inputs[1], step.input(2)
    weights = scores.full(1, labels.shape())
    if step.get("ignore_index") is not None:
        ignored = labels.equals(step.get("ignore_index"))
        labels, weights = labels.unless(ignored), weights.unless(ignored)
    if class_weights is not None:
        weights = weights * class_weights.apply("Gather", labels)
    if step.get("reduction", "mean") == "mean":
        gradient = gradient / weights.apply("ReduceSum", keepdims=0)
    picked = (-gradient * weights).apply("Unsqueeze", [1])
    return scores.full(0).apply("ScatterElements", labels.apply("Unsqueeze", [1]), picked, axis=1)


@rule("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss")
def _loss(step: Step) -> list[Term]:
    step.refuse_gradient_for(2)
    to_loss, *others = step.gradients
    parts = [to_loss and _to_log_probabilities(step, to_loss), *others]
    gradient = total(part for part in parts if part is not None)
    if step.op.type == "NegativeLogLikelihoodLoss":
        return [gradient]
    return [gradient - step.inputs[0].apply("Softmax", axis=1) * gradient.sum([1])]
