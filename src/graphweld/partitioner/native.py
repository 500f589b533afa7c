"""Calls a native function as a kernel. docs/backends.md gives the same interface in C."""

import ctypes
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import DTypeLike

from graphweld.errors import GraphweldError

ABI_VERSION = 1

# The base class of every ctypes function.
FunctionPointer: Any = ctypes.CFUNCTYPE(None).__base__


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("rank", ctypes.c_int32),
        ("type", ctypes.c_int32),
    )


_Tensors = ctypes.POINTER(_Tensor)
_Signature = ctypes.CFUNCTYPE(ctypes.c_int32, _Tensors, ctypes.c_int32, _Tensors, ctypes.c_int32, ctypes.c_void_p)


class NativeKernel:
    """A kernel in native code, given as a ctypes function or an address. It runs with the GIL released.

    `outputs` takes the input arrays and returns a (shape, dtype) for each output. By default there is one, like the
    first input. `context` is an array whose address the function gets, for attributes or packed weights.
    """

    def __init__(
        self,
        function: Any,
        outputs: Callable[..., Sequence[tuple[Sequence[int], DTypeLike]]] | None = None,
        context: np.ndarray | None = None,
        abi: int = ABI_VERSION,
    ) -> None:
        if abi != ABI_VERSION:
            raise GraphweldError(f"this graphweld calls native kernels of ABI version {ABI_VERSION}, not {abi!r}")
        address = function
        if isinstance(function, FunctionPointer | ctypes.c_void_p):
            address = ctypes.cast(function, ctypes.c_void_p).value
        if type(address) is not int or address <= 0:
            raise GraphweldError(f"a native kernel needs a ctypes function or its address, not {function!r}")
        # A ctypes callback's code lives only as long as its object.
        self._keep_alive = function
        self._function = _Signature(address)
        self._outputs = outputs or (lambda first, *_: [(first.shape, first.dtype)])
        self._context = None if context is None else np.ascontiguousarray(context)

    def __call__(self, *arrays: np.ndarray) -> list[np.ndarray]:
        inputs = [np.require(array, requirements=["C", "A"]) for array in arrays]
        outputs = [np.empty(shape, dtype) for shape, dtype in self._outputs(*inputs)]
        context = None if self._context is None else self._context.ctypes.data
        status = self._function(_describe(inputs), len(inputs), _describe(outputs), len(outputs), context)
        if status != 0:
            raise GraphweldError(f"the native function returned status {status}")
        return outputs


def _describe(arrays: list[np.ndarray]) -> ctypes.Array[_Tensor]:
    tensors = (_Tensor * len(arrays))()
    for tensor, array in zip(tensors, arrays, strict=True):
        if array.dtype.kind in "OSU":
            raise GraphweldError("a native kernel cannot take or return strings")
        tensor.data = array.ctypes.data
        tensor.shape = (ctypes.c_int64 * array.ndim)(*array.shape)
        tensor.rank = array.ndim
        tensor.type = ir.DataType.from_numpy(array.dtype).value
    return tensors
