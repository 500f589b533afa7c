"""Pooling over windows and over whole images."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from graphweld.operators.axes import integers
from graphweld.operators.convolution import window_counts
from graphweld.operators.covers import Cover, cover_of, padded_by
from graphweld.operators.dtypes import ElementType, limits, widen, widened
from graphweld.operators.gradients import added_at
from graphweld.operators.op import Op
from graphweld.operators.record import Compute, Numerics, Operator
from graphweld.operators.reductions import extreme_gradient, mean, mean_gradient, reduction_gradient
from graphweld.operators.registry import define, required
from graphweld.operators.shapes import PartialShape
from graphweld.operators.taps import padded, taps
from graphweld.operators.terms import Term
from graphweld.operators.windows import Window, resolve_transposed_window, resolve_window

if TYPE_CHECKING:
    from graphweld.autodiff.backward import Backward
    from graphweld.graph.inference.facts import Call


def _window(op: Op, x: np.ndarray) -> Window:
    return resolve_window(op.attributes, x.shape[2:], required(op, "kernel_shape"))


def _pooled(x: np.ndarray, window: Window, combine: np.ufunc, fill: Any) -> np.ndarray:
    """Reduce each window, one axis after the other, which takes the sum and not the product of the kernel's sizes."""
    x = padded(x, window, fill)
    for axis, size in enumerate(window.kernel):
        before, count = (slice(None),) * (axis + 2), window.output_shape[axis]
        stride, dilation = window.strides[axis], window.dilations[axis]
        parts = [x[(*before, slice(tap * dilation, tap * dilation + count * stride, stride))] for tap in range(size)]
        x = parts[0].copy()
        for part in parts[1:]:
            combine(x, part, out=x)
    return x


def _positions(window: Window, axis: int) -> np.ndarray:
    """Where each (window, tap) lies on an axis of the unpadded input."""
    starts = np.arange(window.output_shape[axis]) * window.strides[axis] - window.pads_begin[axis]
    return starts[:, None] + np.arange(window.kernel[axis]) * window.dilations[axis]


def _places_of(peaks: np.ndarray, x: np.ndarray, window: Window, column_major: bool) -> np.ndarray:
    """The flat position in `x` of the first element of each window that equals its peak."""
    area = math.prod(x.shape[2:])
    places = padded(np.arange(area).reshape(x.shape[2:], order="F" if column_major else "C"), window, -1)
    x, found = padded(x, window), np.zeros(peaks.shape, np.int64)
    for index in reversed(list(taps(window, window.output_shape))):
        values = x[index]
        np.copyto(found, places[index], where=((values == peaks) | (values != values)) & (places[index] >= 0))
    return found + area * np.arange(math.prod(x.shape[:2])).reshape(x.shape[:2] + (1,) * len(window.kernel))


def _pool_shape(call: Call) -> PartialShape:
    return [*call.shape()[:2], *window_counts(call, call.attribute("kernel_shape"))]


def _max_pool(op: Op) -> Compute:
    def run(x: np.ndarray) -> list[np.ndarray]:
        window, wide = _window(op, x), widen(x)
        peaks = _pooled(wide, window, np.maximum, limits(x.dtype)[0])
        results = [peaks.astype(x.dtype, copy=False)]
        if op.output_count > 1:
            results.append(_places_of(peaks, wide, window, bool(op.attributes.get("storage_order", 0))))
        return results

    return run


def _max_pool_gradient(node: Backward) -> list[Term]:
    x, _, gradient = node.first()
    attributes = {**node.op.attributes, "storage_order": 0}
    _, places = x.apply_all("MaxPool", count=2, **attributes)
    return [added_at(gradient, places, x.apply("Size")).reshape(x.shape())]


define(
    Operator(
        "MaxPool",
        bind=_max_pool,
        many=True,
        shape=_pool_shape,
        types=(0, ElementType.INT64),
        backward=_max_pool_gradient,
        numerics=Numerics.STEADY,
    )
)


def _average_pool(op: Op) -> Compute:
    counts_pads = op.attributes.get("count_include_pad", 0)

    def run(x: np.ndarray) -> np.ndarray:
        window, counts = _window(op, x), []
        for axis, size in enumerate(x.shape[2:]):
            low, high = (-window.pads_begin[axis], size + window.pads_end[axis]) if counts_pads else (0, size)
            positions = _positions(window, axis)
            counts.append(((positions >= low) & (positions < high)).sum(1))
        divisors = np.maximum(functools.reduce(np.multiply.outer, counts), 1)
        return _pooled(x, window, np.add, 0) / divisors.astype(x.dtype)

    return widened(run)


def _spread(shares: Term, x: Term, cover: Cover) -> Term:
    """Give each element of `x` the sum of the shares of the windows that hold it."""
    if isinstance(channels := x.size(1), int) and channels:  # depthwise, vectors can run along the channels
        return cover.spread(shares, x.full(1, [channels, 1, *cover.kernel]), channels)
    planes = shares.reshape([x.size(0) * x.size(1), 1, shares.apply("Shape", start=2)])
    ones = x.full(1, [1, 1, *cover.kernel])
    return cover.spread(planes, ones).reshape(x.shape())


def _average_pool_gradient(node: Backward) -> list[Term]:
    x, y, gradient = node.first()
    cover = cover_of(node, x, y, node.get("kernel_shape"))
    counted = x.full(1, [1, 1, *(x.size(2 + axis) for axis in range(len(cover.kernel)))])
    if node.get("count_include_pad", 0):
        counted = counted.apply("Pad", [0, 0, *cover.before, 0, 0, *cover.padding_after], 1)
        beyond = [after - padding for after, padding in zip(cover.after, cover.padding_after, strict=True)]
        counted = padded_by(counted, [0] * len(beyond), beyond)
    else:
        counted = cover.entered(counted)
    counts = counted.apply("Conv", x.full(1, [1, 1, *cover.kernel]), **cover.attributes)
    return [_spread(gradient / counts.apply("Max", 1), x, cover)]


define(
    Operator(
        "AveragePool", bind=_average_pool, shape=_pool_shape, backward=_average_pool_gradient, numerics=Numerics.STEADY
    )
)


def _lp_pool(op: Op) -> Compute:
    power = op.attributes.get("p", 2)
    return widened(lambda x: _pooled(np.abs(x) ** power, _window(op, x), np.add, 0) ** (1 / power))


def _lp_pool_gradient(node: Backward) -> list[Term]:
    (x, y, gradient), power = node.first(), node.get("p", 2)
    shares = (gradient / y ** (power - 1)).unless(y.equals(0))
    if node.op.type == "LpPool":
        shares = _spread(shares, x, cover_of(node, x, y, node.get("kernel_shape")))
    return [shares * x.apply("Sign") * x.apply("Abs") ** (power - 1)]


define(Operator("LpPool", bind=_lp_pool, shape=_pool_shape, backward=_lp_pool_gradient))


def _spatial_axes(x: np.ndarray) -> tuple[int, ...]:
    if x.ndim < 2:
        raise ValueError(f"the input needs a batch axis and a channel axis, but has shape {x.shape}")
    return tuple(range(2, x.ndim))


def _global_average_pool(op: Op) -> Compute:
    return widened(lambda x: mean(x, _spatial_axes(x)))


def _global_max_pool(op: Op) -> Compute:
    return widened(lambda x: x.max(_spatial_axes(x), keepdims=True, initial=-np.inf))


def _global_lp_pool(op: Op) -> Compute:
    power = op.attributes.get("p", 2)
    return widened(lambda x: (np.abs(x) ** power).sum(_spatial_axes(x), keepdims=True) ** (1 / power))


def _global_pool_shape(call: Call) -> PartialShape:
    return [*call.shape()[:2], *[1] * (len(call.shape()) - 2)]


define(
    Operator(
        "GlobalAveragePool",
        bind=_global_average_pool,
        shape=_global_pool_shape,
        backward=functools.partial(reduction_gradient, mean_gradient),
        numerics=Numerics.STEADY,
    ),
    Operator(
        "GlobalMaxPool",
        bind=_global_max_pool,
        shape=_global_pool_shape,
        backward=functools.partial(reduction_gradient, extreme_gradient),
        numerics=Numerics.STEADY,
    ),
    Operator("GlobalLpPool", bind=_global_lp_pool, shape=_global_pool_shape, backward=_lp_pool_gradient),
)


def _unpooled_shape(attributes: Mapping[str, Any], x: np.ndarray) -> tuple[int, ...]:
    return x.shape[:2] + resolve_transposed_window(attributes, x.shape[2:], attributes["kernel_shape"]).output_shape


def _max_unpool(op: Op) -> Compute:
    required(op, "kernel_shape")

    def run(x: np.ndarray, places: np.ndarray, wanted: np.ndarray | None = None) -> np.ndarray:
        if places.shape != x.shape:
            raise ValueError(f"the indices have shape {places.shape}, but the values have shape {x.shape}")
        result = np.zeros(_unpooled_shape(op.attributes, x) if wanted is None else integers(wanted), x.dtype)
        result.reshape(-1)[places] = x
        return result

    return run


define(Operator("MaxUnpool", bind=_max_unpool, controls=(2,)))
