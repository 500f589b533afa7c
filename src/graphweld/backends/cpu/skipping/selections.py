"""A Gather or a Slice that takes fixed rows along one axis."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from graphweld.rules import Builder, constant_of, input_at, integers_at, is_op, rank_of, sizes_of

_MOST_INDICES = 256


@dataclass(frozen=True)
class Selection:
    """Either `indices`, or a `span` of start, end and step. A Gather with a scalar index also drops the axis."""

    axis: int
    indices: tuple[int, ...] | None = None
    span: tuple[int, int, int] = (0, 0, 1)
    drops_axis: bool = False

    def rows(self, count: int) -> range | tuple[int, ...]:
        return range(count)[slice(*self.span)] if self.indices is None else self.indices

    def apply(self, build: Builder, value: ir.Value, axis: int) -> ir.Value:
        """Take the same rows along an axis of another value, and keep that axis."""
        if self.indices is not None:
            return build.op("Gather", value, list(self.indices), axis=axis)
        start, end, step = self.span
        if step == 1:
            return build.slice(value, axis, start, end)
        return build.op("Slice", value, [start], [end], [axis], [step])


def selection_of(node: ir.Node) -> Selection | None:
    rank = rank_of(input_at(node, 0)) if is_op(node, "Gather", "Slice") else None
    if not rank:
        return None
    if node.op_type == "Gather":
        indices, axis = _small_integers(input_at(node, 1)), node.attributes.get_int("axis", 0)
        if indices is None or not -rank <= axis < rank:
            return None
        return Selection(axis % rank, tuple(indices.ravel().tolist()), drops_axis=indices.ndim == 0)
    start, end = _slice_parameter(node, 1, None), _slice_parameter(node, 2, None)
    sliced, step = _slice_parameter(node, 3, 0), _slice_parameter(node, 4, 1)
    if start is None or end is None or sliced is None or not step or not -rank <= sliced < rank:
        return None
    return Selection(sliced % rank, span=(start, end, step))


def sliced_axes(node: ir.Node) -> list[int] | None:
    """The axes that a Slice cuts, if they are fixed."""
    if (axes := integers_at(node, 3)) != []:
        return axes
    count = (sizes_of(input_at(node, 1)) or (len(integers_at(node, 1) or ()),))[0]
    return list(range(count)) if isinstance(count, int) and count else None


def _slice_parameter(node: ir.Node, index: int, default: int | None) -> int | None:
    given = integers_at(node, index)
    return None if given is None or len(given) > 1 else given[0] if given else default


def _small_integers(value: ir.Value | None) -> np.ndarray | None:
    array = constant_of(value)
    fits = array is not None and array.dtype.kind in "iu" and array.ndim < 2 and 0 < array.size <= _MOST_INDICES
    return array if fits else None
