"""Spells the products of dynamically quantized models with DequantizeLinear.

MatMulInteger(a, w, a_zero, w_zero) -> Cast -> Mul(a_scale * w_scales)
becomes MatMul(DequantizeLinear(a, a_scale, a_zero), DequantizeLinear(w, w_scales, w_zero))

An int32 bias before the Cast is scaled on its own, and added afterwards.
"""

import numpy as np
import onnx_ir as ir

from graphweld.backends.cpu.common.operands import other_operand
from graphweld.backends.cpu_quantize.codings import is_scalar
from graphweld.backends.cpu_quantize.conversions import Operand, dequantize, fits_channels
from graphweld.rules import (
    Builder,
    Chain,
    Feature,
    Property,
    Selector,
    Step,
    Subgraph,
    allows,
    constant_of,
    input_at,
    is_op,
    producer_of,
)

_ONE = np.ones((), np.float32)


class ExpandIntegerProducts(Property):
    """Spells MatMulInteger or ConvInteger, with the Cast and Mul after it, as a product of dequantized tensors."""

    name = "expand_integer_products"
    inference_only = True
    recursive = True

    def create_selector(self) -> Selector:
        return Chain(
            Step("MatMulInteger", "ConvInteger", name="product", where=_has_constant_weights),
            Step("Add", name="bias", optional=True, where=lambda add: len(set(add.inputs)) == 2),
            Step("Cast", name="cast", where=lambda cast: cast.attributes.get_int("to") == ir.DataType.FLOAT),
            Step("Mul", name="scaling", optional=True),
            where=lambda chain: _scales(chain) is not None,
        )

    def create_node(self, subgraph: Subgraph) -> ir.Value:
        chain = subgraph.selector
        assert isinstance(chain, Chain)
        product, scales = chain["product"], _scales(chain)
        assert scales is not None
        build = Builder(product)
        data = dequantize(build, product.inputs[0], scales[0], input_at(product, 2))
        weights = dequantize(build, product.inputs[1], scales[1], input_at(product, 3), _channel_axis(product))
        float_type = product.op_type.removesuffix("Integer")
        result = build.op(float_type, data, weights, name=product.name, **product.attributes)
        if chain["bias"] is None:
            return result
        bias = build.op("Cast", other_operand(chain["bias"], product.outputs[0]), to=ir.DataType.FLOAT)
        if chain["scaling"] is not None:
            bias = build.op("Mul", bias, other_operand(chain["scaling"], chain["cast"].outputs[0]))
        return build.op("Add", result, bias)


def _channel_axis(product: ir.Node) -> int:
    """The axis of the weights that runs over output channels."""
    return int(product.op_type == "MatMulInteger")


def _has_constant_weights(product: ir.Node) -> bool | str:
    weights, data_zero, weight_zero = constant_of(product.inputs[1]), input_at(product, 2), input_at(product, 3)
    if weights is None or (product.op_type == "MatMulInteger" and weights.ndim != 2):
        return "its weights are not a constant matrix"
    if data_zero is not None and not is_scalar(data_zero):
        return f"{data_zero.name} is not one zero point for the whole input"
    if weight_zero is not None and not is_scalar(weight_zero) and not allows(product, Feature.CHANNEL_SCALES):
        return "the operator set is too old for a zero point on each channel"
    constant = weight_zero is None or constant_of(weight_zero) is not None
    fits = constant and fits_channels(weights.shape[_channel_axis(product)], weight_zero)
    return fits or "the zero points of its weights are not constants, one for each output channel"


def _scales(chain: Chain) -> tuple[Operand, Operand] | None:
    """Split what the product is multiplied by into the scale of the data and those of the weights."""
    product, scaling = chain["product"], chain["scaling"]
    if scaling is None:
        return _ONE, _ONE
    others = [value for value in scaling.inputs if value is not chain["cast"].outputs[0]]
    if len(others) != 1 or product.outputs[0].shape is None or len(product.outputs[0].shape) == 0:
        return None
    if (scales := _weight_scales(product, others[0])) is not None:
        return _ONE, scales
    maker = producer_of(others[0])
    if maker is not None and is_op(maker, "Mul"):
        for data_scale, weight_scale in (maker.inputs, maker.inputs[::-1]):
            if is_scalar(data_scale) and (scales := _weight_scales(product, weight_scale)) is not None:
                return data_scale, scales
    return None


def _weight_scales(product: ir.Node, value: ir.Value | None) -> np.ndarray | None:
    scales, weights, shape = constant_of(value), constant_of(product.inputs[1]), product.outputs[0].shape
    if scales is None or weights is None or shape is None or scales.ndim > len(shape):
        return None
    if scales.size == 1:
        return scales.ravel()
    axis = -1 if product.op_type == "MatMulInteger" else 1 - weights.ndim
    along_channels = scales.ndim >= -axis and scales.size == scales.shape[axis] == weights.shape[_channel_axis(product)]
    return scales.ravel() if along_channels and allows(product, Feature.CHANNEL_SCALES) else None
