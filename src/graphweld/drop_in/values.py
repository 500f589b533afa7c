"""`OrtValue`, for tensors in ordinary memory."""

import ctypes
import math
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from graphweld.drop_in.errors import also_as
from graphweld.drop_in.original import imported_original, is_replaced
from graphweld.errors import GraphweldError
from graphweld.operators.dtypes import ElementType, dtype_of

_ONNX_TYPE_NAMES = {"float32": "float", "float64": "double", "object": "string"}


class OrtValue:
    """Shares its memory with the array that it was made from."""

    def __init__(self, value: Any) -> None:
        self._value = value

    @classmethod
    def ortvalue_from_numpy(cls, numpy_obj: np.ndarray, /, device_type: str = "cpu", device_id: int = 0) -> Self:
        require_cpu(device_type)
        return cls(np.require(numpy_obj, requirements="C"))

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(cls, data: np.ndarray, /, onnx_element_type: int) -> Self:
        return cls(np.require(data, requirements="C").view(_dtype(onnx_element_type)))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls, shape: Sequence[int], element_type: Any, device_type: str = "cpu", device_id: int = 0
    ) -> Self:
        require_cpu(device_type)
        return cls(np.zeros(shape, _dtype(element_type)))

    @classmethod
    def from_dlpack(cls, data: Any, /) -> Self:
        return cls.ortvalue_from_numpy(np.from_dlpack(data))

    def numpy(self) -> np.ndarray:
        if not self.is_tensor():
            raise GraphweldError("only an OrtValue that holds a tensor can be an array")
        array: np.ndarray = self._value
        return array

    def update_inplace(self, data: Any) -> None:
        array, own = np.asarray(data), self.numpy()
        if (array.dtype, array.size) != (own.dtype, own.size):
            raise also_as(f"cannot update {own.dtype} {own.shape} with {array.dtype} {array.shape}", RuntimeError)
        own[...] = array.reshape(own.shape)

    def data_ptr(self) -> int:
        return self.numpy().ctypes.data

    def device_name(self) -> str:
        return "cpu"

    def shape(self) -> list[int]:
        return list(self.numpy().shape)

    def data_type(self) -> str:
        return f"tensor({type_name(self.numpy().dtype)})"

    def element_type(self) -> int:
        return next(int(kind) for kind in ElementType if kind and dtype_of(kind) == self.numpy().dtype)

    def tensor_size_in_bytes(self) -> int:
        return self.numpy().nbytes

    def has_value(self) -> bool:
        return self._value is not None

    def is_tensor(self) -> bool:
        return isinstance(self._value, np.ndarray)

    def is_sparse_tensor(self) -> bool:
        return False

    def is_tensor_sequence(self) -> bool:
        return isinstance(self._value, list)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.numpy(), dtype, copy=copy)

    def __dlpack__(self, **arguments: Any) -> Any:
        return self.numpy().__dlpack__(**arguments)

    def __dlpack_device__(self) -> Any:
        return self.numpy().__dlpack_device__()


def wrapped(result: Any) -> Any:
    """Callers who take us for ONNX Runtime get its own class where that can hold the result."""
    classes = imported_original()
    if classes and is_replaced() and isinstance(result, np.ndarray) and result.dtype.isbuiltin == 1:
        return OrtValue(result) if result.dtype.hasobject else classes.OrtValue.ortvalue_from_numpy(result)
    return OrtValue(result)


def unwrapped(value: Any) -> Any:
    """What either library's `OrtValue` holds now. Anything else is passed through."""
    if isinstance(value, OrtValue):
        return value._value
    if not hasattr(value, "device_name"):
        return value
    require_cpu(value.device_name())
    if not value.is_tensor() or value.element_type() == ElementType.STRING:
        return value.numpy()
    return array_at(value.data_ptr(), value.element_type(), value.shape())


def array_at(address: int, element_type: Any, shape: Sequence[int]) -> np.ndarray:
    """A view of memory that the caller keeps alive. `element_type` is NumPy's, or ONNX's number."""
    dtype, sizes = _dtype(element_type), [int(size) for size in shape]
    if min(sizes, default=0) < 0 or dtype.hasobject or (0 not in sizes and not address):
        raise also_as(f"cannot bind {dtype} {sizes} at the address {address}", RuntimeError)
    if 0 in sizes:
        return np.empty(sizes, dtype)
    memory = (ctypes.c_char * (math.prod(sizes) * dtype.itemsize)).from_address(address)
    return np.frombuffer(memoryview(memory), dtype).reshape(sizes)


def require_cpu(device_type: str) -> None:
    if device_type.lower() != "cpu":
        raise also_as(f"graphweld runs on the CPU, and cannot use memory on {device_type!r}", RuntimeError)


def type_name(dtype: np.dtype | None) -> str:
    name = "undefined" if dtype is None else dtype.name
    return _ONNX_TYPE_NAMES.get(name, name).replace("_", "")


def _dtype(element_type: Any) -> np.dtype:
    return dtype_of(element_type) if isinstance(element_type, int) else np.dtype(element_type)
