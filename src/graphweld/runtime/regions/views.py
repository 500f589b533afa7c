"""Operators that a plan carries out by changing strides."""

import functools
from collections.abc import Callable, Sequence

import numpy as np
from numpy.lib.stride_tricks import as_strided

from graphweld.kernels.tensors import Shape, Tensor
from graphweld.operators import View

# The host operator with its other inputs given. It checks them, and works out the shapes.
OnHost = Callable[[np.ndarray], Sequence[np.ndarray]]
_BYTE = np.zeros(1, np.uint8)
_ORIGIN = _BYTE.ctypes.data


@functools.lru_cache(256)
def stand_in(shape: Shape) -> np.ndarray:
    """An array that has a shape and takes no memory."""
    return np.ndarray(shape, np.uint8, _BYTE, 0, (0,) * len(shape))


def _reshape(tensor: Tensor, on_host: OnHost) -> list[Tensor | None]:
    return [tensor.reshaped(on_host(stand_in(tensor.shape))[0].shape)]


def _expand(tensor: Tensor, on_host: OnHost) -> list[Tensor | None]:
    return [tensor.broadcast(on_host(stand_in(tensor.shape))[0].shape)]


def _index(tensor: Tensor, on_host: OnHost) -> list[Tensor | None]:
    """These operators only index, so they can be given the tensor's strides over memory that is not there."""
    views = on_host(as_strided(_BYTE, tensor.shape, tensor.strides, writeable=False))
    return [tensor.view(view.shape, view.strides, view.ctypes.data - _ORIGIN if view.size else 0) for view in views]


# A result is None if the tensor has to be made dense first.
VIEWS: dict[View | None, Callable[[Tensor, OnHost], list[Tensor | None]]] = {
    View.BROADCAST: _expand,
    View.RESHAPE: _reshape,
    View.SLICE: _index,
    View.TRANSPOSE: _index,
}
