"""Walking a window over a tensor, one kernel position (a tap) at a time, as strided views."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from graphweld.operators.movement import pad
from graphweld.operators.windows import Sizes, Window


def padded(x: np.ndarray, window: Window, fill: Any = 0) -> np.ndarray:
    """`x`, whose last axes are spatial, grown so that every window lies inside it."""
    ends = [end + overhang for end, overhang in zip(window.pads_end, window.overhang, strict=True)]
    widths = list(zip(window.pads_begin, ends, strict=True))
    if not any(map(any, widths)):
        return x
    return pad(x, [(0, 0)] * (x.ndim - len(widths)) + widths, fill=fill)


def taps(window: Window, counts: Sizes) -> Iterator[tuple[Any, ...]]:
    """For each tap in row-major order, the index that takes its `counts` positions from a padded tensor."""
    per_axis = [
        [slice(tap * dilation, tap * dilation + count * stride, stride) for tap in range(size)]
        for size, dilation, stride, count in zip(window.kernel, window.dilations, window.strides, counts, strict=True)
    ]
    return ((..., *slices) for slices in itertools.product(*per_axis))


def patches(x: np.ndarray, window: Window) -> np.ndarray:
    """A view of padded `x` with the axes (batch, channel, *kernel, *output)."""
    spatial = x.strides[2:]
    strides = [step * factor for step, factor in zip(spatial * 2, window.dilations + window.strides, strict=True)]
    shape = x.shape[:2] + window.kernel + window.output_shape
    return np.lib.stride_tricks.as_strided(x, shape, (*x.strides[:2], *strides), writeable=False)
