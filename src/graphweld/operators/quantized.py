"""Quantizing, dequantizing, and products of quantized tensors."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from graphweld.operators.axes import along, normalize_axis
from graphweld.operators.casts import convert
from graphweld.operators.convolution import conv_shape, convolve
from graphweld.operators.dtypes import ElementType, dtype_of, is_integer, limits, widen
from graphweld.operators.matrices import matmul_shape, multiply
from graphweld.operators.op import Op
from graphweld.operators.record import Compute, Operator
from graphweld.operators.registry import define
from graphweld.operators.shapes import PartialShape, same_shape

if TYPE_CHECKING:
    from graphweld.graph.inference.facts import Call
    from graphweld.kernels.formulas.elements import Element, Translation


_FLOAT32 = np.dtype(np.float32)
# Integer products go through BLAS. Up to here float32 holds every integer, and beyond it float64 does.
_EXACT_IN_FLOAT32 = 1 << 24
_EIGHT_BITS = (np.dtype(np.int8), np.dtype(np.uint8))


def _spread(op: Op, parameter: np.ndarray, x: np.ndarray) -> np.ndarray:
    """A scale or zero point, given for the tensor, for an axis or for blocks, shaped to broadcast against `x`."""
    if parameter.size == 1:
        return parameter.reshape(())
    axis, block = normalize_axis(op.attributes.get("axis", 1), x.ndim), op.attributes.get("block_size", 0)
    expected = (*x.shape[:axis], -(-x.shape[axis] // block), *x.shape[axis + 1 :]) if block > 0 else (x.shape[axis],)
    if parameter.shape != expected:
        raise ValueError(f"a scale or zero point has shape {parameter.shape}, but must have shape {expected}")
    return parameter.take(np.arange(x.shape[axis]) // block, axis) if block > 0 else along(parameter, axis, x.ndim)


def _quantized(scaled: np.ndarray, zero_point: Any, dtype: np.dtype, saturate: bool = True) -> np.ndarray:
    if is_integer(dtype):
        scaled = np.rint(scaled)
    if zero_point is not None and zero_point.any():
        scaled = scaled + convert(zero_point, _FLOAT32)
    if is_integer(dtype):
        scaled = np.clip(scaled, *limits(dtype))
    return convert(np.asarray(scaled), dtype, saturate)


def _parameter(node: Translation, position: int) -> Element:
    """A scale or a zero point, for a formula."""
    array = node.constant(position)
    if node.get("block_size") or (array is None and node.has(position) and node.rank(position)):
        raise node.refusal("has parameters per block, or per channel and not constant")
    if array is None:
        return node.read_any(position) if node.has(position) else node.number(0)
    return node.array(array.reshape(()) if array.size == 1 else node.along(array, node.get("axis", 1)))


def _quantize_linear(op: Op) -> Compute:
    default = dtype_of(op.attributes.get("output_dtype") or 2)
    precision, saturate = op.attributes.get("precision", 0), bool(op.attributes.get("saturate", 1))

    def run(x: np.ndarray, scale: np.ndarray, zero_point: Any = None) -> np.ndarray:
        dtype = dtype_of(precision) if precision else _FLOAT32
        scaled = widen(convert(x, dtype) / convert(_spread(op, scale, x), dtype))
        if zero_point is None:
            return _quantized(scaled, None, default, saturate)
        return _quantized(scaled, _spread(op, zero_point, x), zero_point.dtype, saturate)

    return run


def _quantize_linear_types(call: Call) -> tuple[int]:
    return (2 if call.has(2) else ElementType(call.attribute("output_dtype") or ElementType.UINT8),)


def _quantize_linear_formula(node: Translation) -> Element:
    scale, zero = _parameter(node, 1), _parameter(node, 2)
    dtype = zero.dtype if node.has(2) else dtype_of(node.get("output_dtype") or ElementType.UINT8)
    if dtype not in _EIGHT_BITS or scale.dtype != _FLOAT32:
        raise node.refusal("does not go from float32 to 8 bits")
    x, (low, high) = node.read(0), limits(dtype)
    if x.instruction == "Relu" and zero.number == low and (scale.number or 0) > 0:
        x = x.inputs[0]
    return x.in_steps_of(scale).emit("Level", zero, detail=(low, high), dtype=dtype)


define(
    Operator(
        "QuantizeLinear",
        bind=_quantize_linear,
        shape=same_shape,
        types=_quantize_linear_types,
        translate=_quantize_linear_formula,
        keeps_types=True,
    )
)


def _dequantize_linear(op: Op) -> Compute:
    wanted = op.attributes.get("output_dtype", 0)

    def run(x: np.ndarray, scale: np.ndarray, zero_point: Any = None) -> np.ndarray:
        result = x.astype(np.float32)
        if zero_point is not None and zero_point.any():
            result -= convert(_spread(op, zero_point, x), _FLOAT32)
        result *= convert(_spread(op, scale, x), _FLOAT32)
        return result.astype(dtype_of(wanted) if wanted else scale.dtype, copy=False)

    return run


def _dequantize_linear_formula(node: Translation) -> Element:
    x = node.read(0, *_EIGHT_BITS, np.dtype(np.int32))
    scale, zero = _parameter(node, 1), _parameter(node, 2)
    if scale.dtype != _FLOAT32 or node.get("output_dtype", 0) > ElementType.FLOAT:
        raise node.refusal("does not give float32")
    return (x if zero.number == 0 else x - zero) * scale


define(
    Operator(
        "DequantizeLinear",
        bind=_dequantize_linear,
        shape=same_shape,
        types=lambda call: (ElementType(stated) if (stated := call.attribute("output_dtype")) else 1,),
        translate=_dequantize_linear_formula,
        keeps_types=True,
    )
)


def _dynamic_quantize_linear(op: Op) -> Compute:
    def run(x: np.ndarray) -> tuple[Any, ...]:
        low, high = x.min(initial=0), x.max(initial=0)
        scale = (high - low) / np.float32(255) if high > low else np.float32(1)
        zero_point = np.rint(np.clip(-low / scale, 0, 255)).astype(np.uint8)
        return _quantized(x / scale, zero_point, zero_point.dtype), scale, zero_point

    return run


def _dynamic_quantize_shape(call: Call) -> list[PartialShape | None]:
    return [call.fact(0).shape, [], []]


define(
    Operator(
        "DynamicQuantizeLinear",
        bind=_dynamic_quantize_linear,
        many=True,
        shapes=_dynamic_quantize_shape,
        types=(ElementType.UINT8, ElementType.FLOAT, ElementType.UINT8),
    )
)


def _exact_type(left: np.ndarray, right: np.ndarray, depth: int) -> type:
    small = all(is_integer(x.dtype) and x.itemsize == 1 for x in (left, right))
    return np.float32 if small and depth * 255 * 255 <= _EXACT_IN_FLOAT32 else np.float64


def _centered(x: np.ndarray, zero_point: Any, dtype: type) -> np.ndarray:
    result: np.ndarray = x.astype(dtype)
    if zero_point is not None and zero_point.any():
        result -= zero_point.astype(dtype)
    return result


def _on_axis(parameter: Any, axis: int, rank: int) -> Any:
    """A scale or zero point that may have one value for each index of `axis`."""
    if parameter is None or parameter.ndim != 1:
        return parameter
    return parameter.reshape(()) if parameter.size == 1 else along(parameter, axis, rank)


def _centered_product(left: np.ndarray, right: np.ndarray, left_zero: Any = None, right_zero: Any = None) -> np.ndarray:
    dtype = _exact_type(left, right, math.prod(left.shape[-1:]))
    left_zero, right_zero = _on_axis(left_zero, -2, left.ndim), _on_axis(right_zero, -1, right.ndim)
    return multiply(_centered(left, left_zero, dtype), _centered(right, right_zero, dtype))


def _centered_convolution(op: Op, x: np.ndarray, weights: np.ndarray, zero: Any = None, weight_zero: Any = None) -> Any:
    dtype = _exact_type(x, weights, math.prod(weights.shape[1:]))
    weight_zero = _on_axis(weight_zero, 0, weights.ndim)
    return convolve(op.attributes, _centered(x, zero, dtype), _centered(weights, weight_zero, dtype))


def _matmul_integer(op: Op) -> Compute:
    return lambda *inputs: _centered_product(*inputs).astype(np.int32)


def _conv_integer(op: Op) -> Compute:
    return lambda *inputs: _centered_convolution(op, *inputs).astype(np.int32)


def _requantized(total: np.ndarray, left_scale: Any, right_scale: Any, scale: Any, zero_point: Any) -> np.ndarray:
    multiplier = widen(left_scale) * widen(right_scale) / widen(_on_axis(scale, -1, total.ndim))
    return _quantized(total.astype(np.float32) * multiplier, _on_axis(zero_point, -1, total.ndim), zero_point.dtype)


def _quantized_matmul(op: Op) -> Compute:
    def run(*inputs: np.ndarray) -> np.ndarray:
        left, left_scale, left_zero, right, right_scale, right_zero, scale, zero_point = inputs
        total = _centered_product(left, right, left_zero, right_zero)
        left_scale, right_scale = _on_axis(left_scale, -2, left.ndim), _on_axis(right_scale, -1, right.ndim)
        return _requantized(total, left_scale, right_scale, scale, zero_point)

    return run


def _quantized_conv(op: Op) -> Compute:
    def run(*inputs: np.ndarray) -> np.ndarray:
        x, x_scale, x_zero, weights, weight_scale, weight_zero, scale, zero_point = inputs[:8]
        total = _centered_convolution(op, x, weights, x_zero, weight_zero)
        if len(inputs) > 8 and inputs[8] is not None:
            total = total + along(inputs[8], 1, total.ndim)
        return _requantized(total, x_scale, _on_axis(weight_scale, 1, total.ndim), scale, zero_point)

    return run


define(
    Operator("MatMulInteger", bind=_matmul_integer, shape=matmul_shape, types=(ElementType.INT32,)),
    Operator("ConvInteger", bind=_conv_integer, shape=conv_shape, types=(ElementType.INT32,)),
    Operator("QLinearMatMul", bind=_quantized_matmul, shape=matmul_shape, types=(7,), keeps_types=True),
    Operator("QLinearConv", bind=_quantized_conv, shape=conv_shape, types=(7,)),
)
