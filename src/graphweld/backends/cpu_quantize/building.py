"""New nodes and constants for `create_node` to return. The partitioner names them and adds them to the graph."""

from typing import Any

import numpy as np
import onnx_ir as ir

from graphweld.backends.cpu.common.building import constant
from graphweld.backends.cpu_quantize.codings import DEQUANTIZE, QUANTIZE, is_scalar
from graphweld.graph.queries import constant_of

Operand = ir.Value | np.ndarray | None


def apply(op_type: str, *operands: Operand, name: str | None = None, **attributes: Any) -> ir.Value:
    """Return the result of a new node. Arrays become constants."""
    inputs = [as_value(operand) for operand in operands]
    while inputs[-1] is None:
        inputs.pop()
    return ir.node(op_type, inputs, attributes, name=name).outputs[0]


def as_value(operand: Operand) -> ir.Value | None:
    return operand if operand is None or isinstance(operand, ir.Value) else constant(np.asarray(operand))


def dequantize(codes: Operand, scale: Operand, zero_point: Operand, axis: int | None = None) -> ir.Value:
    """`axis` counts only if there is more than one scale or zero point, and then those must be constants."""
    scales, zeros = _array_of(scale), _array_of(zero_point)
    count = max(1 if array is None else array.size for array in (scales, zeros))
    if count == 1:
        return apply(DEQUANTIZE, codes, _as_scalar(scale), _as_scalar(zero_point))
    spread = [None if array is None else np.broadcast_to(array.ravel(), count).copy() for array in (scales, zeros)]
    return apply(DEQUANTIZE, codes, *spread, axis=axis)


def quantize(floats: ir.Value, scale: Operand, zero_point: Operand) -> ir.Value:
    return apply(QUANTIZE, floats, _as_scalar(scale), _as_scalar(zero_point))


def fits_channels(channels: int, *parameters: ir.Value | None) -> bool:
    """Whether `dequantize` can take these: all scalars, or constants with one item or one for each channel."""
    given = [value for value in parameters if value is not None]
    arrays = [constant_of(value) for value in given]
    vectors = all(array is not None and array.ndim <= 1 and array.size in (1, channels) for array in arrays)
    return vectors or all(map(is_scalar, given))


def _array_of(operand: Operand) -> np.ndarray | None:
    return constant_of(operand) if isinstance(operand, ir.Value) else operand


def _as_scalar(operand: Operand) -> Operand:
    array = _array_of(operand)
    if array is not None:
        return array.reshape(()) if array.ndim else operand
    if isinstance(operand, ir.Value) and operand.shape is not None and len(operand.shape):
        return apply("Squeeze", operand)
    return operand
