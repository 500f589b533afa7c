"""Gathering, scattering and selecting by index."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from graphweld.operators.axes import along, normalize_axis
from graphweld.operators.dtypes import ElementType, is_integer
from graphweld.operators.gradients import NoGradient, added_at, by_provenance, own_adjoint
from graphweld.operators.op import Op
from graphweld.operators.record import Compute, Numerics, Operator, Writing
from graphweld.operators.registry import choice, define
from graphweld.operators.shapes import PartialShape, same_shape
from graphweld.operators.sizes import Dim, UnknownError
from graphweld.operators.terms import Term

if TYPE_CHECKING:
    from graphweld.autodiff.backward import Backward
    from graphweld.graph.inference.facts import Call


_REDUCTIONS = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}


def _gather(op: Op) -> Compute:
    axis = op.attributes.get("axis", 0)

    def run(data: np.ndarray, indices: np.ndarray) -> np.ndarray:
        chosen = normalize_axis(axis, data.ndim)
        if data.flags.c_contiguous and data.flags.aligned:
            return data.take(indices, chosen)
        # `take` would first copy the whole table, and one that is mapped from a file is rarely aligned.
        return data[(slice(None),) * chosen + (indices,)]

    return run


def _gather_shape(call: Call) -> PartialShape:
    shape = call.shape()
    axis = normalize_axis(call.attribute("axis", 0), len(shape))
    return [*shape[:axis], *call.shape(1), *shape[axis + 1 :]]


def _taken_back(gradient: Term, data: Term, indices: Term, axis: int) -> Term:
    """The gradient of taking the slices at `indices` along an axis."""
    axis, sizes = normalize_axis(axis, data.rank), data.sizes()
    count = indices.apply("Size").reshape([1])
    shape = data.like([*sizes[:axis], count, *sizes[axis + 1 :]])
    targets = indices.reshape([count] + [1] * (data.rank - axis - 1)).apply("Expand", shape)
    return data.full(0).apply("ScatterElements", targets, gradient.reshape(shape), axis=axis, reduction="add")


def _gather_gradient(node: Backward) -> list[Term]:
    data, _, gradient = node.first()
    return [_taken_back(gradient, data, node.inputs[1], node.get("axis", 0))]


define(Operator("Gather", bind=_gather, shape=_gather_shape, backward=_gather_gradient, numerics=Numerics.STEADY))


def _element_index(data: np.ndarray, indices: np.ndarray, axis: int) -> tuple[np.ndarray, ...]:
    if indices.ndim != data.ndim:
        raise ValueError(f"the indices have rank {indices.ndim}, but the data has rank {data.ndim}")
    index: list[np.ndarray] = list(np.indices(indices.shape, sparse=True))
    index[normalize_axis(axis, data.ndim)] = indices
    return tuple(index)


def _gather_elements(op: Op) -> Compute:
    axis = op.attributes.get("axis", 0)
    return lambda data, indices: data[_element_index(data, indices, axis)]


def _gather_elements_gradient(node: Backward) -> list[Term]:
    x, _, gradient = node.first()
    return [x.full(0).apply("ScatterElements", node.inputs[1], gradient, axis=node.get("axis", 0), reduction="add")]


define(
    Operator(
        "GatherElements",
        bind=_gather_elements,
        shape=lambda call: call.shape(1),
        backward=_gather_elements_gradient,
        numerics=Numerics.STEADY,
    )
)


def _slice_index(data: np.ndarray, indices: np.ndarray, batch_rank: int) -> tuple[np.ndarray, ...]:
    if indices.ndim <= batch_rank or indices.shape[-1] > data.ndim - batch_rank:
        raise ValueError(f"indices of shape {indices.shape} do not fit data of shape {data.shape}")
    batches = np.indices(indices.shape[:-1], sparse=True)[:batch_rank]
    return (*batches, *np.moveaxis(indices, -1, 0))


def _gather_nd(op: Op) -> Compute:
    batch_rank = op.attributes.get("batch_dims", 0)
    return lambda data, indices: data[_slice_index(data, indices, batch_rank)]


def _gather_nd_shape(call: Call) -> PartialShape:
    *leading, depth = call.shape(1)
    if not isinstance(depth, int):
        raise UnknownError
    return [*leading, *call.shape()[call.attribute("batch_dims", 0) + depth :]]


define(Operator("GatherND", bind=_gather_nd, shape=_gather_nd_shape, backward=by_provenance, numerics=Numerics.STEADY))


def _scattered(data: np.ndarray, index: tuple[np.ndarray, ...], updates: np.ndarray, reduction: str) -> np.ndarray:
    result = data.copy()
    if reduction == "none":
        result[index] = updates
    elif reduction == "mean":
        totals, counts = data.astype(object if is_integer(data.dtype) else np.float64), np.ones(data.shape, np.int64)
        np.add.at(totals, index, updates.astype(totals.dtype))
        np.add.at(counts, index, 1)
        result[index] = (totals // counts if is_integer(data.dtype) else totals / counts)[index]
    else:
        _REDUCTIONS[reduction].at(result, index, updates)
    return result


def _scatter_elements(op: Op) -> Compute:
    axis, reduction = op.attributes.get("axis", 0), choice(op, "reduction", "none", "mean", *_REDUCTIONS)

    def run(data: np.ndarray, indices: np.ndarray, updates: np.ndarray) -> np.ndarray:
        if indices.shape != updates.shape:
            raise ValueError(f"the indices have shape {indices.shape}, but the updates have shape {updates.shape}")
        return _scattered(data, _element_index(data, indices, axis), updates, reduction)

    return run


def _scatter_nd(op: Op) -> Compute:
    reduction = choice(op, "reduction", "none", "mean", *_REDUCTIONS)

    def run(data: np.ndarray, indices: np.ndarray, updates: np.ndarray) -> np.ndarray:
        index = _slice_index(data, indices, 0)
        expected = indices.shape[:-1] + data.shape[len(index) :]
        if updates.shape != expected:
            raise ValueError(f"the updates have shape {updates.shape}, but must have shape {expected}")
        if not index:
            # Each empty tuple addresses the whole tensor.
            return _scattered(data[None], (np.zeros(indices.shape[:-1], np.intp),), updates, reduction)[0]
        return _scattered(data, index, updates, reduction)

    return run


def _scatter_gradient(node: Backward) -> list[Term | None]:
    _, _, gradient = node.first()
    indices, updates, reduction = node.inputs[1], node.inputs[2], node.get("reduction", "none")
    if reduction not in ("none", "add"):
        raise NoGradient(f"its reduction is {reduction!r}, and only 'none' and 'add' have a gradient")
    if node.op.type == "ScatterND":
        attributes, taken = {}, gradient.apply("GatherND", indices.cast(ElementType.INT64))
    else:
        attributes = {"axis": node.get("axis", 0)}
        taken = gradient.apply("GatherElements", indices, **attributes)
    if reduction == "none":
        gradient = gradient.apply(node.op.type, indices, updates.full(0), **attributes)
    return [gradient, None, taken]


define(
    Operator("Scatter", bind=_scatter_elements, shape=same_shape),
    Operator(
        "ScatterElements",
        bind=_scatter_elements,
        shape=same_shape,
        backward=_scatter_gradient,
        numerics=Numerics.STEADY,
    ),
    Operator("ScatterND", bind=_scatter_nd, shape=same_shape, backward=_scatter_gradient, numerics=Numerics.STEADY),
)


def _tensor_scatter(op: Op) -> Compute:
    circular = choice(op, "mode", "linear", "circular") == "circular"

    def run(cache: np.ndarray, update: np.ndarray, starts: np.ndarray | None = None) -> np.ndarray:
        axis = normalize_axis(op.attributes.get("axis", -2), cache.ndim)
        positions = along(np.arange(update.shape[axis]), axis, cache.ndim)
        if starts is not None:
            positions = positions + along(starts, 0, cache.ndim)
        if circular:
            positions = positions % cache.shape[axis]
        return _scattered(cache, _element_index(cache, np.broadcast_to(positions, update.shape), axis), update, "none")

    return run


def _scattered_cache(op: Op) -> list[tuple[int, int, int]]:
    """A circular one loses old entries, so a stream must keep copies to rewind to."""
    return [] if op.attributes.get("mode") == "circular" else [(0, 0, op.attributes.get("axis", -2))]


define(Operator("TensorScatter", bind=_tensor_scatter, lengthens=_scattered_cache, writing=Writing.WITHIN))


def _compress(op: Op) -> Compute:
    axis = op.attributes.get("axis")
    return lambda x, condition: np.compress(condition, x, axis)


def _compress_shape(call: Call) -> PartialShape:
    if call.attribute("axis") is None:
        return [None]
    result: list[Dim | None] = list(call.shape())
    result[call.attribute("axis")] = None
    return result


def _compress_gradient(node: Backward) -> list[Term]:
    x, _, gradient = node.first()
    chosen = node.inputs[1].apply("NonZero")
    if node.get("axis") is None:
        return [added_at(gradient, chosen, x.apply("Size")).reshape(x.shape())]
    return [_taken_back(gradient, x, chosen, node.get("axis"))]


define(
    Operator(
        "Compress",
        bind=_compress,
        shape=_compress_shape,
        backward=_compress_gradient,
        controls=(1,),
        data_dependent=True,
    )
)


def _non_zero(op: Op) -> Compute:
    return lambda x: np.array(np.nonzero(x), np.int64) if x.ndim else np.empty((0, int(bool(x))), np.int64)


def _non_zero_shape(call: Call) -> PartialShape:
    return [len(call.fact(0).shape or ()) or None, None]


define(
    Operator(
        "NonZero",
        bind=_non_zero,
        shape=_non_zero_shape,
        types=(ElementType.INT64,),
        controls=(0,),
        data_dependent=True,
        flat=True,
    )
)


def _reverse_sequence(op: Op) -> Compute:
    batch_axis, time_axis = op.attributes.get("batch_axis", 1), op.attributes.get("time_axis", 0)

    def run(x: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        if lengths.shape != (x.shape[batch_axis],) or np.any((lengths < 0) | (lengths > x.shape[time_axis])):
            raise ValueError(f"the lengths {lengths.tolist()} do not fit a tensor of shape {x.shape}")
        times = along(np.arange(x.shape[time_axis]), time_axis, x.ndim)
        ends = along(lengths, batch_axis, x.ndim)
        sources = np.where(times < ends, ends - 1 - times, times)
        return np.take_along_axis(x, np.broadcast_to(sources, x.shape), time_axis)

    return run


define(Operator("ReverseSequence", bind=_reverse_sequence, shape=same_shape, backward=own_adjoint))


def _unique(op: Op) -> Compute:
    def run(x: np.ndarray) -> tuple[Any, ...]:
        if "axis" in op.attributes:
            axis = normalize_axis(op.attributes["axis"], x.ndim)
            keys = np.unique(x, return_inverse=True)[1].reshape(x.shape)
            rows = np.moveaxis(keys, axis, 0).reshape(x.shape[axis], math.prod(x.shape) // max(x.shape[axis], 1))
            _, first, inverse, counts = np.unique(rows, True, True, True, axis=0)
        else:
            axis, x = 0, x.ravel()
            _, first, inverse, counts = np.unique(x, True, True, True)
        inverse = inverse.ravel()
        if not op.attributes.get("sorted", 1):
            order = np.argsort(first)
            first, inverse, counts = first[order], np.argsort(order)[inverse], counts[order]
        return x.take(first, axis), first.astype(np.int64), inverse.astype(np.int64), counts.astype(np.int64)

    return run


define(Operator("Unique", bind=_unique, many=True, controls=(0,), data_dependent=True))
