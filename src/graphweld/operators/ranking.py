"""Finding the largest and the smallest elements."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from graphweld.operators.axes import normalize_axis
from graphweld.operators.dtypes import ElementType, is_integer, widen
from graphweld.operators.op import Op
from graphweld.operators.record import Compute, Operator
from graphweld.operators.reductions import reduced_shape
from graphweld.operators.registry import define
from graphweld.operators.shapes import PartialShape
from graphweld.operators.sizes import Dim
from graphweld.operators.terms import Term

if TYPE_CHECKING:
    from graphweld.autodiff.backward import Backward
    from graphweld.graph.inference.facts import Call


def _arg_extreme(op: Op) -> Compute:
    find = np.argmax if op.type == "ArgMax" else np.argmin
    axis, keep = op.attributes.get("axis", 0), bool(op.attributes.get("keepdims", 1))

    def run(x: np.ndarray) -> np.ndarray:
        if op.attributes.get("select_last_index", 0):
            return (x.shape[axis] - 1 - find(np.flip(x, axis), axis, keepdims=keep)).astype(np.int64)
        return find(x, axis, keepdims=keep).astype(np.int64, copy=False)

    return run


define(
    Operator("ArgMax", bind=_arg_extreme, shape=reduced_shape, types=(ElementType.INT64,), flat=True),
    Operator("ArgMin", bind=_arg_extreme, shape=reduced_shape, types=(ElementType.INT64,), flat=True),
)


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


def _top_k(op: Op) -> Compute:
    def run(x: np.ndarray, k: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        axis = normalize_axis(op.attributes.get("axis", -1), x.ndim)
        count = k.item()
        if not 0 <= count <= x.shape[axis]:
            raise ValueError(f"k is {count}, but axis {axis} has size {x.shape[axis]}")
        keys = widen(x).swapaxes(axis, -1)
        if op.attributes.get("largest", 1):
            keys = ~keys if is_integer(x.dtype) else -keys
        positions = _smallest(keys, count).swapaxes(axis, -1).astype(np.int64, copy=False)
        return np.take_along_axis(x, positions, axis), positions

    return run


def _top_k_shape(call: Call) -> PartialShape:
    result: list[Dim | None] = list(call.shape())
    result[call.attribute("axis", -1)] = call.sizes(1)[0]
    return result


def _top_k_gradient(node: Backward) -> list[Term]:
    x, _, gradient = node.first()
    return [x.full(0).apply("ScatterElements", node.outputs[1], gradient, axis=node.get("axis", -1), reduction="add")]


define(
    Operator(
        "TopK",
        bind=_top_k,
        many=True,
        shape=_top_k_shape,
        types=(0, ElementType.INT64),
        backward=_top_k_gradient,
        controls=(1,),
    )
)
