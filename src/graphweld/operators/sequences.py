"""Sequences, which are lists that nobody changes, and optionals, which are None or their value."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from graphweld.operators.axes import integers, normalize_axis
from graphweld.operators.op import Op
from graphweld.operators.record import Compute, Operator
from graphweld.operators.registry import define, required
from graphweld.operators.slicing import split

if TYPE_CHECKING:
    import onnx_ir as ir

    from graphweld.graph.building import Builder
    from graphweld.graph.expansion.use import Use

Tensors = list[np.ndarray]


def _position(given: np.ndarray | None, length: int, last: int) -> int:
    position = last if given is None else given.item()
    if not -length <= position <= last:
        raise IndexError(f"position {position} is out of range for a sequence of length {length}")
    return position + length if position < 0 else position


def _insert(sequence: Tensors, tensor: np.ndarray, given: np.ndarray | None = None) -> Tensors:
    position = _position(given, len(sequence), len(sequence))
    return [*sequence[:position], tensor, *sequence[position:]]


def _erase(sequence: Tensors, given: np.ndarray | None = None) -> Tensors:
    position = _position(given, len(sequence), len(sequence) - 1)
    return [*sequence[:position], *sequence[position + 1 :]]


def _element_of(optional: Any) -> Any:
    if optional is None:
        raise ValueError("the optional is empty")
    return optional


def _element_at(sequence: Tensors, given: np.ndarray) -> np.ndarray:
    return sequence[_position(given, len(sequence), len(sequence) - 1)]


def _part_as_slice(build: Builder, use: Use) -> list[ir.Value] | None:
    """PyTorch exports `split` and `unbind` as sequences, which would stay in Python."""
    source, position = use[0].producer(), build.array_of(use[1])
    if source is None or (source.domain, source.op_type) != ("", "SplitToSequence") or source.inputs[0] is None:
        return None
    x, given = build.term(source.inputs[0]), [*source.inputs, None][1]
    axis, sizes = source.attributes.get_int("axis", 0), np.array(1) if given is None else build.array_of(given)
    if sizes is None or build.shape(use[1]) or sizes.min() < 1:
        return None
    if not sizes.ndim and sizes == 1:
        keeps_axis = source.attributes.get_int("keepdims", 1)  # see `_unbind`
        index = build.unsqueeze(use[1], [0]) if keeps_axis else use[1]
        return [build.op("Gather", x, index, axis=axis)]
    length = build.fixed_size(x.value, axis)
    bounds = [0, *np.cumsum(sizes).tolist()] if sizes.ndim else [*range(0, length, int(sizes)), length]
    if position is None or bounds[-1] != length or not -len(bounds) < position < len(bounds) - 1:
        return None
    return [build.slice(x.value, axis, bounds[:-1][position], bounds[1:][position])]


define(
    Operator("Optional", bind=lambda op: lambda value=None: value),
    Operator("OptionalGetElement", bind=lambda op: _element_of),
    Operator("OptionalHasElement", bind=lambda op: lambda optional=None: np.array(optional is not None)),
    Operator("SequenceEmpty", bind=lambda op: list),
    Operator("SequenceConstruct", bind=lambda op: lambda *tensors: list(tensors)),
    Operator("SequenceLength", bind=lambda op: lambda sequence: np.array(len(sequence), np.int64), flat=True),
    Operator("SequenceAt", bind=lambda op: _element_at, controls=(1,), expand=_part_as_slice),
    Operator("SequenceErase", bind=lambda op: _erase, controls=(1,)),
    Operator("SequenceInsert", bind=lambda op: _insert, controls=(2,)),
)


def _concat_from_sequence(op: Op) -> Compute:
    axis, stacks = required(op, "axis"), op.attributes.get("new_axis", 0)

    def run(sequence: Tensors) -> np.ndarray:
        if not sequence:
            raise ValueError("the sequence is empty")
        return np.stack(sequence, axis) if stacks else np.concatenate(sequence, axis)

    return run


def _split_to_sequence(op: Op) -> Compute:
    def run(x: np.ndarray, given: np.ndarray | None = None) -> Tensors:
        axis = normalize_axis(op.attributes.get("axis", 0), x.ndim)
        if given is not None and given.ndim:
            return split(x, integers(given), axis)
        size = 1 if given is None else given.item()
        if size < 1:
            raise ValueError(f"split is {size}, but must be positive")
        parts = split(x, [min(size, x.shape[axis] - start) for start in range(0, x.shape[axis], size)], axis)
        return (
            [part.squeeze(axis) for part in parts] if given is None and not op.attributes.get("keepdims", 1) else parts
        )

    return run


def _unbind(build: Builder, use: Use) -> list[ir.Value] | None:
    """ONNX would ignore `keepdims` here, but PyTorch's `unbind` relies on ONNX Runtime, which does not."""
    size = build.array_of(use.optional(1))
    if use.attribute("keepdims", 1) or size is None or size.ndim or size != 1 or use.widened:
        return None
    return [build.op("SplitToSequence", use[0], **use.op.attributes)]


define(
    Operator("ConcatFromSequence", bind=_concat_from_sequence),
    Operator("SplitToSequence", bind=_split_to_sequence, controls=(1,), expand=_unbind),
)
