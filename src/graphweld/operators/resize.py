"""Resize and Upsample, one axis at a time."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from graphweld.operators.axes import along, integers, normalize_axes, normalize_axis
from graphweld.operators.dtypes import is_integer, limits
from graphweld.operators.gradients import NoGradient
from graphweld.operators.op import Op
from graphweld.operators.record import Compute, Numerics, Operator
from graphweld.operators.registry import choice, define
from graphweld.operators.shapes import PartialShape
from graphweld.operators.sizes import Dim
from graphweld.operators.special import cubic_weight
from graphweld.operators.terms import Term

if TYPE_CHECKING:
    from graphweld.autodiff.backward import Backward
    from graphweld.graph.inference.facts import Call


_LONGEST_AXIS = 1 << 26  # its tables take tens of bytes a sample, even if the result is empty
_TRANSFORMATIONS = (
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
    "tf_crop_and_resize",
)

# A place this close to halfway is a tie that float32 has rounded.
_TIE = np.float64(1e-6)
_ROUNDINGS: dict[str, Compute] = {
    "round_prefer_floor": lambda place: np.ceil(place - 0.5 - _TIE),
    "round_prefer_ceil": lambda place: np.floor(place + 0.5 + _TIE),
    "floor": np.floor,
    "ceil": np.ceil,
}


class AxisSamples(NamedTuple):
    """Output `i` of `axis` is the sum of the inputs at `indices[i]` times `weights[i]`.

    Nearest sampling has one index a row and no weights. Where `outside` is true, the extrapolation value is used.
    """

    axis: int
    indices: np.ndarray
    weights: np.ndarray | None
    outside: np.ndarray | None


class Resizer:
    """The attributes of a Resize or an Upsample."""

    def __init__(self, op: Op) -> None:
        self._op = op
        self._mode = choice(op, "mode", "nearest", "linear", "bilinear", "cubic")
        self._transformation = choice(op, "coordinate_transformation_mode", *_TRANSFORMATIONS)
        self._rounding = choice(op, "nearest_mode", *_ROUNDINGS, "simple")
        self._policy = choice(op, "keep_aspect_ratio_policy", "stretch", "not_larger", "not_smaller")

    def samples(self, shape: Sequence[int], *controls: Any) -> list[AxisSamples]:
        """How to sample each axis that changes. `controls` are the node's inputs after the first."""
        given = [None if control is None or not control.size else control for control in controls]
        roi, scales, sizes = (*given, None, None, None)[:3]
        axes = normalize_axes(self._op.attributes.get("axes") or range(len(shape)), len(shape))
        lengths = [shape[axis] for axis in axes]
        factors, counts = self._targets(lengths, scales, sizes)
        if any(count > max(length, _LONGEST_AXIS) for count, length in zip(counts, lengths, strict=True)):
            raise ValueError(f"the sizes {counts} are past the limit of {_LONGEST_AXIS} for a resized axis")
        spans = [(0.0, 1.0)] * len(axes)
        if self._transformation == "tf_crop_and_resize" and roi is not None:
            if roi.size != 2 * len(axes):
                raise ValueError(f"{len(axes)} axes need a roi of {2 * len(axes)} numbers, not {roi.size}")
            spans = [(start, end) for start, end in roi.reshape(2, -1).T.tolist()]
        return [
            self._sample(axis, length, count, factor, span)
            for axis, length, count, factor, span in zip(axes, lengths, counts, factors, spans, strict=True)
            if count != length or factor != 1 or span != (0, 1)
        ]

    def _targets(self, lengths: list[int], scales: Any, sizes: Any) -> tuple[list[float], list[int]]:
        if scales is None and sizes is None:
            raise ValueError("either scales or sizes must be given")
        given = scales if sizes is None else sizes
        if given.shape != (len(lengths),):
            raise ValueError(f"there are {given.size} scales or sizes for {len(lengths)} axes")
        if sizes is None:
            if not np.all((scales > 0) & np.isfinite(scales)):
                raise ValueError(f"the scales {scales.tolist()} must be positive")
            # In float32, as exporters intend: 0.7 times 10 is 7.
            products = scales.astype(np.float32) * np.array(lengths, np.float32)
            exact = zip(scales, lengths, products, strict=True)
            return scales.tolist(), [length if scale == 1 else int(product) for scale, length, product in exact]
        counts = integers(sizes)
        if any(count < 0 or (count and not length) for count, length in zip(counts, lengths, strict=True)):
            raise ValueError(f"axes of sizes {lengths} cannot be resized to {counts}")
        factors = [count / length if length else 1.0 for count, length in zip(counts, lengths, strict=True)]
        if self._policy == "stretch":
            return factors, counts
        factor = min(factors) if self._policy == "not_larger" else max(factors)
        return [factor] * len(lengths), [int(factor * length + 0.5) for length in lengths]

    def _places(self, length: int, count: int, factor: float, span: tuple[float, float]) -> np.ndarray:
        """Where each output lies on the input's axis."""
        # Which neighbour wins a near tie depends on rounding, and models are checked against float32 runtimes.
        positions: np.ndarray = np.arange(count, dtype=np.float32 if self._mode == "nearest" else np.float64)
        match self._transformation:
            case "asymmetric":
                return positions / factor
            case "tf_half_pixel_for_nn":
                return (positions + 0.5) / factor
            case "align_corners":
                return positions * (length - 1) / max(count - 1, 1)
            case "pytorch_half_pixel" if count == 1:
                return positions
            case "half_pixel_symmetric":
                fraction = count / (positions.dtype.type(factor) * length)
                return length / 2 * (1 - fraction) + (positions + 0.5) / factor - 0.5
            case "tf_crop_and_resize" if count == 1:
                return positions + sum(span) / 2 * (length - 1)
            case "tf_crop_and_resize":
                return span[0] * (length - 1) + positions * (span[1] - span[0]) * (length - 1) / (count - 1)
        return (positions + 0.5) / factor - 0.5

    def _sample(self, axis: int, length: int, count: int, factor: float, span: tuple[float, float]) -> AxisSamples:
        if not count:
            return AxisSamples(axis, np.empty((0, 1), np.intp), None, None)
        attributes, places = self._op.attributes, self._places(length, count, factor, span)
        outside = (places < 0) | (places > length - 1) if self._transformation == "tf_crop_and_resize" else None
        if self._mode == "nearest":
            rounding = ("ceil" if factor < 1 else "floor") if self._rounding == "simple" else self._rounding
            indices, weights = _ROUNDINGS[rounding](places)[:, None], None
        else:
            # Against aliasing, the filter widens as the image shrinks.
            shrink = min(factor, 1) if attributes.get("antialias", 0) else 1
            support = (2 if self._mode == "cubic" else 1) / shrink
            reach = math.ceil(support)
            indices = np.floor(places)[:, None] + np.arange(1 - reach, reach + 1)
            distances = np.abs(indices - places[:, None]) * shrink
            if self._mode == "cubic":
                weights = cubic_weight(distances, attributes.get("cubic_coeff_a", -0.75))
            else:
                weights = np.maximum(1 - distances, 0)
            if attributes.get("exclude_outside", 0):
                weights[(indices < 0) | (indices >= length)] = 0
            totals = weights.sum(1, keepdims=True)
            weights /= np.where(totals == 0, 1, totals)
            if shrink < 1:  # taps beyond the filter only pad the table, and must not bring in a NaN
                first, last = np.floor(places - support) + 1, np.ceil(places + support) - 1
                indices = np.clip(indices, first[:, None], last[:, None])
        return AxisSamples(axis, np.clip(indices.astype(np.intp), 0, length - 1), weights, outside)


def _sampled(x: np.ndarray, samples: AxisSamples) -> np.ndarray:
    if samples.weights is None:
        return x.take(samples.indices[:, 0], samples.axis)
    x = x.astype(np.result_type(x, np.float32), copy=False)
    total = None
    for indices, weights in zip(samples.indices.T, samples.weights.T.astype(x.dtype), strict=True):
        part = x.take(indices, samples.axis)
        part *= along(weights, samples.axis, x.ndim)
        total = part if total is None else np.add(total, part, out=total)
    return np.asarray(total)


def _resize(op: Op) -> Compute:
    resizer = Resizer(op)

    def run(x: np.ndarray, *controls: Any) -> np.ndarray:
        result, changes = x, resizer.samples(x.shape, *controls)
        # Axes that shrink go first, and then inner ones, which are the slowest to index, while the tensor is small.
        for samples in sorted(changes, key=lambda item: (len(item.indices) > x.shape[item.axis], -item.axis)):
            result = _sampled(result, samples)
        for samples in changes:
            if samples.outside is not None:
                result[(slice(None),) * samples.axis + (samples.outside,)] = op.attributes.get("extrapolation_value", 0)
        if is_integer(x.dtype) and result.dtype != x.dtype:
            result = np.clip(np.rint(result), *limits(x.dtype))
        return result.astype(x.dtype, copy=False)

    return run


def _resize_shape(call: Call) -> PartialShape:
    shape = call.shape()
    axes = [normalize_axis(axis, len(shape)) for axis in call.attribute("axes") or range(len(shape))]
    dims: list[Dim | None] = [None] * len(axes)
    if call.has(3) and call.fact(3).shape != (0,):
        if call.attribute("keep_aspect_ratio_policy", "stretch") == "stretch":
            dims = call.sizes(3)
    elif call.attribute("coordinate_transformation_mode") != "tf_crop_and_resize":
        scales = call.listed(2) or []
        dims = [_scaled(shape[axis], scale) for axis, scale in zip(axes, scales, strict=True)]
    resized = dict(zip(axes, dims, strict=True))
    return [resized.get(axis, dim) for axis, dim in enumerate(shape)]


def _scaled(dim: Dim, scale: float | None) -> Dim | None:
    if scale is None:
        return None
    if isinstance(dim, int):
        # Runtimes multiply in either precision, so a size on which the two disagree is left open.
        size = math.floor(dim * scale)
        return size if size == math.floor(np.float32(dim) * np.float32(scale)) else None
    return dim * int(scale) if scale == int(scale) else None


def _resize_elements(x: np.ndarray, *rest: np.ndarray | None) -> float:
    # The last operand that is not empty holds the scales or the sizes. Sizes for some axes only give a lower bound.
    last = [operand for operand in rest if operand is not None and operand.size][-1]
    return math.prod(last.tolist()) * (1 if last.dtype.kind == "i" else x.size)


def _is_given(term: Term | None) -> bool:
    return term is not None and not (isinstance(count := term.size(0), int) and count == 0)


def _resize_gradient(node: Backward) -> list[Term]:
    """Resize is linear on each axis. Resizing an identity matrix gives that axis's matrix, in every mode."""
    x, y, gradient = node.first()
    attributes = dict(node.op.attributes)
    if attributes.get("coordinate_transformation_mode") == "tf_crop_and_resize":
        raise NoGradient("tf_crop_and_resize has no gradient")
    if attributes.pop("keep_aspect_ratio_policy", "stretch") != "stretch":
        raise NoGradient("only the keep_aspect_ratio_policy 'stretch' has a gradient")
    scales = None if _is_given(node.input(3)) else node.inputs[2]
    for position, axis in enumerate(normalize_axes(attributes.pop("axes", None) or range(x.rank), x.rank)):
        if _is_unchanged(x, y, axis, scales, position):
            continue
        size = x.size(axis)
        count = x.like([size]).reshape([])
        numbers = count.like(0).apply("Range", count, 1)
        identity = numbers.reshape([1, 1, size, 1]).equals(numbers).cast(x.dtype)
        controls: list[Any] = [None, [1, 1, size, y.size(axis)]]
        if scales is not None:
            ones = scales.full(1, [3])
            controls = [ones.apply("Concat", scales.apply("Gather", [position]), axis=0)]
        matrix = identity.apply("Resize", None, *controls, **attributes).apply("Squeeze", [0, 1])
        order = list(range(x.rank))
        order[axis], order[-1] = order[-1], order[axis]
        gradient = (gradient.transpose(*order) @ matrix.transpose(1, 0)).transpose(*order)
    return [gradient]


def _is_unchanged(x: Term, y: Term, axis: int, scales: Term | None, position: int) -> bool:
    if scales is not None:
        return scales.constant is not None and scales.constant[position] == 1
    return x.dims is not None and y.dims is not None and x.dims[axis] == y.dims[axis]


define(
    Operator(
        "Resize",
        bind=_resize,
        shape=_resize_shape,
        elements=_resize_elements,
        backward=_resize_gradient,
        controls=(1, 2, 3),
        numerics=Numerics.STEADY,
    ),
    Operator(
        "Upsample",
        bind=_resize,
        shape=_resize_shape,
        elements=_resize_elements,
        controls=(1, 2),
        numerics=Numerics.STEADY,
    ),
)
