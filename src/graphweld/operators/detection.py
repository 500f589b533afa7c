"""Operators on boxes: suppression and pooling over regions."""

import math
from typing import Any

import numpy as np

from graphweld.operators.dtypes import ElementType, widened
from graphweld.operators.op import Op
from graphweld.operators.record import Compute, Operator
from graphweld.operators.registry import choice, define, required

# Candidates are compared this many at a time, so that the Python loop touches only small rows.
_BLOCK = 128
# And with this many of the boxes already kept, so that the comparison stays in the cache.
_KEPT_BLOCK = 512
# A region that needs more samples than this on an axis is far larger than any feature map.
MOST_SAMPLES = 1 << 16


def _overlaps(first: np.ndarray, second: np.ndarray, threshold: float) -> np.ndarray:
    """Whether each box of `first` hides each of `second`. A box is a column: two low corners, two high, its area."""
    first = first[:, :, None]
    sides = np.minimum(first[2:4], second[2:4, None])
    sides -= np.maximum(first[:2], second[:2, None])
    # One side at zero is enough: a product that is negative hides nothing either.
    shared = np.maximum(sides[0], 0, out=sides[0])
    shared *= sides[1]
    union = np.add(first[4], second[4], out=sides[1])
    union -= shared
    return np.divide(shared, union, out=shared) > threshold


def _survivors(boxes: np.ndarray, limit: int, threshold: float) -> list[int]:
    """Greedy suppression among boxes that are sorted from best to worst."""
    kept: list[int] = []
    for start in range(0, boxes.shape[1], _BLOCK):
        block = np.arange(start, min(start + _BLOCK, boxes.shape[1]))
        for first in range(0, len(kept), _KEPT_BLOCK):
            better = boxes.take(kept[first : first + _KEPT_BLOCK], 1)
            block = block[~_overlaps(boxes.take(block, 1), better, threshold).any(1)]
        rivals = boxes.take(block, 1)
        hides, hidden = _overlaps(rivals, rivals, threshold), np.zeros(len(block), bool)
        for row, position in enumerate(block.tolist()):
            if not hidden[row]:
                kept.append(position)
                if len(kept) == limit:
                    return kept
                hidden |= hides[row]
    return kept


def _scalar(given: np.ndarray | None, default: Any) -> Any:
    return default if given is None or not given.size else given.flat[0]


def _non_max_suppression(op: Op) -> Compute:
    def run(boxes: np.ndarray, scores: np.ndarray, most: Any = None, overlap: Any = None, least: Any = None) -> Any:
        if scores.ndim != 3 or boxes.shape != (scores.shape[0], scores.shape[2], 4):
            raise ValueError(f"boxes of shape {boxes.shape} do not fit scores of shape {scores.shape}")
        limit, threshold, floor = _scalar(most, 0), _scalar(overlap, 0.0), _scalar(least, None)
        if not 0 <= threshold <= 1:
            raise ValueError(f"iou_threshold is {threshold}, but must be between 0 and 1")
        first, second = boxes.transpose(2, 0, 1).reshape(2, 2, *boxes.shape[:2])
        if op.attributes.get("center_point_box", 0):
            first, second = first - second / 2, first + second / 2
        low, high = np.minimum(first, second), np.maximum(first, second)
        table = np.concatenate([low, high, (high - low).prod(0, keepdims=True)])
        eligible = np.full(scores.shape, limit > 0) if floor is None or limit <= 0 else scores > floor
        selected = []
        for item, label in np.argwhere(eligible.any(2)).tolist():
            candidates = np.flatnonzero(eligible[item, label])
            candidates = candidates[np.argsort(-scores[item, label, candidates], kind="stable")]
            kept = candidates[_survivors(table[:, item].take(candidates, 1), limit, threshold)]
            selected += [(item, label, box) for box in kept.tolist()]
        return np.array(selected, np.int64).reshape(-1, 3)

    return run


define(
    Operator(
        "NonMaxSuppression",
        bind=_non_max_suppression,
        shape=lambda call: [None, 3],
        types=(ElementType.INT64,),
        controls=(0, 1, 2, 3, 4),
        data_dependent=True,
        flat=True,
    )
)


def _check_regions(x: np.ndarray, boxes: np.ndarray, items: np.ndarray) -> None:
    if x.ndim != 4 or boxes.shape != (items.size, 4) or items.ndim != 1:
        raise ValueError(f"{items.size} regions of shape {boxes.shape} do not fit an input of shape {x.shape}")
    if np.any((items < 0) | (items >= len(x))):
        raise IndexError(f"a region's batch index is out of range for a batch of {len(x)}")
    if not np.isfinite(boxes).all():
        raise ValueError("a region has a corner that is not finite")


def _bin_samples(start: Any, length: Any, bins: int, ratio: int, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Indices and weights of shape (bin, tap), with two taps for each bilinear sample on one axis."""
    count = ratio if ratio > 0 else max(math.ceil(length / bins), 0)
    if count > MOST_SAMPLES:
        raise ValueError(f"a region of length {length} is too large to sample")
    step = length / bins
    offsets = (np.arange(count, dtype=step.dtype) + 0.5) * step / max(count, 1)
    places = start + np.arange(bins, dtype=step.dtype)[:, None] * step + offsets
    inside = np.tile((places >= -1) & (places <= size), 2)
    places = np.clip(places, 0, size - 1)
    below = np.floor(places)
    indices = np.concatenate([below, np.minimum(below + 1, size - 1)], 1).astype(np.intp)
    return indices, np.concatenate([1 - (places - below), places - below], 1) * inside


def _averaging_matrix(indices: np.ndarray, weights: np.ndarray) -> tuple[slice, np.ndarray]:
    """The span of an axis that the samples read, and the matrix from that span to the bins."""
    first, last = indices.min(), indices.max()
    matrix = np.zeros((len(indices), last + 1 - first), weights.dtype)
    np.add.at(matrix, (np.arange(len(indices))[:, None], indices - first), weights / (indices.shape[1] // 2))
    return slice(first, last + 1), matrix


def _roi_align(op: Op) -> Compute:
    height, width = op.attributes.get("output_height", 1), op.attributes.get("output_width", 1)
    ratio, scale = op.attributes.get("sampling_ratio", 0), op.attributes.get("spatial_scale", 1.0)
    averages = choice(op, "mode", "avg", "max") == "avg"
    transformation = choice(op, "coordinate_transformation_mode", "half_pixel", "output_half_pixel")
    shifted = transformation == "half_pixel"
    if min(height, width) < 1:
        raise ValueError(f"the output size is {height}x{width}, but must be positive")

    def run(x: np.ndarray, boxes: np.ndarray, items: np.ndarray) -> np.ndarray:
        _check_regions(x, boxes, items)
        corners = boxes * scale - (0.5 if shifted else 0)
        sizes = np.maximum(corners[:, 2:] - corners[:, :2], -np.inf if shifted else 1)
        result = np.zeros((len(boxes), x.shape[1], height, width), x.dtype)
        for region, item in enumerate(items.tolist()):
            rows, row_weights = _bin_samples(corners[region, 1], sizes[region, 1], height, ratio, x.shape[2])
            columns, column_weights = _bin_samples(corners[region, 0], sizes[region, 0], width, ratio, x.shape[3])
            if not rows.size or not columns.size:
                continue
            if averages:
                # Bilinear sampling and averaging both split by axis, into two small matrix products.
                row_span, down = _averaging_matrix(rows, row_weights)
                column_span, across = _averaging_matrix(columns, column_weights)
                result[region] = down @ x[item, :, row_span, column_span] @ across.T
            else:
                taps = x[item].take(rows, 1).take(columns, 3) * np.multiply.outer(row_weights, column_weights)
                result[region] = taps.max((2, 4))
        return result

    return widened(run)


define(Operator("RoiAlign", bind=_roi_align))


def _bin_spans(first: np.float32, last: np.float32, bins: int, size: int) -> list[slice]:
    edges = np.arange(bins + 1, dtype=np.float32) * (max(last - first + 1, np.float32(1)) / bins)
    starts, ends = (np.clip(edge + first, 0, size).astype(int) for edge in (np.floor(edges[:-1]), np.ceil(edges[1:])))
    return [slice(start, end) for start, end in zip(starts, ends, strict=True)]


def _max_roi_pool(op: Op) -> Compute:
    height, width = required(op, "pooled_shape")

    def run(x: np.ndarray, regions: np.ndarray) -> np.ndarray:
        items, boxes = regions[:, 0].astype(np.int64), regions[:, 1:] * op.attributes.get("spatial_scale", 1.0)
        _check_regions(x, boxes, items)
        result = np.zeros((len(boxes), x.shape[1], height, width), x.dtype)
        for region, (left, top, right, bottom) in enumerate(np.trunc(boxes + np.copysign(0.5, boxes))):
            columns = _bin_spans(left, right, width, x.shape[3])
            for row, span in enumerate(_bin_spans(top, bottom, height, x.shape[2])):
                band = x[items[region], :, span]
                for column, part in enumerate(band[:, :, across] for across in columns):
                    if part.size:
                        result[region, :, row, column] = part.max((1, 2))
        return result

    return widened(run)


define(Operator("MaxRoiPool", bind=_max_roi_pool))
