"""QuantizeLinear and DequantizeLinear nodes, from scales and zero points in any of their spellings."""

import numpy as np
import onnx_ir as ir

from graphweld.backends.cpu_quantize.codings import DEQUANTIZE, QUANTIZE, is_scalar
from graphweld.rules import Builder, constant_of

Operand = ir.Value | np.ndarray | None


def dequantize(
    build: Builder, codes: Operand, scale: Operand, zero_point: Operand, axis: int | None = None
) -> ir.Value:
    """`axis` counts only if there is more than one scale or zero point, and then those must be constants."""
    scales, zeros = _array_of(scale), _array_of(zero_point)
    count = max(1 if array is None else array.size for array in (scales, zeros))
    if count == 1:
        return build.op(DEQUANTIZE, codes, _as_scalar(build, scale), _as_scalar(build, zero_point))
    spread = [None if array is None else np.broadcast_to(array.ravel(), count).copy() for array in (scales, zeros)]
    return build.op(DEQUANTIZE, codes, *spread, axis=axis)


def quantize(build: Builder, floats: ir.Value, scale: Operand, zero_point: Operand) -> ir.Value:
    return build.op(QUANTIZE, floats, _as_scalar(build, scale), _as_scalar(build, zero_point))


def fits_channels(channels: int, *parameters: ir.Value | None) -> bool:
    """Whether `dequantize` can take these: all scalars, or constants with one item or one for each channel."""
    given = [value for value in parameters if value is not None]
    arrays = [constant_of(value) for value in given]
    vectors = all(array is not None and array.ndim <= 1 and array.size in (1, channels) for array in arrays)
    return vectors or all(map(is_scalar, given))


def _array_of(operand: Operand) -> np.ndarray | None:
    return constant_of(operand) if isinstance(operand, ir.Value) else operand


def _as_scalar(build: Builder, operand: Operand) -> Operand:
    array = _array_of(operand)
    if array is not None:
        return array.reshape(()) if array.ndim else operand
    if isinstance(operand, ir.Value) and operand.shape is not None and len(operand.shape):
        return build.op("Squeeze", operand)
    return operand
