"""Sequences, which are lists that nobody changes, and optionals, which are None or their value."""

from typing import Any

import numpy as np

from graphweld.operators.axes import integers, normalize_axis
from graphweld.operators.movement import split
from graphweld.operators.op import Op
from graphweld.operators.registry import Compute, implements, required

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


_WITHOUT_ATTRIBUTES: dict[str, Compute] = {
    "Optional": lambda value=None: value,
    "OptionalGetElement": _element_of,
    "OptionalHasElement": lambda optional=None: np.array(optional is not None),
    "SequenceAt": lambda sequence, given: sequence[_position(given, len(sequence), len(sequence) - 1)],
    "SequenceConstruct": lambda *tensors: list(tensors),
    "SequenceEmpty": list,
    "SequenceErase": _erase,
    "SequenceInsert": _insert,
    "SequenceLength": lambda sequence: np.array(len(sequence), np.int64),
}


@implements(*_WITHOUT_ATTRIBUTES)
def _without_attributes(op: Op) -> Compute:
    return _WITHOUT_ATTRIBUTES[op.type]


@implements("ConcatFromSequence")
def _concat_from_sequence(op: Op) -> Compute:
    axis, stacks = required(op, "axis"), op.attributes.get("new_axis", 0)

    def run(sequence: Tensors) -> np.ndarray:
        if not sequence:
            raise ValueError("the sequence is empty")
        return np.stack(sequence, axis) if stacks else np.concatenate(sequence, axis)

    return run


@implements("SplitToSequence")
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
