"""Reductions, running totals and ranking."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from graphweld.operators.axes import integers, normalize_axes, normalize_axis
from graphweld.operators.dtypes import is_integer, limits, widen, widened
from graphweld.operators.op import Op
from graphweld.operators.registry import Compute, implements, required

Axes = tuple[int, ...]


def _sum(x: np.ndarray, axes: Axes) -> np.ndarray:
    # NumPy sums pairwise along the last axis only. Along the others, float32 drifts.
    drifts = x.dtype == np.float32 and (x.ndim - 1 not in axes or not x.flags.c_contiguous or len(axes) > 1)
    return np.add.reduce(x, axes, np.float64 if drifts else None, keepdims=True)


def mean(x: np.ndarray, axes: Axes) -> np.ndarray:
    total, count = _sum(x, axes), math.prod(x.shape[axis] for axis in axes)
    if is_integer(x.dtype) and count:
        return (total - np.fmod(total, count)) // count
    return (total / count).astype(x.dtype, copy=False)


def _log_sum_exp(x: np.ndarray, axes: Axes) -> np.ndarray:
    x = x.astype(np.float64) if is_integer(x.dtype) else x
    peak = x.max(axes, keepdims=True, initial=-np.inf)
    peak = np.where(np.isfinite(peak), peak, 0)
    return np.log(_sum(np.exp(x - peak), axes)) + peak


# Each keeps the reduced axes.
_REDUCERS: dict[str, Callable[[np.ndarray, Axes], np.ndarray]] = {
    "ReduceL1": lambda x, axes: _sum(np.abs(x), axes),
    "ReduceL2": lambda x, axes: np.sqrt(_sum(np.square(x, dtype=np.result_type(x, np.float32)), axes)),
    "ReduceLogSum": lambda x, axes: np.log(_sum(x, axes)),
    "ReduceLogSumExp": _log_sum_exp,
    "ReduceMax": lambda x, axes: x.max(axes, keepdims=True, initial=limits(x.dtype)[0]),
    "ReduceMean": mean,
    "ReduceMin": lambda x, axes: x.min(axes, keepdims=True, initial=limits(x.dtype)[1]),
    "ReduceProd": lambda x, axes: x.prod(axes, keepdims=True),
    "ReduceSum": _sum,
    "ReduceSumSquare": lambda x, axes: _sum(np.square(x), axes),
}


@implements(*_REDUCERS)
def _reduce(op: Op) -> Compute:
    reducer, keep = _REDUCERS[op.type], op.attributes.get("keepdims", 1)
    empty_means_all = not op.attributes.get("noop_with_empty_axes", 0)

    def run(x: np.ndarray, given: np.ndarray | None = None) -> np.ndarray:
        chosen = op.attributes.get("axes", ()) if given is None else integers(given)
        if not chosen and empty_means_all:
            chosen = range(x.ndim)
        axes = tuple(set(normalize_axes(chosen, x.ndim)))
        result = reducer(x, axes)
        return result if keep else result.squeeze(axes)

    return widened(run)


@implements("ArgMax", "ArgMin")
def _arg_extreme(op: Op) -> Compute:
    find = np.argmax if op.type == "ArgMax" else np.argmin
    axis, keep = op.attributes.get("axis", 0), bool(op.attributes.get("keepdims", 1))

    def run(x: np.ndarray) -> np.ndarray:
        if op.attributes.get("select_last_index", 0):
            return (x.shape[axis] - 1 - find(np.flip(x, axis), axis, keepdims=keep)).astype(np.int64)
        return find(x, axis, keepdims=keep).astype(np.int64, copy=False)

    return run


@implements("LogCumSumExp")
def _log_cumulative_sum_exp(op: Op) -> Compute:
    return widened(lambda x: np.logaddexp.accumulate(x, normalize_axis(op.attributes.get("axis", 0), x.ndim)))


@implements("CumSum", "CumProd")
def _cumulate(op: Op) -> Compute:
    combine: Any = np.add if op.type == "CumSum" else np.multiply
    direction = -1 if op.attributes.get("reverse", 0) else 1

    def run(x: np.ndarray, given: np.ndarray) -> np.ndarray:
        axis = normalize_axis(given.item(), x.ndim)
        result = np.empty(x.shape, x.dtype)
        source, target = (array.swapaxes(axis, -1)[..., ::direction] for array in (x, result))
        if op.attributes.get("exclusive", 0):
            target[..., :1] = combine.identity
            source, target = source[..., :-1], target[..., 1:]
        combine.accumulate(source, -1, x.dtype, target)
        return result

    return widened(run)


def _smallest(keys: np.ndarray, count: int) -> np.ndarray:
    """The positions of the `count` smallest keys of each row, in order. Ties go to the lower position."""
    if count == 1 and not np.isnan(keys).any():
        return keys.argmin(-1, keepdims=True)
    if 0 < count < keys.shape[-1] // 8:
        cut = np.partition(keys, count - 1)[..., count - 1 : count]
        chosen = keys <= cut
        surplus = np.count_nonzero(chosen, -1, keepdims=True) - count
        # A NaN on the cut compares with nothing, and needs the full sort.
        if np.all(surplus >= 0):
            if surplus.any():
                tied = keys == cut
                ranks = tied.cumsum(-1)
                chosen &= ~tied | (ranks <= ranks[..., -1:] - surplus)
            positions = np.nonzero(chosen)[-1].reshape(*keys.shape[:-1], count)
            order = np.argsort(np.take_along_axis(keys, positions, -1), kind="stable")
            return np.take_along_axis(positions, order, -1)
    return np.argsort(keys, kind="stable")[..., :count]


@implements("TopK", many=True)
def _top_k(op: Op) -> Compute:
    def run(x: np.ndarray, k: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
        axis = normalize_axis(op.attributes.get("axis", -1), x.ndim)
        count = required(op, "k") if k is None else k.item()
        if not 0 <= count <= x.shape[axis]:
            raise ValueError(f"k is {count}, but axis {axis} has size {x.shape[axis]}")
        keys = widen(x).swapaxes(axis, -1)
        if op.attributes.get("largest", 1):
            keys = ~keys if is_integer(x.dtype) else -keys
        positions = _smallest(keys, count).swapaxes(axis, -1).astype(np.int64, copy=False)
        return np.take_along_axis(x, positions, axis), positions

    return run
