"""State that a plan may lengthen where it lies."""

import math
import sys

import numpy as np

from graphweld.kernels.memory import CACHE_LINE
from graphweld.kernels.tensors import Shape


class Storage:
    """Memory with spare capacity along one axis. Pages that were never written cost nothing."""

    def __init__(self, shape: Shape, dtype: np.dtype, axis: int) -> None:
        size = math.prod(shape) * dtype.itemsize
        block = np.empty(size + CACHE_LINE, np.uint8)
        self.array = block[-block.ctypes.data % CACHE_LINE :][:size].view(dtype).reshape(shape)
        self.address, self.axis, self.capacity = self.array.ctypes.data, axis, shape[axis]
        self.before, self.after = shape[:axis], shape[axis + 1 :]
        self.layout = sys.intern(f"{shape} {dtype} {axis}")  # equal ones compare at once


class Cache:
    """The first `length` entries of a storage. It stands for an array of the type `element`, which may be wider."""

    __slots__ = ("element", "is_extended", "length", "shape", "storage")
    # No plan for arrays may be taken for it.
    dtype = None

    def __init__(self, storage: Storage, length: int, element: np.dtype) -> None:
        self.storage = storage
        self.length = length
        self.element = element
        self.is_extended = False
        self.shape: Shape = (*storage.before, length, *storage.after)

    @classmethod
    def holding(cls, entries: np.ndarray, axis: int, capacity: int, stored: np.dtype, element: np.dtype) -> "Cache":
        shape = (*entries.shape[:axis], capacity, *entries.shape[axis + 1 :])
        cache = cls(Storage(shape, stored, axis), entries.shape[axis], element)
        cache.entries()[...] = entries
        return cache

    def entries(self) -> np.ndarray:
        """As they are stored."""
        return self.storage.array[(slice(None),) * self.storage.axis + (slice(self.length),)]

    def array(self) -> np.ndarray:
        return self.entries().astype(self.element, copy=False)

    def extended(self, length: int) -> "Cache":
        """The entries that follow now belong to the result, so nobody else may put theirs there."""
        self.is_extended = True
        return Cache(self.storage, length, self.element)


def as_array(operand: "np.ndarray | Cache") -> np.ndarray:
    return operand.array() if isinstance(operand, Cache) else operand
