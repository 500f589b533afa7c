"""Operators that pad, repeat or rearrange a tensor without looking at its values."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from graphweld.operators.axes import integers, normalize_axes, normalize_axis
from graphweld.operators.gradients import added_at, by_provenance, numbered, own_adjoint
from graphweld.operators.op import Op
from graphweld.operators.record import Compute, Numerics, Operator
from graphweld.operators.registry import choice, define, required
from graphweld.operators.shapes import PartialShape, same_shape
from graphweld.operators.sizes import Dim, exact_quotient, floor_quotient
from graphweld.operators.terms import Term

if TYPE_CHECKING:
    from graphweld.autodiff.backward import Backward
    from graphweld.graph.inference.facts import Call


def pad(x: np.ndarray, widths: Sequence[tuple[int, int]], mode: Any = "constant", fill: Any = 0) -> np.ndarray:
    """Pad each axis by (before, after). A negative width crops."""
    shape = [size + before + after for size, (before, after) in zip(x.shape, widths, strict=True)]
    if min(shape, default=0) < 0:
        raise ValueError(f"the pads {list(widths)} remove more than a tensor of shape {x.shape} holds")
    kept: list[Any] = [
        slice(max(-before, 0), max(size + min(after, 0), 0))
        for size, (before, after) in zip(x.shape, widths, strict=True)
    ]
    x = x[(*kept, ...)]
    if mode != "constant" and x.ndim:
        return np.pad(x, [(max(before, 0), max(after, 0)) for before, after in widths], mode)
    result = np.full(shape, fill, x.dtype)
    starts = [max(before, 0) for before, _ in widths]
    inside: list[Any] = [slice(start, start + size) for start, size in zip(starts, x.shape, strict=True)]
    result[(*inside, ...)] = x
    return result


def _pad(op: Op) -> Compute:
    mode = choice(op, "mode", "constant", "reflect", "edge", "wrap")

    def run(x: np.ndarray, pads: np.ndarray, value: Any = None, axes: Any = None) -> np.ndarray:
        amounts = integers(pads)
        chosen = range(x.ndim) if axes is None else normalize_axes(integers(axes), x.ndim)
        if len(amounts) != 2 * len(chosen):
            raise ValueError(f"{len(chosen)} axes need {2 * len(chosen)} pads, not {len(amounts)}")
        widths = [(0, 0)] * x.ndim
        for position, axis in enumerate(chosen):
            widths[axis] = (amounts[position], amounts[position + len(chosen)])
        if value is None or not value.size:
            return pad(x, widths, mode, "" if x.dtype == object else 0)
        return pad(x, widths, mode, value.reshape(()))

    return run


def _pad_shape(call: Call) -> PartialShape:
    shape, pads = call.shape(), call.listed(1) or []
    axes = call.listed(3) or range(len(shape))
    result: list[Dim | None] = list(shape)
    for axis, before, after in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        if axis is None:
            return [None] * len(shape)
        result[axis] = None if before is None or after is None else shape[axis] + before + after
    return result


def _pad_elements(x: np.ndarray, pads: np.ndarray, value: Any = None, axes: np.ndarray | None = None) -> int:
    shape = list(x.shape)
    for axis, before, after in zip(range(x.ndim) if axes is None else axes, *pads.reshape(2, -1).tolist(), strict=True):
        shape[axis] = max(0, shape[axis] + before + after)
    return math.prod(shape)


def _pad_gradient(node: Backward) -> list[Term | None]:
    x, _, gradient = node.first()
    pads, fill, axes = node.inputs[1], node.input(2), [node.input(3)] if node.input(3) else []
    if node.get("mode", "constant") != "constant":
        sources = numbered(x).apply("Pad", pads, None, *axes, **node.op.attributes)
        return [added_at(gradient, sources, x.apply("Size")).reshape(x.shape())]
    inside = gradient.apply("Pad", -pads if pads.constant is None else integers(-pads.constant), None, *axes)
    if fill is None:
        return [inside]
    border = gradient * x.full(0).apply("Pad", pads, 1, *axes)
    return [inside, None, border.apply("ReduceSum", keepdims=0).reshape(fill.shape())]


define(
    Operator(
        "Pad",
        bind=_pad,
        shape=_pad_shape,
        elements=_pad_elements,
        backward=_pad_gradient,
        controls=(1, 3),
        numerics=Numerics.STEADY,
    )
)


def _center_crop_pad(op: Op) -> Compute:
    def run(x: np.ndarray, shape: np.ndarray) -> np.ndarray:
        widths = [(0, 0)] * x.ndim
        axes = normalize_axes(op.attributes.get("axes", range(x.ndim)), x.ndim)
        for axis, size in zip(axes, integers(shape), strict=True):
            growth = size - x.shape[axis]
            before = math.trunc(growth / 2)
            widths[axis] = (before, growth - before)
        return pad(x, widths)

    return run


define(Operator("CenterCropPad", bind=_center_crop_pad, controls=(1,)))


def _tile(op: Op) -> Compute:
    def run(x: np.ndarray, repeats: np.ndarray, axis: np.ndarray | None = None) -> np.ndarray:
        if axis is not None:  # the first version repeats along one axis, and takes both numbers as floats
            chosen = normalize_axis(int(axis.item()), x.ndim)
            repeats = np.where(np.arange(x.ndim) == chosen, int(repeats.item()), 1)
        if repeats.size != x.ndim:
            raise ValueError(f"there are {repeats.size} repeats for a tensor of rank {x.ndim}")
        return np.tile(x, integers(repeats))

    return run


def _tile_shape(call: Call) -> PartialShape:
    if call.has(2):
        return [None] * len(call.shape())
    return [None if count is None else dim * count for dim, count in zip(call.shape(), call.sizes(1), strict=True)]


define(
    Operator(
        "Tile",
        bind=_tile,
        shape=_tile_shape,
        elements=lambda x, repeats, axis=None: x.size * math.prod(repeats.ravel().tolist()),
        backward=by_provenance,
        controls=(1, 2),
        numerics=Numerics.STEADY,
    )
)


def _depth_to_space(op: Op) -> Compute:
    block, blocks_first = required(op, "blocksize"), choice(op, "mode", "DCR", "CRD") == "DCR"

    def run(x: np.ndarray) -> np.ndarray:
        batch, channels, height, width = x.shape
        depth = channels // (block * block)
        if blocks_first:
            x = x.reshape(batch, block, block, depth, height, width).transpose(0, 3, 4, 1, 5, 2)
        else:
            x = x.reshape(batch, depth, block, block, height, width).transpose(0, 1, 4, 2, 5, 3)
        return x.reshape(batch, depth, height * block, width * block)

    return run


def _depth_to_space_shape(call: Call) -> PartialShape:
    (batch, channels, height, width), block = call.shape(), call.attribute("blocksize")
    return [batch, exact_quotient(channels, block * block), height * block, width * block]


def _depth_to_space_gradient(node: Backward) -> list[Term]:
    x, _, gradient = node.first()
    (batch, channels, height, width), block = x.sizes(), node.get("blocksize")
    blocks = gradient.reshape([batch, channels // (block * block), height, block, width, block])
    order = (0, 3, 5, 1, 2, 4) if node.get("mode", "DCR") == "DCR" else (0, 1, 3, 5, 2, 4)
    return [blocks.transpose(*order).reshape(x.shape())]


define(
    Operator(
        "DepthToSpace",
        bind=_depth_to_space,
        shape=_depth_to_space_shape,
        backward=_depth_to_space_gradient,
        numerics=Numerics.STEADY,
    )
)


def _space_to_depth(op: Op) -> Compute:
    block = required(op, "blocksize")
    order = (0, 3, 5, 1, 2, 4) if choice(op, "mode", "DCR", "CRD") == "DCR" else (0, 1, 3, 5, 2, 4)

    def run(x: np.ndarray) -> np.ndarray:
        batch, channels, height, width = x.shape
        x = x.reshape(batch, channels, height // block, block, width // block, block).transpose(order)
        return x.reshape(batch, channels * block * block, height // block, width // block)

    return run


def _space_to_depth_shape(call: Call) -> PartialShape:
    (batch, channels, height, width), block = call.shape(), call.attribute("blocksize")
    return [batch, channels * block * block, floor_quotient(height, block), floor_quotient(width, block)]


def _space_to_depth_gradient(node: Backward) -> list[Term]:
    return [node.first()[2].apply("DepthToSpace", **node.op.attributes)]


define(
    Operator(
        "SpaceToDepth",
        bind=_space_to_depth,
        shape=_space_to_depth_shape,
        backward=_space_to_depth_gradient,
        numerics=Numerics.STEADY,
    )
)


def _trilu(op: Op) -> Compute:
    triangle = np.triu if op.attributes.get("upper", 1) else np.tril

    def run(x: np.ndarray, k: np.ndarray | None = None) -> np.ndarray:
        reach = sum(x.shape[-2:])
        return triangle(x, 0 if k is None else min(max(k.item(), -reach), reach))

    return run


define(Operator("Trilu", bind=_trilu, shape=same_shape, backward=own_adjoint, numerics=Numerics.STEADY))
