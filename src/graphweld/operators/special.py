"""Functions that NumPy lacks."""

import functools
import math

import numpy as np

# With knots this close, four terms of the Taylor series reach the precision of float64.
_KNOTS_PER_UNIT = 1024
_ERF_REACHES_ONE = 6


@functools.cache
def _erf_at_knots() -> np.ndarray:
    return np.array([math.erf(knot / _KNOTS_PER_UNIT) for knot in range(_ERF_REACHES_ONE * _KNOTS_PER_UNIT + 1)])


def erf(x: np.ndarray) -> np.ndarray:
    """The error function in float64, expanded about the nearest knot of a table."""
    magnitude = np.minimum(np.abs(x.astype(np.float64)), _ERF_REACHES_ONE)
    index = np.rint(np.fmin(magnitude, _ERF_REACHES_ONE) * _KNOTS_PER_UNIT)
    knot = index / _KNOTS_PER_UNIT
    step, square = magnitude - knot, knot * knot
    series = step * (1 + step * (-knot + step * ((2 * square - 1) / 3 + step * knot * (3 - 2 * square) / 6)))
    value = _erf_at_knots()[index.astype(np.intp)] + 2 / math.sqrt(math.pi) * np.exp(-square) * series
    return np.copysign(value, x)


def sigmoid(x: np.ndarray) -> np.ndarray:
    return np.exp(np.minimum(x, 0)) / (1 + np.exp(-np.abs(x)))  # exp(-x) would overflow before the result underflows


def softplus(x: np.ndarray) -> np.ndarray:
    return np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x)))


def gelu(x: np.ndarray) -> np.ndarray:
    return 0.5 * x * (1 + erf(x.astype(np.float64) * math.sqrt(0.5)))


def gelu_tanh(x: np.ndarray) -> np.ndarray:
    return 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))


def cubic_weight(distance: np.ndarray, slope: float) -> np.ndarray:
    """Keys' cubic convolution kernel, whose derivative at a distance of 1 is `slope`."""
    near = ((slope + 2) * distance - (slope + 3)) * distance * distance + 1
    far = slope * (((distance - 5) * distance + 8) * distance - 4)
    return np.where(distance <= 1, near, np.where(distance < 2, far, 0))
