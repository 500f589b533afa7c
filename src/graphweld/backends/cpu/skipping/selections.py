"""A Gather or a Slice that takes fixed rows along one axis."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from graphweld.rules import Builder, constant_of, input_at, is_op, rank_of, sizes_of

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
    start, end = _slice_parameter(node, "starts", 1, None), _slice_parameter(node, "ends", 2, None)
    sliced, step = _slice_parameter(node, "axes", 3, 0), _slice_parameter(node, "steps", 4, 1)
    if start is None or end is None or sliced is None or not step or not -rank <= sliced < rank:
        return None
    return Selection(sliced % rank, span=(start, end, step))


def sliced_axes(node: ir.Node) -> list[int] | None:
    """The axes that a Slice cuts, if they are fixed."""
    if input_at(node, 3) is not None or "axes" in node.attributes:
        return _slice_parameters(node, "axes", 3)
    count = (sizes_of(input_at(node, 1)) or (len(node.attributes.get_ints("starts", ())),))[0]
    return list(range(count)) if isinstance(count, int) and count else None


def _slice_parameter(node: ir.Node, name: str, index: int, default: int | None) -> int | None:
    if input_at(node, index) is None and name not in node.attributes:
        return default
    given = _slice_parameters(node, name, index) or ()
    return given[0] if len(given) == 1 else None


def _slice_parameters(node: ir.Node, name: str, index: int) -> list[int] | None:
    """They were attributes until opset 10."""
    if name in node.attributes:
        return list(node.attributes.get_ints(name, ()))
    array = _small_integers(node.inputs[index])
    return None if array is None else array.ravel().tolist()


def _small_integers(value: ir.Value | None) -> np.ndarray | None:
    array = constant_of(value)
    fits = array is not None and array.dtype.kind in "iu" and array.ndim < 2 and 0 < array.size <= _MOST_INDICES
    return array if fits else None
