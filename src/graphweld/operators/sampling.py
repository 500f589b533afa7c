"""Reading images at fractional positions."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from graphweld.operators.axes import along, integers
from graphweld.operators.dtypes import ElementType, widen, widened
from graphweld.operators.gradients import NoGradient, size_product, total
from graphweld.operators.op import Op
from graphweld.operators.record import Compute, Numerics, Operator
from graphweld.operators.registry import choice, define
from graphweld.operators.special import cubic_weight
from graphweld.operators.terms import Count, Term
from graphweld.operators.windows import resolve_window

if TYPE_CHECKING:
    from graphweld.autodiff.backward import Backward

# The neighbours of some positions on one axis: their indices, which are in range, and their weights.
Neighbours = list[tuple[np.ndarray, np.ndarray]]
# Positions are clamped to this, so that infinities convert to integers.
_FAR = 2.0**30


def _neighbours(places: np.ndarray, size: int, mode: str, padding: str, aligned: bool = False) -> Neighbours:
    places = np.clip(places, -_FAR, _FAR)
    if mode == "nearest":
        found = [(np.rint(places), np.ones_like(places))]
    elif mode.endswith("linear"):
        below = np.floor(places)
        found = [(below, 1 - (places - below)), (below + 1, places - below)]
    else:
        nearby = (np.floor(places) + offset for offset in (-1, 0, 1, 2))
        found = [(index, cubic_weight(np.abs(places - index), -0.75)) for index in nearby]
    neighbours = []
    for position, weight in found:
        index = np.nan_to_num(position).astype(np.intp)
        if padding == "zeros":
            weight = weight * ((index >= 0) & (index < size))
        elif padding == "reflection":
            # The mirror stands on the outer pixels' centres if corners are aligned, and otherwise on their edges.
            period = max(2 * (size - aligned), 1)
            index %= period
            index = np.where(index < size, index, period - index - (not aligned))
        neighbours.append((np.clip(index, 0, size - 1), weight))
    return neighbours


def _interpolated(image: np.ndarray, per_axis: Sequence[Neighbours]) -> np.ndarray:
    """Sample a (channel, *spatial) image. The result has the axes (channel, *positions)."""
    flat = image.reshape(len(image), math.prod(image.shape[1:]))
    result: Any = 0
    for corner in itertools.product(*per_axis):
        indices, weights = zip(*corner, strict=True)
        part = flat.take(np.ravel_multi_index(indices, image.shape[1:]), 1)
        result += part * functools.reduce(np.multiply, weights)
    return result


def _grid_sample(op: Op) -> Compute:
    mode = choice(op, "mode", "linear", "bilinear", "nearest", "cubic", "bicubic")
    padding = choice(op, "padding_mode", "zeros", "border", "reflection")
    aligned = bool(op.attributes.get("align_corners", 0))

    def run(x: np.ndarray, grid: np.ndarray) -> np.ndarray:
        if x.ndim < 3 or grid.ndim != x.ndim or grid.shape[-1] != x.ndim - 2 or len(grid) != len(x):
            raise ValueError(f"a grid of shape {grid.shape} does not fit an input of shape {x.shape}")
        result = np.empty(x.shape[:2] + grid.shape[1:-1], x.dtype)
        for item, image in enumerate(x):
            per_axis = []
            for axis, size in enumerate(x.shape[2:]):
                # The grid lists the innermost axis first.
                unit = grid[item, ..., -1 - axis] + 1
                places = unit / 2 * (size - 1) if aligned else (unit * size - 1) / 2
                per_axis.append(_neighbours(places, size, mode, padding, aligned))
            result[item] = _interpolated(image, per_axis)
        return result

    return widened(run)


def _taps(node: Backward, coordinate: Term, length: Count) -> list[tuple[Term, Term, Term]]:
    """`_neighbours` as terms: the index and the weight of each, and the weight's slope along the grid's coordinate."""
    aligned, padding = node.get("align_corners", 0), node.get("padding_mode", "zeros")
    size = length.cast(coordinate.dtype) if isinstance(length, Term) else coordinate.like(length)
    scale = (size - aligned) / 2
    places = ((coordinate + 1) * scale - (1 - aligned) / 2).apply("Clip", -_FAR, _FAR)
    below = places.apply("Floor")
    found = [(below, 1 - (places - below), -scale), (below + 1, places - below, scale)]
    if node.get("mode") == "nearest":
        found = [(places.apply("Round"), places.like(1), places.like(0))]
    taps = []
    for index, weight, slope in found:
        if padding == "zeros":
            is_inside = (index >= 0) & (index < size)
            weight, slope = weight.where(is_inside), slope.where(is_inside)
        elif padding == "reflection":
            period = (4 * scale).apply("Max", 1)
            index -= (index / period).apply("Floor") * period
            index = index.where(index < size, period - index - (1 - aligned))
        taps.append((index.where(index > 0).apply("Min", size - 1).cast(ElementType.INT64), weight, slope))
    return taps


def _grid_sample_gradient(node: Backward) -> list[Term]:
    (x, _, gradient), grid = node.first(), node.inputs[1]
    if "cubic" in node.get("mode", ""):
        raise NoGradient("only its linear and nearest modes have a gradient")
    (batch, channels, *sizes), points = x.sizes(), size_product(grid.sizes()[1:-1])
    image, gradient = x.reshape([batch, channels, size_product(sizes)]), gradient.reshape([batch, channels, points])
    listed = grid.reshape([batch, 1, points, len(sizes)])
    per_axis = [_taps(node, listed.apply("Gather", -1 - axis, axis=3), size) for axis, size in enumerate(sizes)]
    to_image, to_axes = image.full(0), [list[Term]() for _ in sizes]
    for corner in itertools.product(*per_axis):
        indices, weights, slopes = zip(*corner, strict=True)
        flat = total(index * size_product(sizes[axis + 1 :]) for axis, index in enumerate(indices))
        flat = flat.apply("Expand", gradient.shape())
        to_image = to_image.apply("ScatterElements", flat, math.prod(weights, start=gradient), axis=2, reduction="add")
        change = (image.apply("GatherElements", flat, axis=2) * gradient).sum([1])
        for axis, parts in enumerate(to_axes):
            parts.append(math.prod([*weights[:axis], slopes[axis], *weights[axis + 1 :]], start=change))
    first, *rest = (total(parts).apply("Unsqueeze", [3]) for parts in reversed(to_axes))
    return [to_image.reshape(x.shape()), first.apply("Concat", *rest, axis=3).reshape(grid.shape())]


define(Operator("GridSample", bind=_grid_sample, backward=_grid_sample_gradient, numerics=Numerics.STEADY))


def _affine_grid(op: Op) -> Compute:
    def centres(size: int) -> np.ndarray:
        return (
            np.linspace(-1, 1, size) if op.attributes.get("align_corners", 0) else (2 * np.arange(size) + 1) / size - 1
        )

    def run(theta: np.ndarray, size: np.ndarray) -> np.ndarray:
        spatial = integers(size)[2:]
        if theta.shape[1:] != (len(spatial), len(spatial) + 1):
            raise ValueError(f"matrices of shape {theta.shape} do not fit images of shape {integers(size)}")
        planes = np.meshgrid(*map(centres, spatial), indexing="ij")
        points = np.stack([*planes[::-1], np.ones(spatial)], -1).reshape(-1, len(spatial) + 1)
        return (points @ widen(theta).swapaxes(1, 2)).reshape(len(theta), *spatial, len(spatial))

    return widened(run)


def _affine_grid_gradient(node: Backward) -> list[Term]:
    """The grid of the identity has the points that each matrix multiplies."""
    (theta, _, gradient), size = node.first(), node.inputs[1]
    rank = size.builder.fixed_size(size.value, 0) - 2
    identity = theta.builder.term(theta.builder.constant(np.eye(rank, rank + 1, dtype=theta.dtype.numpy())[None]))
    points = identity.apply("AffineGrid", [1, size.apply("Slice", [1], [rank + 2])], **node.op.attributes)
    points = points.reshape([-1, rank]).apply("Pad", [0, 0, 0, 1], 1.0)
    return [gradient.reshape([theta.size(0), points.size(0), rank]).transpose(0, 2, 1) @ points]


define(Operator("AffineGrid", bind=_affine_grid, backward=_affine_grid_gradient, controls=(1,)))


def _deformable_conv(op: Op) -> Compute:
    groups, offset_groups = op.attributes.get("group", 1), op.attributes.get("offset_group", 1)

    def run(x: np.ndarray, weights: np.ndarray, offsets: np.ndarray, bias: Any = None, mask: Any = None) -> np.ndarray:
        window = resolve_window(op.attributes, x.shape[2:], weights.shape[2:])
        rank, tap_count, positions = x.ndim - 2, math.prod(window.kernel), math.prod(window.output_shape)
        expected = (len(x), offset_groups * tap_count * rank, *window.output_shape)
        if offsets.shape != expected:
            raise ValueError(f"the offsets have shape {offsets.shape}, but must have shape {expected}")
        if min(groups, offset_groups) < 1 or x.shape[1] != weights.shape[1] * groups or x.shape[1] % offset_groups:
            raise ValueError(f"weights of shape {weights.shape} and the groups do not fit an input of shape {x.shape}")
        taps = np.indices(window.kernel).reshape(rank, -1).T * window.dilations - window.pads_begin
        starts = np.indices(window.output_shape).reshape(rank, -1) * np.array(window.strides)[:, None]
        places = offsets.reshape(len(x), offset_groups, tap_count, rank, positions)
        places = places + (taps[..., None] + starts).astype(x.dtype)
        images = x.reshape(len(x), offset_groups, x.shape[1] // offset_groups, *x.shape[2:])
        columns = np.empty((*images.shape[:3], tap_count, positions), x.dtype)
        for part in np.ndindex(images.shape[:2]):
            per_axis = [
                _neighbours(places[part][:, axis], x.shape[2 + axis], "linear", "zeros") for axis in range(rank)
            ]
            columns[part] = _interpolated(images[part], per_axis)
        if mask is not None:
            columns *= mask.reshape(len(x), offset_groups, 1, tap_count, positions)
        matrices = weights.reshape(groups, len(weights) // groups, -1)
        result = matrices @ columns.reshape(len(x), groups, matrices.shape[2], positions)
        result = result.reshape(len(x), len(weights), *window.output_shape)
        return result if bias is None else result + along(bias, 1, result.ndim)

    return widened(run)


define(Operator("DeformConv", bind=_deformable_conv))
