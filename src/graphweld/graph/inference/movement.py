"""Shape rules for the operators that move, select or create elements."""

import math

import numpy as np

from graphweld.graph.inference.facts import Call, PartialShape, axis_in, shape_rule, shapes_rule
from graphweld.operators.sizes import (
    Dim,
    UnknownError,
    broadcast,
    exact_quotient,
    floor_quotient,
    is_nonnegative,
    minimum,
    product,
    symbol,
)

# Exporters write "to the end" as the largest int32 or int64.
_NO_END = 2**31 - 1


@shape_rule("Shape")
def _shape(call: Call) -> PartialShape:
    if call.fact(0).shape is None:
        return [None]
    return [len(call.shape()[call.attribute("start", 0) : call.attribute("end")])]


@shape_rule("Size")
def _size(call: Call) -> PartialShape:
    return []


@shape_rule("ConstantOfShape")
def _constant_of_shape(call: Call) -> PartialShape:
    return call.sizes(0)


@shape_rule("Range")
def _range(call: Call) -> PartialShape:
    (start,), (limit,), (step,) = (call.sizes(index) for index in range(3))
    if any(item is None for item in (start, limit, step)):
        return [None]
    if isinstance(step, int) and isinstance(limit - start, int):
        return [max(-((start - limit) // step), 0)]
    if isinstance(step, int) and step > 0 and is_nonnegative(limit - start):
        return [floor_quotient(limit - start + step - 1, step)]
    # Rounding decides the length of a range of floats, so the count is left to the operator.
    return [None]


@shape_rule("Reshape")
def _reshape(call: Call) -> PartialShape:
    target, source = call.listed("shape", 1) or [], call.fact(0).shape
    if not call.attribute("allowzero", 0):
        target = [(source[axis] if source else None) if dim == 0 else dim for axis, dim in enumerate(target)]
    if -1 in target:
        axis = target.index(-1)
        others = target[:axis] + target[axis + 1 :]
        target[axis] = None
        if source is not None and None not in others and product(others) != 0:
            target[axis] = floor_quotient(product(source), product(others))
    return target


@shape_rule("Flatten")
def _flatten(call: Call) -> PartialShape:
    shape, axis = call.fact(0).shape, call.attribute("axis", 1)
    return [None, None] if shape is None else [product(shape[:axis]), product(shape[axis:])]


@shape_rule("Squeeze")
def _squeeze(call: Call) -> PartialShape:
    shape, axes = call.shape(), call.listed("axes", 1)
    if axes is None and call.fact(0).static_shape is not None:
        return [dim for dim in shape if dim != 1]
    if not axes:
        raise UnknownError
    if None in axes:
        return [None] * (len(shape) - len(axes))
    dropped = {axis_in(axis, len(shape)) for axis in axes}
    if any(isinstance(shape[axis], int) and shape[axis] != 1 for axis in dropped):
        raise ValueError("only an axis of size 1 can be squeezed")
    return [dim for axis, dim in enumerate(shape) if axis not in dropped]


@shape_rule("Unsqueeze")
def _unsqueeze(call: Call) -> PartialShape:
    shape, axes = list(call.shape()), call.listed("axes", 1) or []
    rank = len(shape) + len(axes)
    if None in axes:
        return [None] * rank
    for axis in sorted(axis_in(axis, rank) for axis in axes):
        shape.insert(axis, 1)
    return shape


@shape_rule("Transpose")
def _transpose(call: Call) -> PartialShape:
    order = call.attribute("perm")
    if order is not None and call.fact(0).shape is None:
        return [None] * len(order)
    shape = call.shape()
    if order is not None and sorted(order) != list(range(len(shape))):
        raise ValueError("perm is not a permutation of the axes")
    return shape[::-1] if order is None else [shape[axis] for axis in order]


@shape_rule("Expand")
def _expand(call: Call) -> PartialShape:
    shape, target = call.shape(), call.sizes(1)
    rank = max(len(shape), len(target))
    pairs = zip([1] * (rank - len(shape)) + list(shape), [1] * (rank - len(target)) + target, strict=True)
    return [
        broadcast(dim, wanted) if wanted is not None else dim if isinstance(dim, int) and dim != 1 else None
        for dim, wanted in pairs
    ]


@shape_rule("Tile")
def _tile(call: Call) -> PartialShape:
    if call.op.opset < 6:
        return [None] * len(call.shape())
    return [None if count is None else dim * count for dim, count in zip(call.shape(), call.sizes(1), strict=True)]


@shape_rule("Concat")
def _concat(call: Call) -> PartialShape:
    known = [fact.shape for fact in call.inputs if fact is not None and fact.shape is not None]
    rank, all_known = max(map(len, known)), len(known) == len(call.inputs)
    axis, shapes = axis_in(call.attribute("axis", 1), rank), [shape for shape in known if len(shape) == rank]
    # An operand that may have no length may be a placeholder, whose other sizes say nothing about the result's.
    filled = [shape for shape in shapes if is_nonnegative(shape[axis] - 1)]
    if not filled and (not all_known or len(shapes) < len(known)):
        if rank == 1 or len(shapes) < len(known):
            raise UnknownError
        return [None] * rank
    result: list[Dim | None]
    if filled:
        # These sizes are all equal, so take the plainest.
        columns = zip(*filled, strict=True)
        result = [min(dims, key=lambda dim: 0 if isinstance(dim, int) else len(str(dim))) for dims in columns]
    else:
        result = [dims[0] if len(set(dims)) == 1 else None for dims in zip(*shapes, strict=True)]
    result[axis] = sum(shape[axis] for shape in shapes) if all_known else None
    return result


@shapes_rule("Split")
def _split(call: Call) -> list[PartialShape]:
    shape, count = call.shape(), call.op.output_count
    axis = axis_in(call.attribute("axis", 0), len(shape))
    sizes = [None] * count if call.has(1) and call.fact(1).content is None else call.listed("split", 1)
    if not sizes:
        part = floor_quotient(shape[axis] + count - 1, count)
        sizes = [part] * (count - 1) + [part if call.op.opset < 18 else shape[axis] - part * (count - 1)]
    return [[*shape[:axis], size, *shape[axis + 1 :]] for size in sizes]


@shape_rule("Slice")
def _slice(call: Call) -> PartialShape:
    shape = call.shape()
    starts, ends = call.listed("starts", 1) or [], call.listed("ends", 2) or []
    axes = call.listed("axes", 3) or list(range(len(starts)))
    steps = call.listed("steps", 4) or [1] * len(starts)
    result: list[Dim | None] = list(shape)
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        if axis is None:
            return [None] * len(shape)
        result[axis] = None if None in (start, end, step) else _slice_length(shape[axis], start, end, step)
    return result


def _slice_length(dim: Dim, start: Dim, end: Dim, step: Dim) -> Dim:
    if isinstance(dim, int) and isinstance(start, int) and isinstance(end, int) and isinstance(step, int):
        # Going backwards, ONNX moves a start before the first element onto it, where Python gives nothing.
        return len(range(*slice(max(start, -dim), end, step).indices(dim)))
    low, high = _clamp(start, dim), _clamp(end, dim)
    forwards = isinstance(step, int) and step > 0
    if forwards and low is not None and high is not None and (low == 0 or high == dim or is_nonnegative(high - low)):
        return floor_quotient(high - low + step - 1, step)
    return symbol(f"slice({dim},{start},{end},{step})")


def _clamp(position: Dim, dim: Dim) -> Dim | None:
    if isinstance(position, int) and abs(position) >= _NO_END:
        return dim if position > 0 else 0
    if position == 0 or is_nonnegative(position):
        return 0 if position == 0 else minimum(position, dim)
    return dim - minimum(-position, dim) if isinstance(position, int) else None


@shape_rule("Pad")
def _pad(call: Call) -> PartialShape:
    shape, pads = call.shape(), call.listed("pads", 1) or []
    axes = call.listed("axes", 3) or range(len(shape))
    result: list[Dim | None] = list(shape)
    for axis, before, after in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        if axis is None:
            return [None] * len(shape)
        result[axis] = None if before is None or after is None else shape[axis] + before + after
    return result


@shape_rule("Gather")
def _gather(call: Call) -> PartialShape:
    shape = call.shape()
    axis = axis_in(call.attribute("axis", 0), len(shape))
    return [*shape[:axis], *call.shape(1), *shape[axis + 1 :]]


@shape_rule("GatherElements")
def _gather_elements(call: Call) -> PartialShape:
    return call.shape(1)


@shape_rule("GatherND")
def _gather_nd(call: Call) -> PartialShape:
    *leading, depth = call.shape(1)
    if not isinstance(depth, int):
        raise UnknownError
    return [*leading, *call.shape()[call.attribute("batch_dims", 0) + depth :]]


@shape_rule("NonZero")
def _non_zero(call: Call) -> PartialShape:
    return [len(call.fact(0).shape or ()) or None, None]


@shape_rule("NonMaxSuppression")
def _non_max_suppression(call: Call) -> PartialShape:
    return [None, 3]


@shape_rule("Compress")
def _compress(call: Call) -> PartialShape:
    if call.attribute("axis") is None:
        return [None]
    result: list[Dim | None] = list(call.shape())
    result[call.attribute("axis")] = None
    return result


@shape_rule("TopK")
def _top_k(call: Call) -> PartialShape:
    result: list[Dim | None] = list(call.shape())
    result[call.attribute("axis", -1)] = call.attribute("k") if call.op.opset < 10 else call.sizes(1)[0]
    return result


@shape_rule("Resize", "Upsample")
def _resize(call: Call) -> PartialShape:
    shape = call.shape()
    axes = [axis_in(axis, len(shape)) for axis in call.attribute("axes") or range(len(shape))]
    dims: list[Dim | None] = [None] * len(axes)
    scales_at = 2 if call.op.type == "Resize" and call.op.opset >= 11 else 1
    if call.has(3) and call.fact(3).shape != (0,):
        if call.attribute("keep_aspect_ratio_policy", "stretch") == "stretch":
            dims = call.sizes(3)
    elif call.attribute("coordinate_transformation_mode") != "tf_crop_and_resize":
        scales = call.listed("scales", scales_at) or []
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


@shape_rule("DepthToSpace")
def _depth_to_space(call: Call) -> PartialShape:
    (batch, channels, height, width), block = call.shape(), call.attribute("blocksize")
    return [batch, exact_quotient(channels, block * block), height * block, width * block]


@shape_rule("SpaceToDepth")
def _space_to_depth(call: Call) -> PartialShape:
    (batch, channels, height, width), block = call.shape(), call.attribute("blocksize")
    return [batch, channels * block * block, floor_quotient(height, block), floor_quotient(width, block)]
