"""Reading images at fractional positions."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from graphweld.operators.axes import along, integers
from graphweld.operators.dtypes import widen, widened
from graphweld.operators.op import Op
from graphweld.operators.record import Compute, Numerics, Operator
from graphweld.operators.registry import choice, define
from graphweld.operators.special import cubic_weight
from graphweld.operators.windows import resolve_window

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
    total: Any = 0
    for corner in itertools.product(*per_axis):
        indices, weights = zip(*corner, strict=True)
        part = flat.take(np.ravel_multi_index(indices, image.shape[1:]), 1)
        total += part * functools.reduce(np.multiply, weights)
    return total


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


define(Operator("GridSample", bind=_grid_sample, numerics=Numerics.STEADY))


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


define(Operator("AffineGrid", bind=_affine_grid, controls=(1,)))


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
