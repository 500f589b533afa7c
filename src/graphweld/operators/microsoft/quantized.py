"""The 8-bit operators, which the `cpu_quantize` backend rewrites."""

from graphweld.operators.dtypes import ElementType
from graphweld.operators.record import Operator
from graphweld.operators.registry import define
from graphweld.operators.shapes import same_shape
from graphweld.operators.signatures import Signature

define(
    Operator("com.microsoft::DequantizeLinear", shape=same_shape, types=(1,), signature=Signature(3, "axis")),
    Operator("com.microsoft::DynamicQuantizeMatMul", signature=Signature(5)),
    Operator("com.microsoft::MatMulIntegerToFloat", signature=Signature(7)),
    Operator("com.microsoft::QGemm", signature=Signature(9, "alpha transA transB")),
    Operator("com.microsoft::QLinearAdd", signature=Signature(8)),
    Operator(
        "com.microsoft::QLinearAveragePool",
        signature=Signature(5, "auto_pad ceil_mode channels_last count_include_pad kernel_shape pads strides"),
    ),
    Operator("com.microsoft::QLinearConcat", signature=Signature(None, "axis")),
    Operator("com.microsoft::QLinearGlobalAveragePool", signature=Signature(5, "channels_last")),
    Operator("com.microsoft::QLinearLeakyRelu", signature=Signature(5, "alpha")),
    Operator("com.microsoft::QLinearMul", signature=Signature(8)),
    Operator("com.microsoft::QLinearSigmoid", signature=Signature(5)),
    Operator("com.microsoft::QLinearSoftmax", signature=Signature(5, "axis opset")),
    Operator("com.microsoft::QLinearWhere", signature=Signature(9)),
    Operator(
        "com.microsoft::QuantizeLinear",
        shape=same_shape,
        types=lambda call: (2 if call.has(2) else ElementType.UINT8,),
        signature=Signature(3, "axis"),
    ),
)
