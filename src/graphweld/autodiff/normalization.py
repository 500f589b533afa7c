"""Gradients of Softmax and the normalizations."""

from collections.abc import Sequence

from graphweld.autodiff.rules import Step, product, rule, total, unbroadcast
from graphweld.graph.queries import is_op
from graphweld.operators.terms import Term


@rule("Softmax")
def _softmax(step: Step) -> list[Term]:
    _, y, gradient = step.first()
    # Attention replaces the NaN of a fully masked row with zero, and such a row has no gradient.
    if any(is_op(reader, "IsNaN") for reader in y.value.consumers()):
        y = y.unless(y.apply("IsNaN"))
    elif any(is_op(reader, "Where") for reader in y.value.consumers()):
        y = y.unless(y.apply("IsNaN") & gradient.apply("Equal", 0))
    return [y * (gradient - (gradient * y).sum([step.get("axis", -1)]))]


@rule("LogSoftmax")
def _log_softmax(step: Step) -> list[Term]:
    _, y, gradient = step.first()
    return [gradient - y.apply("Exp") * gradient.sum([step.get("axis", -1)])]


def _standardized(step: Step, x: Term, gradient: Term, axes: Sequence[int], centered: bool = True) -> tuple[Term, Term]:
    """`x` at zero mean and unit variance, and the gradient of `x`, given the gradient of that."""
    if centered:
        x, gradient = x - x.mean(axes), gradient - gradient.mean(axes)
    deviation = ((x * x).mean(axes) + step.get("epsilon", 1e-5)).apply("Sqrt")
    unit = x / deviation
    return unit, (gradient - unit * (gradient * unit).mean(axes)) / deviation


@rule("LayerNormalization", "RMSNormalization")
def _layer_normalization(step: Step) -> list[Term | None]:
    (x, y, gradient), scale, bias = step.first(), step.inputs[1], step.input(2)
    first = step.get("axis", -1)
    axes = range(first, 0) if first < 0 else range(first, x.rank)
    unit, to_input = _standardized(step, x, (gradient * scale).cast(x.dtype), axes, step.op.type != "RMSNormalization")
    to_scale = unbroadcast(gradient * unit.cast(y.dtype), scale, y.value.shape)
    return [to_input, to_scale, bias and unbroadcast(gradient, bias, y.value.shape)]


def _per_channel(vector: Term, x: Term) -> Term:
    return vector.cast(x.dtype).reshape([-1] + [1] * (x.rank - 2))


def _channel_sum(gradient: Term, x: Term, like: Term) -> Term:
    return gradient.sum([0, *range(2, x.rank)], keep=False).cast(like.dtype)


@rule("BatchNormalization")
def _batch_normalization(step: Step) -> list[Term]:
    (x, _, gradient), (scale, bias, center, variance) = step.first(), step.inputs[1:]
    scaled, statistics = gradient * _per_channel(scale, x), []
    if step.get("training_mode", 0):
        unit, to_input = _standardized(step, x, scaled, [0, *range(2, x.rank)])
    else:
        deviation = (_per_channel(variance, x) + step.get("epsilon", 1e-5)).apply("Sqrt")
        unit, to_input = (x - _per_channel(center, x)) / deviation, scaled / deviation
        statistics = [-_channel_sum(to_input, x, center), -_channel_sum(to_input * unit / (2 * deviation), x, variance)]
    return [to_input, _channel_sum(gradient * unit, x, scale), _channel_sum(gradient, x, bias), *statistics]


@rule("InstanceNormalization", "GroupNormalization")
def _group_normalization(step: Step) -> list[Term]:
    (x, _, gradient), (scale, bias) = step.first(), step.inputs[1:]
    batch, channels, *spatial = x.sizes()
    groups = step.get("num_groups", channels)
    # Until opset 21, GroupNormalization has one scale for each group.
    slots = groups if step.op.opset < 21 else channels
    by_slot = x.like([batch, slots, channels // slots * product(spatial)])
    by_group = x.like([batch, groups, channels // groups * product(spatial)])
    gradient = gradient.reshape(by_slot)
    scaled = (gradient * scale.reshape([-1, 1])).reshape(by_group)
    unit, to_input = _standardized(step, x.reshape(by_group), scaled, [2])
    to_scale = (gradient * unit.reshape(by_slot)).sum([0, 2], keep=False)
    return [to_input.reshape(x.shape()), to_scale, gradient.sum([0, 2], keep=False).reshape(bias.shape())]


@rule("MeanVarianceNormalization")
def _mean_variance_normalization(step: Step) -> list[Term]:
    x, y, gradient = step.first()
    axes = step.get("axes", (0, 2, 3)) or range(x.rank)
    centered = x - x.mean(axes)
    deviation = (centered * centered).mean(axes).apply("Sqrt")
    through_deviation = (centered * (gradient * y).mean(axes) / deviation).unless(deviation.equals(0))
    return [(gradient - gradient.mean(axes) - through_deviation) / (deviation + step.get("epsilon", 1e-9))]


@rule("LpNormalization")
def _lp_normalization(step: Step) -> list[Term]:
    (x, y, gradient), axes = step.first(), [step.get("axis", -1)]
    norm, slope = (
        (x.reduce("ReduceL2", axes), y) if step.get("p", 2) == 2 else (x.reduce("ReduceL1", axes), x.apply("Sign"))
    )
    return [((gradient - slope * (gradient * y).sum(axes)) / norm).unless(norm.equals(0))]


def _over_channels(values: Term, x: Term, before: int, after: int) -> Term:
    """For each channel, the sum over those from `before` below it to `after` above."""
    rest, channels = [0] * (x.rank - 2), x.size(1)
    padded = values.apply("Pad", [0, before, *rest, 0, after, *rest])
    return total(padded.apply("Slice", [start], [channels + start], [1]) for start in range(before + after + 1))


@rule("LRN")
def _local_response_normalization(step: Step) -> list[Term]:
    (x, y, gradient), size = step.first(), step.get("size")
    rate, beta, before, after = step.get("alpha", 1e-4) / size, step.get("beta", 0.75), (size - 1) // 2, size // 2
    base = step.get("bias", 1.0) + rate * _over_channels(x * x, x, before, after)
    return [gradient / base**beta - 2 * rate * beta * x * _over_channels(gradient * y / base, x, after, before)]
