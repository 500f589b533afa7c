"""Finds the elements of a tensor in a list."""

import itertools

import numpy as np


class Vocabulary:
    """Called with a tensor, it gives each element's position in `keys`, or -1. Of equal keys, the last counts.

    A NaN key matches any NaN.
    """

    def __init__(self, keys: np.ndarray) -> None:
        self._dtype = keys.dtype
        if keys.dtype == object:
            self._by_text = {key: position for position, key in enumerate(keys.tolist())}
        else:
            self._sorted, reversed_positions = np.unique(keys[::-1], return_index=True)
            self._positions = len(keys) - 1 - reversed_positions

    def __call__(self, x: np.ndarray) -> np.ndarray:
        if x.dtype.hasobject != self._dtype.hasobject:
            kinds = ["strings" if dtype.hasobject else dtype for dtype in (self._dtype, x.dtype)]
            raise TypeError(f"its keys are {kinds[0]}, but its input is {kinds[1]}")
        if x.dtype == object:
            found = map(self._by_text.get, x.ravel().tolist(), itertools.repeat(-1))
            return np.fromiter(found, np.intp, x.size).reshape(x.shape)
        if not self._sorted.size:
            return np.full(x.shape, -1)
        places = np.minimum(np.searchsorted(self._sorted, x), len(self._sorted) - 1)
        nearest = self._sorted[places]
        return np.where((nearest == x) | ((nearest != nearest) & (x != x)), self._positions[places], -1)
