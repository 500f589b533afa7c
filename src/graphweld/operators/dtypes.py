"""ONNX element types as NumPy types, and arithmetic on the narrow ones.

`ml_dtypes` is imported only for a narrow type: that can take longer than all the rest of opening a compiled file.
"""

import enum
import functools
from typing import Any

import numpy as np

from graphweld.operators.record import Compute


class ElementType(enum.IntEnum):
    """Each equals the member of `onnx_ir.DataType` with its name."""

    FLOAT = 1
    UINT8 = 2
    INT8 = 3
    UINT16 = 4
    INT16 = 5
    INT32 = 6
    INT64 = 7
    STRING = 8
    BOOL = 9
    FLOAT16 = 10
    DOUBLE = 11
    UINT32 = 12
    UINT64 = 13
    COMPLEX64 = 14
    COMPLEX128 = 15
    BFLOAT16 = 16
    FLOAT8E4M3FN = 17
    FLOAT8E4M3FNUZ = 18
    FLOAT8E5M2 = 19
    FLOAT8E5M2FNUZ = 20
    UINT4 = 21
    INT4 = 22
    FLOAT4E2M1 = 23
    FLOAT8E8M0 = 24
    UINT2 = 25
    INT2 = 26
    FLOAT6E2M3 = 27
    FLOAT6E3M2 = 28


_TYPE_NAMES = {
    1: "float32",
    2: "uint8",
    3: "int8",
    4: "uint16",
    5: "int16",
    6: "int32",
    7: "int64",
    8: "object",
    9: "bool",
    10: "float16",
    11: "float64",
    12: "uint32",
    13: "uint64",
    14: "complex64",
    15: "complex128",
    16: "bfloat16",
    17: "float8_e4m3fn",
    18: "float8_e4m3fnuz",
    19: "float8_e5m2",
    20: "float8_e5m2fnuz",
    21: "uint4",
    22: "int4",
    23: "float4_e2m1fn",
    24: "float8_e8m0fnu",
    25: "uint2",
    26: "int2",
    27: "float6_e2m3fn",
    28: "float6_e3m2fn",
}
_INTEGERS = frozenset(name for name in _TYPE_NAMES.values() if "int" in name)
_FLOATS = frozenset(name for name in _TYPE_NAMES.values() if "float" in name)


def dtype_of(element_type: int) -> np.dtype:
    if element_type not in _TYPE_NAMES:
        raise ValueError(f"{element_type} is not an ONNX element type")
    return dtype_named(_TYPE_NAMES[element_type])


def element_type_of(dtype: np.dtype) -> ElementType:
    """ONNX's number for a NumPy type."""
    return next(ElementType(number) for number, name in _TYPE_NAMES.items() if name == dtype.name)


def dtype_named(name: str) -> np.dtype:
    if name not in np.sctypeDict:
        import ml_dtypes

        return np.dtype(getattr(ml_dtypes, name, name))
    return np.dtype(name)


@functools.cache  # NumPy works a type's name out anew each time
def is_integer(dtype: np.dtype) -> bool:
    return dtype.name in _INTEGERS


@functools.cache
def is_float(dtype: np.dtype) -> bool:
    return dtype.name in _FLOATS


def limits(dtype: np.dtype) -> tuple[Any, Any]:
    """The least and the greatest value of a type, infinities included."""
    if is_integer(dtype):
        bits = int(dtype.name.partition("int")[2])
        return (0, 2**bits - 1) if dtype.name.startswith("u") else (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)
    return (False, True) if dtype.kind == "b" else (-np.inf, np.inf)


def widen(array: Any) -> Any:
    """A 16-bit float array as float32. Anything else is returned as it is."""
    return array.astype(np.float32) if array is not None and array.itemsize == 2 and is_float(array.dtype) else array


def widened(compute: Compute) -> Compute:
    """Compute in at least float32, and round the result once, to the type of the first input."""

    def run(*inputs: Any) -> Any:
        return compute(*map(widen, inputs)).astype(inputs[0].dtype, copy=False)

    return run
