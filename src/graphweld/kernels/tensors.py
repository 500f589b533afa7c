"""Tensors as a plan sees them: strided views of buffers that have no address yet."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

Shape = tuple[int, ...]


class Buffer:
    """Lives in the arena, unless it is a `constant` or an array that each run puts in a `slot`."""

    __slots__ = ("constant", "first_use", "is_joint", "last_use", "offset", "size", "slot", "writer")

    def __init__(self, size: int, slot: int = 0, constant: np.ndarray | None = None) -> None:
        self.size, self.slot, self.constant = size, slot, constant
        self.offset = 0 if constant is None else constant.ctypes.data
        self.first_use = self.last_use = self.writer = -1
        self.is_joint = False  # a call may read one part of it while it writes another


class Tensor:
    """Strides and the offset are in bytes. The stride of an axis of size 1 means nothing."""

    __slots__ = ("buffer", "dtype", "offset", "shape", "strides")

    def __init__(self, buffer: Buffer, dtype: np.dtype, shape: Shape, strides: Shape, offset: int = 0) -> None:
        self.buffer, self.dtype, self.shape, self.strides, self.offset = buffer, dtype, shape, strides, offset

    @classmethod
    def of_constant(cls, array: np.ndarray) -> "Tensor":
        return cls(Buffer(array.nbytes, constant=array), array.dtype, array.shape, array.strides)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def view(self, shape: Sequence[int], strides: Sequence[int], shift: int = 0) -> "Tensor":
        return Tensor(self.buffer, self.dtype, tuple(shape), tuple(strides), self.offset + shift)

    def pinned(self) -> "Tensor":
        """With plain numbers for any lengths."""
        shape, strides = (tuple(map(int, sizes)) for sizes in (self.shape, self.strides))
        return Tensor(self.buffer, self.dtype, shape, strides, int(self.offset))

    def transposed(self, order: Sequence[int]) -> "Tensor":
        return self.view([self.shape[axis] for axis in order], [self.strides[axis] for axis in order])

    def swapped(self) -> "Tensor":
        """The last two axes change places."""
        rank = len(self.shape)
        return self.transposed((*range(rank - 2), rank - 1, rank - 2))

    def narrowed(self, axis: int, start: int, count: int) -> "Tensor":
        return self.view((*self.shape[:axis], count, *self.shape[axis + 1 :]), self.strides, start * self.strides[axis])

    def broadcast(self, shape: Shape) -> "Tensor":
        if shape == self.shape:
            return self
        extra = len(shape) - len(self.shape)
        if extra < 0 or any(size not in (1, full) for size, full in zip(self.shape, shape[extra:], strict=True)):
            raise ValueError(f"an operand of shape {self.shape} does not broadcast to {shape}")
        strides = [0 if size == 1 else stride for size, stride in zip(self.shape, self.strides, strict=True)]
        return self.view(shape, [0] * extra + strides)

    def reshaped(self, shape: Sequence[int]) -> "Tensor | None":
        """The same elements in the same order, or None if that takes a copy. The tensor must not be empty."""
        runs = merge_axes(self.shape, [self.strides])
        strides = []
        left, stride = 1, self.dtype.itemsize
        for size in reversed(shape):
            if size != 1 and left == 1:
                left, (stride,) = runs.pop()
            if left % size:
                return None
            strides.append(stride)
            left, stride = left // size, stride * size
        return self.view(shape, strides[::-1])

    def coincides(self, other: "Tensor") -> bool:
        if self.buffer is not other.buffer or (self.offset, self.shape) != (other.offset, other.shape):
            return False
        return all(size == 1 or a == b for size, a, b in zip(self.shape, self.strides, other.strides, strict=True))

    def is_contiguous(self) -> bool:
        expected = self.dtype.itemsize
        for size, stride in zip(reversed(self.shape), reversed(self.strides), strict=True):
            if size != 1 and stride != expected:
                return False
            expected *= size
        return True

    def has_dense_rows(self) -> bool:
        return self.shape[-1] == 1 or self.strides[-1] == self.dtype.itemsize

    def memory_order(self) -> list[int]:
        """The axes from the widest stride to the narrowest."""
        return sorted(range(len(self.shape)), key=lambda axis: -abs(self.strides[axis]))


def dense_strides(shape: Shape, itemsize: int, order: Sequence[int] | None = None) -> Shape:
    strides = [0] * len(shape)
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis] = itemsize
        itemsize *= shape[axis]
    return tuple(strides)


def channels_last(rank: int) -> Shape:
    """The order of axes in which convolutions and pools keep their activations."""
    return (0, *range(2, rank), 1)


def broadcast_shapes(*shapes: Shape) -> Shape:
    result = shapes[0]
    for shape in shapes[1:]:
        if shape != result[len(result) - len(shape) :]:
            pairs = [*itertools.zip_longest(result[::-1], shape[::-1], fillvalue=1)][::-1]
            if any(first != second and first != 1 and second != 1 for first, second in pairs):
                raise ValueError(f"the shapes {result} and {shape} do not broadcast")
            result = tuple([second if first == 1 else first for first, second in pairs])
    return result


def merge_axes(shape: Sequence[int], strides: Sequence[Sequence[int]]) -> list[tuple[int, Shape]]:
    """Drop axes of size 1, and join neighbours that every operand walks as one. Gives sizes, each with its strides."""
    merged: list[tuple[int, Shape]] = []
    for size, steps in zip(shape, zip(*strides, strict=True), strict=True):
        if size == 1:
            continue
        if merged and merged[-1][1] == tuple([step * size for step in steps]):
            size *= merged.pop()[0]
        merged.append((size, steps))
    return merged
