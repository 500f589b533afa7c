"""Operators that copy nothing: they only change how a tensor is read. Slices have a file of their own."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from graphweld.operators.axes import integers, normalize_axes, normalize_axis
from graphweld.operators.gradients import unbroadcast_all
from graphweld.operators.op import Op
from graphweld.operators.record import Compute, Numerics, Operator, View
from graphweld.operators.registry import define
from graphweld.operators.shapes import PartialShape
from graphweld.operators.sizes import UnknownError, broadcast, floor_quotient, product
from graphweld.operators.terms import Term

if TYPE_CHECKING:
    from graphweld.autodiff.backward import Backward
    from graphweld.graph.inference.facts import Call


define(
    Operator(
        "Identity",
        bind=lambda op: lambda x: x,
        backward=lambda node: [node.first()[2]],
        translate=lambda node: node.read_any(0),
        elementwise=True,
        view=View.RESHAPE,
        keeps_types=True,
        numerics=Numerics.NO_LARGER,
    )
)


def _reshape(op: Op) -> Compute:
    zero_copies = not op.attributes.get("allowzero", 0)

    def run(x: np.ndarray, shape: np.ndarray) -> np.ndarray:
        sizes = integers(shape)
        if sizes and min(sizes) < -1:
            raise ValueError(f"the shape {sizes} has a size below -1")
        if zero_copies and 0 in sizes:
            if 0 in sizes[x.ndim :]:
                raise ValueError(f"the shape {sizes} copies an axis that a tensor of shape {x.shape} lacks")
            sizes = [size or x.shape[axis] for axis, size in enumerate(sizes)]
        return x.reshape(sizes)

    return run


def _reshape_shape(call: Call) -> PartialShape:
    target, source = call.listed(1) or [], call.fact(0).shape
    if not call.attribute("allowzero", 0):
        target = [(source[axis] if source else None) if dim == 0 else dim for axis, dim in enumerate(target)]
    if -1 in target:
        axis = target.index(-1)
        others = target[:axis] + target[axis + 1 :]
        target[axis] = None
        if source is not None and None not in others and product(others) != 0:
            target[axis] = floor_quotient(product(source), product(others))
    return target


def _reshape_gradient(node: Backward) -> list[Term]:
    x, _, gradient = node.first()
    return [gradient.reshape(x.shape())]


def _reshaping(
    name: str,
    bind: Callable[[Op], Compute],
    shape: Callable[[Call], PartialShape],
    controls: tuple[int, ...] = (),
) -> Operator:
    return Operator(name, bind=bind, shape=shape, backward=_reshape_gradient, view=View.RESHAPE, controls=controls)


define(_reshaping("Reshape", _reshape, _reshape_shape, controls=(1,)))


def _flatten(op: Op) -> Compute:
    axis = op.attributes.get("axis", 1)

    def run(x: np.ndarray) -> np.ndarray:
        cut = axis if axis == x.ndim else normalize_axis(axis, x.ndim)
        return x.reshape(math.prod(x.shape[:cut]), math.prod(x.shape[cut:]))

    return run


def _flatten_shape(call: Call) -> PartialShape:
    shape, axis = call.fact(0).shape, call.attribute("axis", 1)
    return [None, None] if shape is None else [product(shape[:axis]), product(shape[axis:])]


define(_reshaping("Flatten", _flatten, _flatten_shape))


def _squeeze(op: Op) -> Compute:
    def run(x: np.ndarray, axes: np.ndarray | None = None) -> np.ndarray:
        chosen = None if axes is None else integers(axes)
        return x.squeeze(tuple(set(normalize_axes(chosen, x.ndim)))) if chosen else x.squeeze()

    return run


def _squeeze_shape(call: Call) -> PartialShape:
    shape, axes = call.shape(), call.listed(1)
    if axes is None and call.fact(0).static_shape is not None:
        return [dim for dim in shape if dim != 1]
    if not axes:
        raise UnknownError
    if None in axes:
        return [None] * (len(shape) - len(axes))
    dropped = {normalize_axis(axis, len(shape)) for axis in axes}
    if any(isinstance(shape[axis], int) and shape[axis] != 1 for axis in dropped):
        raise ValueError("only an axis of size 1 can be squeezed")
    return [dim for axis, dim in enumerate(shape) if axis not in dropped]


define(_reshaping("Squeeze", _squeeze, _squeeze_shape, controls=(1,)))


def _unsqueeze(op: Op) -> Compute:
    def run(x: np.ndarray, axes: np.ndarray) -> np.ndarray:
        chosen = integers(axes)
        positions = sorted(normalize_axes(chosen, x.ndim + len(chosen)))
        if len(set(positions)) < len(positions):
            raise ValueError(f"the axes {chosen} repeat")
        shape = list(x.shape)
        for position in positions:
            shape.insert(position, 1)
        return x.reshape(shape)

    return run


def _unsqueeze_shape(call: Call) -> PartialShape:
    shape, axes = list(call.shape()), call.listed(1) or []
    rank = len(shape) + len(axes)
    if None in axes:
        return [None] * rank
    for axis in sorted(normalize_axis(axis, rank) for axis in axes):
        shape.insert(axis, 1)
    return shape


define(_reshaping("Unsqueeze", _unsqueeze, _unsqueeze_shape, controls=(1,)))


def _transpose(op: Op) -> Compute:
    order = op.attributes.get("perm")
    return lambda x: x.transpose(order)


def _transpose_shape(call: Call) -> PartialShape:
    order = call.attribute("perm")
    if order is not None and call.fact(0).shape is None:
        return [None] * len(order)
    shape = call.shape()
    if order is not None and sorted(order) != list(range(len(shape))):
        raise ValueError("perm is not a permutation of the axes")
    return shape[::-1] if order is None else [shape[axis] for axis in order]


def _transpose_gradient(node: Backward) -> list[Term]:
    _, _, gradient = node.first()
    order = node.get("perm")
    return [gradient.apply("Transpose") if order is None else gradient.transpose(*map(order.index, sorted(order)))]


define(
    Operator("Transpose", bind=_transpose, shape=_transpose_shape, backward=_transpose_gradient, view=View.TRANSPOSE)
)


def _expand(op: Op) -> Compute:
    def run(x: np.ndarray, shape: np.ndarray) -> np.ndarray:
        sizes = tuple(integers(shape))
        return x if sizes == x.shape else np.broadcast_to(x, np.broadcast_shapes(x.shape, sizes))

    return run


def _expand_shape(call: Call) -> PartialShape:
    shape, target = call.shape(), call.sizes(1)
    rank = max(len(shape), len(target))
    pairs = zip([1] * (rank - len(shape)) + list(shape), [1] * (rank - len(target)) + target, strict=True)
    return [
        broadcast(dim, wanted) if wanted is not None else dim if isinstance(dim, int) and dim != 1 else None
        for dim, wanted in pairs
    ]


def _expand_elements(x: np.ndarray, shape: np.ndarray) -> int:
    sizes, own = shape.ravel().tolist(), x.shape
    rank = max(len(sizes), len(own))
    pairs = zip([1] * (rank - len(sizes)) + sizes, (1,) * (rank - len(own)) + own, strict=True)
    return math.prod(size if old == 1 else old for size, old in pairs)


define(
    Operator(
        "Expand",
        bind=_expand,
        shape=_expand_shape,
        elements=_expand_elements,
        backward=lambda node: unbroadcast_all(node, [node.first()[2]]),
        view=View.BROADCAST,
        controls=(1,),
    )
)
