"""Normalizations of tensors whose second axis holds channels."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np

from graphweld.operators.axes import along
from graphweld.operators.dtypes import ElementType, widen, widened
from graphweld.operators.expansions import add, centered, unit_rows
from graphweld.operators.gradients import size_product, total
from graphweld.operators.movement import pad
from graphweld.operators.normalization import EPSILON, moments, standardized, standardized_gradient
from graphweld.operators.op import Op
from graphweld.operators.record import Compute, Numerics, Operator
from graphweld.operators.registry import define, required
from graphweld.operators.shapes import PartialShape, same_shape
from graphweld.operators.sizes import product
from graphweld.operators.terms import Term
from graphweld.operators.versions import Feature

if TYPE_CHECKING:
    import onnx_ir as ir

    from graphweld.autodiff.backward import Backward
    from graphweld.graph.building import Builder
    from graphweld.graph.expansion.use import Use
    from graphweld.graph.inference.facts import Call
    from graphweld.kernels.formulas.elements import Element, Translation


def _per_channel(vector: np.ndarray, x: np.ndarray) -> np.ndarray:
    channels = x.shape[1] if x.ndim > 1 else 1
    if vector.shape != (channels,):
        raise ValueError(f"a parameter has shape {vector.shape}, but the input has {channels} channels")
    return along(widen(vector), 1, x.ndim) if x.ndim > 1 else widen(vector)


def _per_channel_term(vector: Term, x: Term) -> Term:
    return vector.cast(x.dtype).reshape([-1] + [1] * (x.rank - 2))


def _batch_normalization(op: Op) -> Compute:
    epsilon, momentum = op.attributes.get("epsilon", EPSILON), op.attributes.get("momentum", 0.9)
    training = op.attributes.get("training_mode", 0)
    # Until opset 9, each position may have statistics of its own.
    spatial = op.attributes.get("spatial", 1)

    def run(x: np.ndarray, *parameters: np.ndarray) -> list[np.ndarray]:
        scale, bias, center, variance = (
            _per_channel(vector, x) if spatial or vector.ndim == 1 else widen(vector) for vector in parameters
        )
        wide, statistics = widen(x), []
        if training:
            running = center, variance
            center, _, variance = moments(wide, (0, *range(2, x.ndim)) if spatial else (0,))
            updated = [
                old * momentum + new * (1 - momentum) for old, new in zip(running, (center, variance), strict=True)
            ]
            like = parameters[2]
            statistics = [part.reshape(like.shape).astype(like.dtype) for part in (*updated, center, variance)]
        result = wide - center
        result *= scale / np.sqrt(variance + epsilon)
        result += bias
        return [result.astype(x.dtype, copy=False), *statistics]

    return run


def _batch_normalization_shape(call: Call) -> list[PartialShape | None]:
    return [call.shape(), *[call.fact(3).shape] * 4]


def _statistics(x: Term, center: Term, variance: Term, is_training: bool) -> tuple[Term, Term, Term]:
    """The mean, `x` less the mean, and the variance. The expansion and the gradient share these nodes."""
    axes = [0, *range(2, x.rank)]
    center = x.mean(axes) if is_training else _per_channel_term(center, x)
    distance = x - center
    return center, distance, (distance * distance).mean(axes) if is_training else _per_channel_term(variance, x)


def _batch_normalization_expansion(build: Builder, use: Use) -> list[ir.Value] | None:
    """With constant parameters and outside training, it has a formula and can be folded."""
    is_training = bool(use.attribute("training_mode", 0))
    if not is_training and all(build.array_of(use[position]) is not None for position in range(1, 5)):
        return None
    x, scale, bias, *running = (build.term(use[position]) for position in range(5))
    fits = x.rank >= 2 and all(vector.dims == (x.dims or ())[1:2] for vector in (scale, bias, *running))
    if not fits or not use.attribute("spatial", 1) or not build.allows(Feature.EMPTY_RESHAPE):
        return None
    center, distance, variance = _statistics(x, running[0], running[1], is_training)
    factor = _per_channel_term(scale, x) / (variance + use.attribute("epsilon", EPSILON)).apply("Sqrt")
    momentum, batch = use.attribute("momentum", 0.9), [part.reshape([-1]) for part in (center, variance)]
    updated = [old * momentum + new.cast(old.dtype) * (1 - momentum) for old, new in zip(running, batch, strict=True)]
    return [term.value for term in (distance * factor + _per_channel_term(bias, x), *updated)]


def _batch_normalization_gradient(node: Backward) -> list[Term]:
    """Two sums over the large tensors serve all the gradients."""
    (x, _, gradient), (scale, bias, *running) = node.first(), node.inputs[1:]
    is_training, axes = bool(node.get("training_mode", 0)), [0, *range(2, x.rank)]
    _, distance, variance = _statistics(x, running[0], running[1], is_training)
    variance = variance + node.get("epsilon", EPSILON)
    factor = _per_channel_term(scale, x) / variance.apply("Sqrt")
    plain, weighted = gradient.sum(axes), (gradient * distance).sum(axes)
    vectors = [weighted / variance.apply("Sqrt"), plain]
    if is_training:
        count = x.like([size_product(map(x.size, axes))]).cast(x.dtype)
        gradient = gradient - plain / count - distance * (weighted / (variance * count))
    else:
        vectors += [-plain * factor, -weighted * factor / (2 * variance)]
    pairs = zip(vectors, (scale, bias, *running), strict=False)
    return [gradient * factor, *(vector.reshape([-1]).cast(like.dtype) for vector, like in pairs)]


def _batch_normalization_formula(node: Translation) -> Element:
    arrays = [node.constant(position) for position in range(1, 5)]
    if any(array is None for array in arrays) or node.get("training_mode"):
        raise node.refusal("has statistics that are not constants")
    gain, shift, center, variance = (node.along(np.asarray(array, np.float64), 1) for array in arrays)
    with np.errstate(all="ignore"):
        gain = gain / np.sqrt(variance + node.get("epsilon", 1e-5))
    middle, factor, addend = (node.array(array.astype(np.float32)) for array in (center, gain, shift))
    return (node.read(0) - middle).emit("MulAdd", factor, addend)


define(
    Operator(
        "BatchNormalization",
        bind=_batch_normalization,
        many=True,
        shapes=_batch_normalization_shape,
        types=(0, 3),
        backward=_batch_normalization_gradient,
        expand=_batch_normalization_expansion,
        translate=_batch_normalization_formula,
    )
)


def _instance_normalization(op: Op) -> Compute:
    epsilon = op.attributes.get("epsilon", EPSILON)

    def run(x: np.ndarray, scale: np.ndarray, bias: np.ndarray) -> np.ndarray:
        if x.ndim < 3:
            raise ValueError(f"the input needs at least one spatial axis, but has shape {x.shape}")
        rows = x.reshape(*x.shape[:2], math.prod(x.shape[2:]))
        return standardized(rows, (2,), epsilon).reshape(x.shape) * _per_channel(scale, x) + _per_channel(bias, x)

    return widened(run)


def _group_normalization(op: Op) -> Compute:
    epsilon, groups = op.attributes.get("epsilon", EPSILON), required(op, "num_groups")

    def run(x: np.ndarray, scale: np.ndarray, bias: np.ndarray) -> np.ndarray:
        if x.ndim < 2 or groups < 1 or x.shape[1] % groups:
            raise ValueError(f"the channels of an input of shape {x.shape} cannot form {groups} groups")
        if op.attributes.get("scale_per_group") and scale.size == groups:
            scale, bias = (vector.repeat(x.shape[1] // groups) for vector in (scale, bias))
        rows = x.reshape(len(x), groups, math.prod(x.shape[1:]) // groups)
        return standardized(rows, (2,), epsilon).reshape(x.shape) * _per_channel(scale, x) + _per_channel(bias, x)

    return widened(run)


def _group_normalization_gradient(node: Backward) -> list[Term]:
    (x, _, gradient), (scale, bias) = node.first(), node.inputs[1:]
    batch, channels, *spatial = x.sizes()
    groups = node.get("num_groups", channels)
    # Until opset 21, GroupNormalization has one scale for each group.
    slots = groups if node.get("scale_per_group") else channels
    by_slot = x.like([batch, slots, channels // slots * size_product(spatial)])
    by_group = x.like([batch, groups, channels // groups * size_product(spatial)])
    gradient = gradient.reshape(by_slot)
    scaled = (gradient * scale.reshape([-1, 1])).reshape(by_group)
    unit, to_input = standardized_gradient(node, x.reshape(by_group), scaled, [2])
    to_scale = (gradient * unit.reshape(by_slot)).sum([0, 2], keep=False)
    return [to_input.reshape(x.shape()), to_scale, gradient.sum([0, 2], keep=False).reshape(bias.shape())]


def _group_normalization_expansion(build: Builder, use: Use) -> list[ir.Value] | None:
    shape, channels = build.shape(use[0]), build.fixed_size(use[0], 1)
    groups, scales = use.attribute("num_groups", channels), build.fixed_size(use[1], 0)
    if build.dtype(use[0]) != ElementType.FLOAT or channels % groups or scales not in (channels, groups):
        return None
    rows = build.reshape(use[0], [shape[0], groups, product(shape[2:]) * (channels // groups)])
    result = unit_rows(centered(build.term(rows), [-1]), [-1], use.attribute("epsilon", 1e-5)).value
    # With a scale for each row, as in instance normalization and in operator set 18, one pass does it all.
    if scales != groups:
        result = build.reshape(result, shape)
    scale, bias = (build.reshape(use[index], [scales, *[1] * (len(build.shape(result)) - 2)]) for index in (1, 2))
    result = add(build, build.op("Mul", result, scale), bias)
    return [build.reshape(result, shape) if scales == groups else result]


define(
    Operator(
        "InstanceNormalization",
        bind=_instance_normalization,
        shape=same_shape,
        backward=_group_normalization_gradient,
        expand=_group_normalization_expansion,
    ),
    Operator(
        "GroupNormalization",
        bind=_group_normalization,
        shape=same_shape,
        backward=_group_normalization_gradient,
        expand=_group_normalization_expansion,
    ),
)


def _local_response_normalization(op: Op) -> Compute:
    size = required(op, "size")
    alpha, beta = op.attributes.get("alpha", 1e-4), op.attributes.get("beta", 0.75)
    if size < 1:
        raise ValueError(f"size is {size}, but must be at least 1")

    def run(x: np.ndarray) -> np.ndarray:
        squares = pad(np.square(x), [(0, 0), ((size - 1) // 2, size // 2)] + [(0, 0)] * (x.ndim - 2))
        total = sum(squares[:, start : start + x.shape[1]] for start in range(size))
        return x / (op.attributes.get("bias", 1.0) + alpha / size * total) ** beta

    return widened(run)


def _over_channels(values: Term, x: Term, before: int, after: int) -> Term:
    """For each channel, the sum over those from `before` below it to `after` above."""
    rest, channels = [0] * (x.rank - 2), x.size(1)
    padded = values.apply("Pad", [0, before, *rest, 0, after, *rest])
    return total(padded.apply("Slice", [start], [channels + start], [1]) for start in range(before + after + 1))


def _local_response_normalization_gradient(node: Backward) -> list[Term]:
    (x, y, gradient), size = node.first(), node.get("size")
    rate, beta, before, after = node.get("alpha", 1e-4) / size, node.get("beta", 0.75), (size - 1) // 2, size // 2
    base = node.get("bias", 1.0) + rate * _over_channels(x * x, x, before, after)
    return [gradient / base**beta - 2 * rate * beta * x * _over_channels(gradient * y / base, x, after, before)]


define(
    Operator(
        "LRN",
        bind=_local_response_normalization,
        shape=same_shape,
        backward=_local_response_normalization_gradient,
        numerics=Numerics.STEADY,
    )
)
