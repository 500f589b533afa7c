"""Pooling over windows and over whole images."""

import functools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from graphweld.operators.axes import integers
from graphweld.operators.dtypes import limits, widen, widened
from graphweld.operators.op import Op
from graphweld.operators.reductions import mean
from graphweld.operators.registry import Compute, implements, required
from graphweld.operators.taps import padded, taps
from graphweld.operators.windows import Window, resolve_transposed_window, resolve_window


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


@implements("MaxPool", many=True)
def _max_pool(op: Op) -> Compute:
    def run(x: np.ndarray) -> list[np.ndarray]:
        window, wide = _window(op, x), widen(x)
        peaks = _pooled(wide, window, np.maximum, limits(x.dtype)[0])
        results = [peaks.astype(x.dtype, copy=False)]
        if op.output_count > 1:
            results.append(_places_of(peaks, wide, window, bool(op.attributes.get("storage_order", 0))))
        return results

    return run


@implements("AveragePool")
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


@implements("LpPool")
def _lp_pool(op: Op) -> Compute:
    power = op.attributes.get("p", 2)
    return widened(lambda x: _pooled(np.abs(x) ** power, _window(op, x), np.add, 0) ** (1 / power))


def _spatial_axes(x: np.ndarray) -> tuple[int, ...]:
    if x.ndim < 2:
        raise ValueError(f"the input needs a batch axis and a channel axis, but has shape {x.shape}")
    return tuple(range(2, x.ndim))


@implements("GlobalAveragePool")
def _global_average_pool(op: Op) -> Compute:
    return widened(lambda x: mean(x, _spatial_axes(x)))


@implements("GlobalMaxPool")
def _global_max_pool(op: Op) -> Compute:
    return widened(lambda x: x.max(_spatial_axes(x), keepdims=True, initial=-np.inf))


@implements("GlobalLpPool")
def _global_lp_pool(op: Op) -> Compute:
    power = op.attributes.get("p", 2)
    return widened(lambda x: (np.abs(x) ** power).sum(_spatial_axes(x), keepdims=True) ** (1 / power))


def _unpooled_shape(attributes: Mapping[str, Any], x: np.ndarray) -> tuple[int, ...]:
    return x.shape[:2] + resolve_transposed_window(attributes, x.shape[2:], attributes["kernel_shape"]).output_shape


@implements("MaxUnpool")
def _max_unpool(op: Op) -> Compute:
    required(op, "kernel_shape")

    def run(x: np.ndarray, places: np.ndarray, wanted: np.ndarray | None = None) -> np.ndarray:
        if places.shape != x.shape:
            raise ValueError(f"the indices have shape {places.shape}, but the values have shape {x.shape}")
        result = np.zeros(_unpooled_shape(op.attributes, x) if wanted is None else integers(wanted), x.dtype)
        result.reshape(-1)[places] = x
        return result

    return run
