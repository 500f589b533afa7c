"""Cutting tensors along an axis, and joining them."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from graphweld.operators.axes import integers, normalize_axes, normalize_axis
from graphweld.operators.gradients import by_provenance
from graphweld.operators.op import Op
from graphweld.operators.record import Compute, Numerics, Operator, View
from graphweld.operators.registry import define, required
from graphweld.operators.shapes import PartialShape
from graphweld.operators.sizes import Dim, UnknownError, floor_quotient, is_nonnegative, minimum, symbol
from graphweld.operators.terms import Count, Term

if TYPE_CHECKING:
    from graphweld.autodiff.backward import Backward
    from graphweld.graph.inference.facts import Call


# Exporters write "to the end" as the largest int32 or int64.
_NO_END = 2**31 - 1


def _sliced(x: np.ndarray, starts: Any, ends: Any, axes: Any, steps: Any) -> np.ndarray:
    axes = range(len(starts)) if axes is None else axes
    steps = [1] * len(starts) if steps is None else steps
    if not len(starts) == len(ends) == len(axes) == len(steps):
        raise ValueError("starts, ends, axes and steps differ in length")
    index: list[Any] = [slice(None)] * x.ndim
    for start, end, axis, step in zip(starts, ends, normalize_axes(axes, x.ndim), steps, strict=True):
        index[axis] = _as_slice(x.shape[axis], start, end, step)
    return x[(*index, ...)]


def _as_slice(size: int, start: int, end: int, step: int) -> slice:
    # Going backward from before the first element, Python takes nothing and ONNX takes that element.
    # ONNX Runtime reads "to the end" in either direction, and exporters rely on it.
    return slice(max(start, -size), None if step < 0 and end in (_NO_END, 2**63 - 1) else end, step)


def _slice(op: Op) -> Compute:
    def run(x: np.ndarray, starts: np.ndarray, ends: np.ndarray, axes: Any = None, steps: Any = None) -> np.ndarray:
        chosen, strides = None if axes is None else integers(axes), None if steps is None else integers(steps)
        return _sliced(x, integers(starts), integers(ends), chosen, strides)

    return run


def _slice_shape(call: Call) -> PartialShape:
    shape = call.shape()
    starts, ends = call.listed(1) or [], call.listed(2) or []
    axes = call.listed(3) or list(range(len(starts)))
    steps = call.listed(4) or [1] * len(starts)
    result: list[Dim | None] = list(shape)
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        if axis is None:
            return [None] * len(shape)
        result[axis] = None if None in (start, end, step) else _slice_length(shape[axis], start, end, step)
    return result


def _slice_length(dim: Dim, start: Dim, end: Dim, step: Dim) -> Dim:
    if isinstance(dim, int) and isinstance(start, int) and isinstance(end, int) and isinstance(step, int):
        return len(range(*_as_slice(dim, start, end, step).indices(dim)))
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


def _slice_gradient(node: Backward) -> list[Term | None]:
    x, y, gradient = node.first()
    starts, axes, strides = (node.input(position) for position in (1, 3, 4))
    known = all(part is None or part.constant is not None for part in (starts, axes, strides))
    if not known or x.dims is None or (strides is not None and (strides.constant != 1).any()):
        return list(by_provenance(node))
    before: list[Count] = [0] * x.rank
    for axis, start in zip(range(x.rank) if axes is None else integers(axes.constant), starts.constant, strict=False):
        before[axis] = _clamped(int(start), x.size(axis))
    margins = y.like(before)
    return [gradient.apply("Pad", [margins, x.shape() - y.shape() - margins])]


def _clamped(start: int, size: Count) -> Count:
    if isinstance(size, int):
        return min(start, size) if start >= 0 else max(start + size, 0)
    if start == 0:
        return 0
    return size.where(size < start, start) if start > 0 else (size + start).where(size + start > 0)


SLICE = Operator(
    "Slice", bind=_slice, shape=_slice_shape, backward=_slice_gradient, view=View.SLICE, controls=(1, 2, 3, 4)
)
define(SLICE)


def split(x: np.ndarray, sizes: Sequence[int], axis: int) -> list[np.ndarray]:
    if sum(sizes) != x.shape[axis] or min(sizes, default=0) < 0:
        raise ValueError(f"an axis of size {x.shape[axis]} cannot be split into {list(sizes)}")
    before = (slice(None),) * axis
    bounds = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return [x[(*before, slice(start, end))] for start, end in bounds]


def _split(op: Op) -> Compute:
    count = op.output_count

    def run(x: np.ndarray, given: np.ndarray | None = None) -> list[np.ndarray]:
        axis = normalize_axis(op.attributes.get("axis", 0), x.ndim)
        sizes = None if given is None else integers(given)
        if not sizes:
            length = x.shape[axis]
            if op.attributes.get("equal_parts") and length % count:
                raise ValueError(f"an axis of size {length} cannot be split into {count} equal parts")
            part = -(-length // count)
            sizes = [max(0, min(part, length - index * part)) for index in range(count)]
        if len(sizes) != count:
            raise ValueError(f"there are {len(sizes)} sizes for {count} outputs")
        return split(x, sizes, axis)

    return run


def _split_shape(call: Call) -> list[PartialShape]:
    shape, count = call.shape(), call.op.output_count
    axis = normalize_axis(call.attribute("axis", 0), len(shape))
    sizes = [None] * count if call.has(1) and call.fact(1).content is None else call.listed(1)
    if not sizes:
        part = floor_quotient(shape[axis] + count - 1, count)
        sizes = [part] * (count - 1) + [part if call.attribute("equal_parts") else shape[axis] - part * (count - 1)]
    return [[*shape[:axis], size, *shape[axis + 1 :]] for size in sizes]


def _split_gradient(node: Backward) -> list[Term]:
    first, *rest = (gradient or part.full(0) for part, gradient in zip(node.outputs, node.gradients, strict=True))
    return [first.apply("Concat", *rest, axis=node.get("axis", 0))]


define(
    Operator(
        "Split",
        bind=_split,
        many=True,
        shapes=_split_shape,
        backward=_split_gradient,
        view=View.SLICE,
        controls=(1,),
    )
)


def is_placeholder(shape: tuple[object, ...], axis: int) -> bool:
    """Exporters join operands of no length whose other axes do not fit, and Concat skips them."""
    return shape == (0,) or (-len(shape) <= axis < len(shape) and shape[axis] == 0)


def _concat(op: Op) -> Compute:
    axis = required(op, "axis")

    def run(*parts: np.ndarray) -> np.ndarray:
        try:
            return np.concatenate(parts, axis)
        except ValueError:
            filled = [part for part in parts if not is_placeholder(part.shape, axis)]
            return np.concatenate(filled or [max(parts, key=np.ndim)], axis)

    return run


def _concat_shape(call: Call) -> PartialShape:
    known = [fact.shape for fact in call.inputs if fact is not None and fact.shape is not None]
    rank, all_known = max(map(len, known)), len(known) == len(call.inputs)
    axis, shapes = normalize_axis(call.attribute("axis", 1), rank), [shape for shape in known if len(shape) == rank]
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


def _concat_gradient(node: Backward) -> list[Term]:
    _, y, gradient = node.first()
    lengths = y.like([part.size(node.get("axis")) for part in node.inputs])
    return gradient.apply_all("Split", lengths, count=len(node.inputs), axis=node.get("axis"))


define(
    Operator(
        "Concat",
        bind=_concat,
        shape=_concat_shape,
        backward=_concat_gradient,
        numerics=Numerics.STEADY,
        lengthens=lambda op: [(0, 0, op.attributes.get("axis", 1))],
    )
)
