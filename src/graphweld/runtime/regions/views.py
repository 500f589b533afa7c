"""Operators that a plan carries out by changing strides.

The host operator itself is run, on an object that has the few methods of an array that it needs. So it checks its
other inputs as it always does, and sizes may be lengths.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from graphweld.kernels.tensors import Shape, Tensor, broadcast_shapes
from graphweld.operators import View
from graphweld.runtime.host import Run

_BYTE = np.zeros(1, np.uint8)


@functools.lru_cache(256)
def stand_in(shape: Shape) -> np.ndarray:
    """An array that has a shape and takes no memory."""
    return np.ndarray(shape, np.uint8, _BYTE, 0, (0,) * len(shape))


def views_of(tensor: Tensor, view: View | None, run: Run, others: Sequence[Any]) -> list[Tensor | None]:
    """A result is None if the tensor has to be made dense first. The tensor must not be empty."""
    if view is not View.BROADCAST:
        return [result.tensor for result in run([_Strided(tensor), *others])]
    sizes = tuple(others[0].ravel().tolist())
    if any(size < 0 for size in sizes):
        raise ValueError("a size is negative")
    return [tensor.broadcast(broadcast_shapes(tensor.shape, sizes))]


class _Strided:
    def __init__(self, tensor: Any) -> None:
        self.tensor = tensor

    @property
    def shape(self) -> Shape:
        return self.tensor.shape

    @property
    def ndim(self) -> int:
        return len(self.tensor.shape)

    def reshape(self, *shape: Any) -> "_Strided":
        sizes, count = list(shape[0] if len(shape) == 1 else shape), self.tensor.size
        free = [axis for axis, size in enumerate(sizes) if size < 0]
        if len(free) == 1:
            sizes[free[0]] = count // max(-math.prod(sizes), 1)
        if len(free) > 1 or math.prod(sizes) != count:
            raise ValueError("the sizes do not fit")
        return _Strided(self.tensor.reshaped(sizes))

    def squeeze(self, axes: Sequence[int] | None = None) -> "_Strided":
        axes = [axis for axis, size in enumerate(self.shape) if size == 1] if axes is None else axes
        return self.reshape([size for axis, size in enumerate(self.shape) if axis not in axes])

    def transpose(self, order: Sequence[int] | None) -> "_Strided":
        order = range(self.ndim)[::-1] if order is None else [range(self.ndim)[axis] for axis in order]
        if sorted(order) != list(range(self.ndim)):
            raise ValueError("the order does not fit")
        return _Strided(self.tensor.transposed(order))

    def __getitem__(self, index: tuple[Any, ...]) -> "_Strided":
        shape, strides, shift = list(self.shape), list(self.tensor.strides), 0
        for axis, part in enumerate(part for part in index if part is not ...):
            if part != slice(None):
                start, shape[axis], step = _span(part, shape[axis])
                shift += start * strides[axis]
                strides[axis] *= step if shape[axis] > 1 else 1
        return _Strided(self.tensor.view(shape, strides, 0 if 0 in shape else shift))


def _span(part: slice, size: int) -> tuple[int, int, int]:
    """The first index, the count and the step, by Python's rules. `slice.indices` would pin a length."""
    step = 1 if part.step is None else int(part.step)
    ends = (0, size) if step > 0 else (size - 1, -1)
    low, high = ends if step > 0 else ends[::-1]
    start, stop = (
        end if bound is None else min(max(bound + size if bound < 0 else bound, low), high)
        for bound, end in zip((part.start, part.stop), ends, strict=True)
    )
    return start, max(stop - start if step == 1 else -((start - stop) // step), 0), step
