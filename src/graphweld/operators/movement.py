"""Operators that reshape, cut, join and pad tensors without looking at their values."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from graphweld.operators.axes import integers, normalize_axes, normalize_axis
from graphweld.operators.op import Op
from graphweld.operators.registry import Compute, choice, implements, required


def _attribute_or_input(op: Op, name: str, given: np.ndarray | None) -> Any:
    """A list of integers that later opsets moved from an attribute to an input."""
    return op.attributes.get(name) if given is None else integers(given)


@implements("Identity")
def _identity(op: Op) -> Compute:
    return lambda x: x


@implements("Reshape")
def _reshape(op: Op) -> Compute:
    zero_copies = not op.attributes.get("allowzero", 0)

    def run(x: np.ndarray, shape: np.ndarray | None = None) -> np.ndarray:
        sizes = _attribute_or_input(op, "shape", shape)
        if sizes and min(sizes) < -1:
            raise ValueError(f"the shape {sizes} has a size below -1")
        if zero_copies and 0 in sizes:
            if 0 in sizes[x.ndim :]:
                raise ValueError(f"the shape {sizes} copies an axis that a tensor of shape {x.shape} lacks")
            sizes = [size or x.shape[axis] for axis, size in enumerate(sizes)]
        return x.reshape(sizes)

    return run


@implements("Flatten")
def _flatten(op: Op) -> Compute:
    axis = op.attributes.get("axis", 1)

    def run(x: np.ndarray) -> np.ndarray:
        cut = axis if axis == x.ndim else normalize_axis(axis, x.ndim)
        return x.reshape(math.prod(x.shape[:cut]), math.prod(x.shape[cut:]))

    return run


@implements("Squeeze")
def _squeeze(op: Op) -> Compute:
    def run(x: np.ndarray, axes: np.ndarray | None = None) -> np.ndarray:
        chosen = _attribute_or_input(op, "axes", axes)
        return x.squeeze(tuple(set(normalize_axes(chosen, x.ndim)))) if chosen else x.squeeze()

    return run


@implements("Unsqueeze")
def _unsqueeze(op: Op) -> Compute:
    def run(x: np.ndarray, axes: np.ndarray | None = None) -> np.ndarray:
        chosen = required(op, "axes") if axes is None else integers(axes)
        positions = sorted(normalize_axes(chosen, x.ndim + len(chosen)))
        if len(set(positions)) < len(positions):
            raise ValueError(f"the axes {chosen} repeat")
        shape = list(x.shape)
        for position in positions:
            shape.insert(position, 1)
        return x.reshape(shape)

    return run


@implements("Transpose")
def _transpose(op: Op) -> Compute:
    order = op.attributes.get("perm")
    return lambda x: x.transpose(order)


@implements("Expand")
def _expand(op: Op) -> Compute:
    def run(x: np.ndarray, shape: np.ndarray) -> np.ndarray:
        sizes = tuple(integers(shape))
        return x if sizes == x.shape else np.broadcast_to(x, np.broadcast_shapes(x.shape, sizes))

    return run


@implements("Tile")
def _tile(op: Op) -> Compute | None:
    def run(x: np.ndarray, repeats: np.ndarray) -> np.ndarray:
        if repeats.size != x.ndim:
            raise ValueError(f"there are {repeats.size} repeats for a tensor of rank {x.ndim}")
        return np.tile(x, integers(repeats))

    return run if op.opset >= 6 else None


def is_placeholder(shape: tuple[object, ...], axis: int) -> bool:
    """Exporters join operands of no length whose other axes do not fit, and Concat skips them."""
    return shape == (0,) or (-len(shape) <= axis < len(shape) and shape[axis] == 0)


@implements("Concat")
def _concat(op: Op) -> Compute:
    axis = required(op, "axis") if op.opset >= 4 else op.attributes.get("axis", 1)

    def run(*parts: np.ndarray) -> np.ndarray:
        try:
            return np.concatenate(parts, axis)
        except ValueError:
            filled = [part for part in parts if not is_placeholder(part.shape, axis)]
            return np.concatenate(filled or [max(parts, key=np.ndim)], axis)

    return run


def split(x: np.ndarray, sizes: Sequence[int], axis: int) -> list[np.ndarray]:
    if sum(sizes) != x.shape[axis] or min(sizes, default=0) < 0:
        raise ValueError(f"an axis of size {x.shape[axis]} cannot be split into {list(sizes)}")
    before = (slice(None),) * axis
    bounds = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return [x[(*before, slice(start, end))] for start, end in bounds]


@implements("Split", many=True)
def _split(op: Op) -> Compute:
    count = op.output_count

    def run(x: np.ndarray, given: np.ndarray | None = None) -> list[np.ndarray]:
        axis = normalize_axis(op.attributes.get("axis", 0), x.ndim)
        sizes = _attribute_or_input(op, "split", given)
        if not sizes:
            length = x.shape[axis]
            if op.opset < 18 and length % count:
                raise ValueError(f"an axis of size {length} cannot be split into {count} equal parts")
            part = -(-length // count)
            sizes = [max(0, min(part, length - index * part)) for index in range(count)]
        if len(sizes) != count:
            raise ValueError(f"there are {len(sizes)} sizes for {count} outputs")
        return split(x, sizes, axis)

    return run


def _sliced(x: np.ndarray, starts: Any, ends: Any, axes: Any, steps: Any) -> np.ndarray:
    axes = range(len(starts)) if axes is None else axes
    steps = [1] * len(starts) if steps is None else steps
    if not len(starts) == len(ends) == len(axes) == len(steps):
        raise ValueError("starts, ends, axes and steps differ in length")
    index: list[Any] = [slice(None)] * x.ndim
    for start, end, axis, step in zip(starts, ends, normalize_axes(axes, x.ndim), steps, strict=True):
        # Going backward from before the first element, Python takes nothing and ONNX takes that element.
        index[axis] = slice(max(start, -x.shape[axis]), end, step)
    return x[(*index, ...)]


@implements("Slice")
def _slice(op: Op) -> Compute:
    if op.opset < 10:
        bounds = required(op, "starts"), required(op, "ends"), op.attributes.get("axes"), None
        return lambda x: _sliced(x, *bounds)

    def run(x: np.ndarray, starts: np.ndarray, ends: np.ndarray, axes: Any = None, steps: Any = None) -> np.ndarray:
        chosen, strides = None if axes is None else integers(axes), None if steps is None else integers(steps)
        return _sliced(x, integers(starts), integers(ends), chosen, strides)

    return run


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


@implements("Pad")
def _pad(op: Op) -> Compute:
    mode = choice(op, "mode", "constant", "reflect", "edge", "wrap")

    def run(x: np.ndarray, pads: Any = None, value: Any = None, axes: Any = None) -> np.ndarray:
        amounts = required(op, "pads" if op.opset > 1 else "paddings") if pads is None else integers(pads)
        chosen = range(x.ndim) if axes is None else normalize_axes(integers(axes), x.ndim)
        if len(amounts) != 2 * len(chosen):
            raise ValueError(f"{len(chosen)} axes need {2 * len(chosen)} pads, not {len(amounts)}")
        widths = [(0, 0)] * x.ndim
        for position, axis in enumerate(chosen):
            widths[axis] = (amounts[position], amounts[position + len(chosen)])
        if value is None or not value.size:
            return pad(x, widths, mode, op.attributes.get("value", "" if x.dtype == object else 0))
        return pad(x, widths, mode, value.reshape(()))

    return run


@implements("CenterCropPad")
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


@implements("DepthToSpace")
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


@implements("SpaceToDepth")
def _space_to_depth(op: Op) -> Compute:
    block = required(op, "blocksize")
    order = (0, 3, 5, 1, 2, 4) if choice(op, "mode", "DCR", "CRD") == "DCR" else (0, 1, 3, 5, 2, 4)

    def run(x: np.ndarray) -> np.ndarray:
        batch, channels, height, width = x.shape
        x = x.reshape(batch, channels, height // block, block, width // block, block).transpose(order)
        return x.reshape(batch, channels * block * block, height // block, width // block)

    return run


@implements("Trilu")
def _trilu(op: Op) -> Compute:
    triangle = np.triu if op.attributes.get("upper", 1) else np.tril

    def run(x: np.ndarray, k: np.ndarray | None = None) -> np.ndarray:
        reach = sum(x.shape[-2:])
        return triangle(x, 0 if k is None else min(max(k.item(), -reach), reach))

    return run
