"""Summaries of a tensor whose size does not depend on how many samples were seen."""

import math

import numpy as np

# The extremes of this many values leave out so little that clipping costs less than rounding does.
_PLENTY = 1 << 16


class ChannelStatistics:
    """The extremes, mean and variance of each channel. With no axis, the tensor is one channel."""

    def __init__(self, axis: int | None) -> None:
        self.axis = axis
        self.count = 0
        self.low = self.high = self._sum = self._squares = np.zeros(1)

    def add(self, array: np.ndarray) -> None:
        if array.size == 0:
            return
        if self.axis is None:
            array = array.reshape(1, 1, -1)
        else:
            axis = self.axis % array.ndim
            array = array.reshape(int(np.prod(array.shape[:axis])), array.shape[axis], -1)
        self.count += array.size // array.shape[1]
        self.low = np.minimum(self.low, array.min(axis=(0, 2)))
        self.high = np.maximum(self.high, array.max(axis=(0, 2)))
        self._sum = self._sum + array.sum(axis=(0, 2), dtype=np.float64)
        self._squares = self._squares + np.einsum("ijk,ijk->j", array, array, dtype=np.float64)

    @property
    def mean(self) -> np.ndarray:
        return self._sum / max(self.count, 1)

    @property
    def variance(self) -> np.ndarray:
        return np.maximum(self._squares / max(self.count, 1) - self.mean**2, 0)

    def headroom(self, smoothed: bool) -> float:
        """Return by what factor to widen a range that rests on few values, as the extremes of a normal law grow.

        Smoothing brings every channel up to the limit, so then only each channel's own values count.
        """
        seen = self.count if smoothed else self.count * len(self.low)
        return math.sqrt(math.log(_PLENTY) / math.log(min(max(seen, 8), _PLENTY)))


class Histogram:
    """Counts over a range that is known beforehand and includes zero."""

    def __init__(self, low: float, high: float, bins: int = 4096) -> None:
        self.low, self.high = low, high
        self.counts = np.zeros(bins, np.int64)
        self.zeros = 0  # counted apart: every coding keeps them, and after a Relu they would swamp their bin

    def add(self, array: np.ndarray) -> None:
        bins, values = len(self.counts), array.ravel(order="K")
        zeros = values.size - int(np.count_nonzero(values))
        self.zeros += zeros
        if self.high > self.low:
            self.counts += np.bincount(self._bin_of(values), minlength=bins)
            self.counts[self._bin_of(np.zeros(1, values.dtype))] -= zeros

    def _bin_of(self, values: np.ndarray) -> np.ndarray:
        bins = len(self.counts)
        reach = max(-self.low, self.high)  # dividing by it first keeps huge and tiny ranges within float32
        places = (values / np.float32(reach) - self.low / reach) * (bins * reach / (self.high - self.low))
        return np.clip(places, 0, bins - 1).astype(np.intp)

    @property
    def edges(self) -> np.ndarray:
        return np.linspace(self.low, self.high, len(self.counts) + 1)

    @property
    def centres(self) -> np.ndarray:
        edges = self.edges
        return (edges[:-1] + edges[1:]) / 2
