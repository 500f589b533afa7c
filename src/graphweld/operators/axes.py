"""Reading axes and lists of integers."""

from collections.abc import Iterable

import numpy as np


def normalize_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise ValueError(f"axis {axis} is out of range for a tensor of rank {rank}")
    return axis + rank if axis < 0 else axis


def normalize_axes(axes: Iterable[int], rank: int) -> tuple[int, ...]:
    return tuple(normalize_axis(axis, rank) for axis in axes)


def integers(array: np.ndarray) -> list[int]:
    return array.ravel().tolist()


def along(vector: np.ndarray, axis: int, rank: int) -> np.ndarray:
    """A vector, shaped to broadcast along `axis` of a tensor of `rank`."""
    return vector.reshape((vector.size,) + (1,) * (rank - normalize_axis(axis, rank) - 1))
