"""Reads the scale and zero point of QuantizeLinear and DequantizeLinear nodes."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from graphweld.rules import constant_of, input_at, is_constant, is_op

QUANTIZE, DEQUANTIZE = "QuantizeLinear", "DequantizeLinear"
EIGHT_BITS = (ir.DataType.UINT8, ir.DataType.INT8)


@dataclass(frozen=True)
class Coding:
    """One constant, positive float32 scale and one zero point for a whole 8-bit tensor."""

    scale: float
    zero_point: int
    signed: bool

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(np.int8 if self.signed else np.uint8)

    @property
    def range(self) -> tuple[float, float]:
        limits = np.iinfo(self.dtype)
        return (limits.min - self.zero_point) * self.scale, (limits.max - self.zero_point) * self.scale

    def arrays(self) -> tuple[np.ndarray, np.ndarray]:
        return np.array(self.scale, np.float32), np.array(self.zero_point, self.dtype)

    def round_trip(self, array: np.ndarray) -> np.ndarray:
        """Return what quantizing and then dequantizing make of the array."""
        return np.clip(np.rint(array / self.scale) * self.scale, *self.range)


def coding_of(node: ir.Node | None) -> Coding | None:
    """Return the coding of a QuantizeLinear or DequantizeLinear between float32 and 8 bits, if it has just one."""
    if node is None or not is_op(node, QUANTIZE, DEQUANTIZE):
        return None
    floats, codes = (node.inputs[0], node.outputs[0]) if node.op_type == QUANTIZE else (node.outputs[0], node.inputs[0])
    scale, zero_point = constant_of(node.inputs[1]), input_at(node, 2)
    zero = np.zeros(()) if zero_point is None else constant_of(zero_point)
    if scale is None or zero is None or scale.size != 1 or zero.size != 1 or scale.dtype != np.float32:
        return None
    if floats is None or floats.dtype != ir.DataType.FLOAT or codes is None or codes.dtype not in EIGHT_BITS:
        return None
    if not 0 < scale.item() < np.inf or node.attributes.get_int("precision", 0) not in (0, ir.DataType.FLOAT):
        return None
    return Coding(scale.item(), int(zero.item()), codes.dtype == ir.DataType.INT8)


def is_scalar(value: ir.Value | None) -> bool:
    """Whether the value is known to hold one number, with at most one axis."""
    return value is not None and value.shape is not None and list(value.shape) in ([], [1])


def dequantizes_activation(node: ir.Node | None) -> bool:
    """Whether the node turns an 8-bit activation into float32 by one scale, which may be known only at run time."""
    if node is None or not is_op(node, DEQUANTIZE) or (codes := node.inputs[0]) is None or is_constant(codes):
        return False
    return codes.dtype in EIGHT_BITS and node.outputs[0].dtype == ir.DataType.FLOAT and is_scalar(node.inputs[1])


@dataclass(frozen=True)
class Weights:
    """Constant 8-bit codes. The scales and zero points are vectors: of one item, or along `axis`."""

    codes: np.ndarray
    scales: np.ndarray
    zero_points: np.ndarray
    axis: int | None


def weights_of(node: ir.Node | None) -> Weights | None:
    """Return what a DequantizeLinear of 8-bit constants reads."""
    if node is None or not is_op(node, DEQUANTIZE) or node.attributes.get_int("block_size"):
        return None
    codes, scales, zero_point = constant_of(node.inputs[0]), constant_of(node.inputs[1]), input_at(node, 2)
    if codes is None or scales is None or codes.dtype not in (np.int8, np.uint8) or scales.dtype != np.float32:
        return None
    zeros = np.zeros(scales.shape, codes.dtype) if zero_point is None else constant_of(zero_point)
    if zeros is None or zeros.size != scales.size or node.outputs[0].dtype not in (None, ir.DataType.FLOAT):
        return None
    if scales.size == 1:
        return Weights(codes, scales.ravel(), zeros.ravel(), None)
    axis = node.attributes.get_int("axis", 1)
    if not -codes.ndim <= axis < codes.ndim or scales.shape != (codes.shape[axis],):
        return None
    return Weights(codes, scales, zeros, axis % codes.ndim)
