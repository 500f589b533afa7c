"""How far apart two results are."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from graphweld.formats.arrays import flatten


class Difference(NamedTuple):
    """`relative` is over the largest expected value. Both are infinite if shapes, NaNs or infinities disagree."""

    relative: float
    absolute: float


_UNLIKE = Difference(math.inf, math.inf)


def difference(actual: Mapping[str, Any], expected: Mapping[str, Any]) -> Difference:
    """The largest over all of `expected`'s values, each measured on its own scale."""
    actual_arrays, expected_arrays = (
        dict(flatten({name: actual.get(name) for name in expected})),
        dict(flatten(expected)),
    )
    if actual_arrays.keys() != expected_arrays.keys():
        return _UNLIKE
    each = [_between(actual_arrays[name], array) for name, array in expected_arrays.items()]
    return Difference(max((d.relative for d in each), default=0.0), max((d.absolute for d in each), default=0.0))


def _between(actual: np.ndarray, expected: np.ndarray) -> Difference:
    if actual.shape != expected.shape:
        return _UNLIKE
    if not {actual.dtype.kind, expected.dtype.kind} <= set("biufc"):
        return Difference(0.0, 0.0) if np.array_equal(actual, expected) else _UNLIKE
    wide = np.result_type(actual, expected, np.float32)
    actual, expected = actual.astype(wide, copy=False), expected.astype(wide, copy=False)
    finite = np.isfinite(expected) & np.isfinite(actual)
    if not finite.all():
        if not np.array_equal(actual[~finite], expected[~finite], equal_nan=True):
            return _UNLIKE
        actual, expected = actual[finite], expected[finite]
    with np.errstate(over="ignore"):
        absolute = float(np.abs(actual - expected).max(initial=0))
    return Difference(absolute / (float(np.abs(expected).max(initial=0)) or 1.0), absolute)


def cosine_error(actual: Mapping[str, np.ndarray], expected: Mapping[str, np.ndarray]) -> float:
    """The largest 1 - cosine over `expected`'s arrays. It is infinite where `difference` is."""
    worst = 0.0
    for name, array in expected.items():
        gap = _between(actual[name], array).relative
        if gap == math.inf:
            return gap
        if gap:
            ours, theirs = (
                np.where(np.isfinite(array), item, 0).astype(float).ravel() for item in (actual[name], array)
            )
            worst = max(worst, 1 - float(ours @ theirs / (np.linalg.norm(ours) * np.linalg.norm(theirs) or 1)))
    return worst


def finite_or_none(number: float) -> float | None:
    """JSON has no infinity."""
    return number if math.isfinite(number) else None
