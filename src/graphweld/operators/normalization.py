"""Softmax and the normalizations."""

import math
from typing import Any

import numpy as np

from graphweld.operators.axes import along, normalize_axes, normalize_axis
from graphweld.operators.dtypes import dtype_of, widen, widened
from graphweld.operators.movement import pad
from graphweld.operators.op import Op
from graphweld.operators.reductions import Axes, mean
from graphweld.operators.registry import Compute, implements, required

_EPSILON = float(np.float32(1e-5))


def _shifted(x: np.ndarray, axis: int) -> np.ndarray:
    return x - x.max(axis, keepdims=True, initial=-np.inf)


def softmax(x: np.ndarray, axis: int) -> np.ndarray:
    powers = _shifted(x, axis)
    np.exp(powers, out=powers)
    powers /= powers.sum(axis, keepdims=True)
    return powers


def log_softmax(x: np.ndarray, axis: int) -> np.ndarray:
    shifted = _shifted(x, axis)
    # The peak's own term, which is 1, stays out of the sum, or it would round away the others.
    at_peak = shifted == 0
    others = np.where(at_peak, 0, np.exp(shifted)).sum(axis, keepdims=True)
    return shifted - np.log1p(others + (at_peak.sum(axis, x.dtype, keepdims=True) - 1))


def _hardmax(x: np.ndarray, axis: int) -> np.ndarray:
    return along(np.arange(x.shape[axis]), axis, x.ndim) == x.argmax(axis, keepdims=True) if x.size else x


@implements("Softmax", "LogSoftmax", "Hardmax")
def _softmax(op: Op) -> Compute:
    compute = {"Softmax": softmax, "LogSoftmax": log_softmax, "Hardmax": _hardmax}[op.type]

    def run(x: np.ndarray) -> np.ndarray:
        if op.opset >= 13:
            return compute(x, normalize_axis(op.attributes.get("axis", -1), x.ndim))
        # Until opset 13, all the axes from `axis` on count as one.
        axis = normalize_axis(op.attributes.get("axis", 1), x.ndim)
        return compute(x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:])), 1).reshape(x.shape)

    return widened(run)


def _moments(x: np.ndarray, axes: Axes) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The mean, `x` less the mean, and the variance."""
    center = mean(x, axes)
    centered = x - center
    return center, centered, mean(np.square(centered), axes)


def _standardized(x: np.ndarray, axes: Axes, epsilon: float) -> np.ndarray:
    _, centered, variance = _moments(x, axes)
    return centered / np.sqrt(variance + epsilon)


def _per_channel(vector: np.ndarray, x: np.ndarray) -> np.ndarray:
    channels = x.shape[1] if x.ndim > 1 else 1
    if vector.shape != (channels,):
        raise ValueError(f"a parameter has shape {vector.shape}, but the input has {channels} channels")
    return along(widen(vector), 1, x.ndim) if x.ndim > 1 else widen(vector)


@implements("BatchNormalization", many=True)
def _batch_normalization(op: Op) -> Compute:
    epsilon, momentum = op.attributes.get("epsilon", _EPSILON), op.attributes.get("momentum", 0.9)
    training = op.attributes.get("training_mode", 0) if op.opset >= 14 else op.output_count > 1
    # Until opset 9, each position may have statistics of its own.
    spatial = op.attributes.get("spatial", 1)

    def run(x: np.ndarray, *parameters: np.ndarray) -> list[np.ndarray]:
        scale, bias, center, variance = (
            _per_channel(vector, x) if spatial or vector.ndim == 1 else widen(vector) for vector in parameters
        )
        wide, statistics = widen(x), []
        if training:
            running = center, variance
            center, _, variance = _moments(wide, (0, *range(2, x.ndim)) if spatial else (0,))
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


@implements("InstanceNormalization")
def _instance_normalization(op: Op) -> Compute:
    epsilon = op.attributes.get("epsilon", _EPSILON)

    def run(x: np.ndarray, scale: np.ndarray, bias: np.ndarray) -> np.ndarray:
        if x.ndim < 3:
            raise ValueError(f"the input needs at least one spatial axis, but has shape {x.shape}")
        rows = x.reshape(*x.shape[:2], math.prod(x.shape[2:]))
        return _standardized(rows, (2,), epsilon).reshape(x.shape) * _per_channel(scale, x) + _per_channel(bias, x)

    return widened(run)


@implements("GroupNormalization")
def _group_normalization(op: Op) -> Compute:
    epsilon, groups = op.attributes.get("epsilon", _EPSILON), required(op, "num_groups")

    def run(x: np.ndarray, scale: np.ndarray, bias: np.ndarray) -> np.ndarray:
        if x.ndim < 2 or groups < 1 or x.shape[1] % groups:
            raise ValueError(f"the channels of an input of shape {x.shape} cannot form {groups} groups")
        if op.opset < 21 and scale.size == groups:
            scale, bias = (vector.repeat(x.shape[1] // groups) for vector in (scale, bias))
        rows = x.reshape(len(x), groups, math.prod(x.shape[1:]) // groups)
        return _standardized(rows, (2,), epsilon).reshape(x.shape) * _per_channel(scale, x) + _per_channel(bias, x)

    return widened(run)


def _trailing_axes(op: Op, x: np.ndarray) -> Axes:
    return tuple(range(normalize_axis(op.attributes.get("axis", -1), x.ndim), x.ndim))


@implements("LayerNormalization", many=True)
def _layer_normalization(op: Op) -> Compute:
    epsilon, stash = op.attributes.get("epsilon", _EPSILON), dtype_of(op.attributes.get("stash_type", 1))

    def run(x: np.ndarray, scale: np.ndarray, bias: Any = None) -> list[np.ndarray]:
        center, result, variance = _moments(widen(x), _trailing_axes(op, x))
        inverse = 1 / np.sqrt(variance + epsilon)
        result *= inverse
        result *= widen(scale)
        if bias is not None:
            result += widen(bias)
        return [result.astype(x.dtype, copy=False), center.astype(stash), inverse.astype(stash)]

    return run


@implements("RMSNormalization")
def _rms_normalization(op: Op) -> Compute:
    epsilon = op.attributes.get("epsilon", _EPSILON)

    def run(x: np.ndarray, scale: np.ndarray) -> np.ndarray:
        wide = widen(x)
        result = wide / np.sqrt(mean(np.square(wide), _trailing_axes(op, x)) + epsilon)
        result *= widen(scale)
        return result.astype(scale.dtype, copy=False)

    return run


@implements("MeanVarianceNormalization")
def _mean_variance_normalization(op: Op) -> Compute:
    def run(x: np.ndarray) -> np.ndarray:
        axes = normalize_axes(op.attributes.get("axes", (0, 2, 3)) or range(x.ndim), x.ndim)
        _, centered, variance = _moments(x, axes)
        return centered / (np.sqrt(variance) + op.attributes.get("epsilon", 1e-9))

    return widened(run)


@implements("LpNormalization")
def _lp_normalization(op: Op) -> Compute:
    power = op.attributes.get("p", 2)
    if power not in (1, 2):
        raise ValueError(f"p is {power}, but must be 1 or 2")

    def run(x: np.ndarray) -> np.ndarray:
        norm = np.linalg.norm(x, power, normalize_axis(op.attributes.get("axis", -1), x.ndim), keepdims=True)
        return np.divide(x, norm, out=np.zeros(x.shape, x.dtype), where=norm != 0)

    return widened(run)


@implements("LRN")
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
