"""Spells the QLinear operators, and ONNX Runtime's own, as DequantizeLinear, a float operator and QuantizeLinear."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from graphweld.backends.cpu_quantize.codings import DEQUANTIZE, QUANTIZE, is_scalar
from graphweld.backends.cpu_quantize.conversions import dequantize, fits_channels, quantize
from graphweld.rules import (
    Builder,
    Chain,
    Feature,
    Property,
    Selector,
    Step,
    Subgraph,
    UnknownError,
    constant_of,
    note_refusal,
    objection_to,
    rank_of,
    simplify,
)

MICROSOFT = "com.microsoft"
Inputs = Sequence[ir.Value | None]

_MOST_INPUTS = 9


class _Unfit(Exception):
    """The node has a form that is left as it is."""


def _activation(build: Builder, inputs: Inputs) -> ir.Value:
    codes, scale, zero_point = inputs
    if not is_scalar(scale) or not (zero_point is None or is_scalar(zero_point)):
        raise _Unfit(f"{codes and codes.name} has more than one scale")
    return dequantize(build, codes, scale, zero_point)


def _weights(build: Builder, node: ir.Node, inputs: Inputs, axis: int) -> ir.Value:
    codes, scale, zero_point = inputs
    if is_scalar(scale) and (zero_point is None or is_scalar(zero_point)):
        return dequantize(build, codes, scale, zero_point)
    channels = codes.shape[axis] if codes is not None and codes.shape else None
    if not isinstance(channels, int) or not fits_channels(channels, scale, zero_point):
        raise _Unfit(f"the scales of {codes and codes.name} are not constants, one for each output channel")
    if not build.allows(Feature.CHANNEL_SCALES):
        raise _Unfit("the operator set is too old for a scale on each channel")
    return dequantize(build, codes, scale, zero_point, axis % (rank_of(codes) or 1))


def _result(
    build: Builder, floats: ir.Value, scale: ir.Value | None, zero_point: ir.Value | None, like: ir.Value | None
) -> ir.Value:
    """With no zero point, the codes are of the same type as `like`."""
    if not is_scalar(scale) or not (zero_point is None or is_scalar(zero_point)):
        raise _Unfit("the result has more than one scale")
    signed = zero_point is None and like is not None and like.dtype == ir.DataType.INT8
    return quantize(build, floats, scale, np.zeros((), np.int8) if signed else zero_point)


def _bias(
    build: Builder, codes: ir.Value | None, scale: ir.Value | None, weight_scale: ir.Value | None
) -> ir.Value | None:
    if codes is None:
        return None
    return build.op("Mul", build.op("Cast", codes, to=ir.DataType.FLOAT), build.op("Mul", scale, weight_scale))


def _attributes(node: ir.Node, *left_out: str) -> dict[str, Any]:
    return {name: attribute for name, attribute in node.attributes.items() if name not in left_out}


def _convolution(build: Builder, node: ir.Node, inputs: Inputs) -> ir.Value:
    operands = (
        _activation(build, inputs[:3]),
        _weights(build, node, inputs[3:6], 0),
        _bias(build, inputs[8], inputs[1], inputs[4]),
    )
    return _result(
        build, build.op("Conv", *operands, name=node.name, **_attributes(node)), inputs[6], inputs[7], inputs[0]
    )


def _matrix_product(build: Builder, node: ir.Node, inputs: Inputs) -> ir.Value:
    if any(scale is None or scale.dtype != ir.DataType.FLOAT for scale in (inputs[1], inputs[4], inputs[6])):
        raise _Unfit("its scales are not float32")
    product = build.op("MatMul", _activation(build, inputs[:3]), _weights(build, node, inputs[3:6], -1), name=node.name)
    return _result(build, product, inputs[6], inputs[7], inputs[0])


def _gemm(build: Builder, node: ir.Node, inputs: Inputs) -> ir.Value:
    weights = _weights(build, node, inputs[3:6], 0 if node.attributes.get_int("transB", 0) else 1)
    operands = _activation(build, inputs[:3]), weights, _bias(build, inputs[6], inputs[1], inputs[4])
    # The int32 bias is added before `alpha` applies.
    attributes: dict[str, Any] = {**_attributes(node), "beta": node.attributes.get_float("alpha", 1.0)}
    product = build.op("Gemm", *operands, name=node.name, **attributes)
    return product if inputs[7] is None else _result(build, product, inputs[7], inputs[8], inputs[0])


def _product_to_float(build: Builder, node: ir.Node, inputs: Inputs) -> ir.Value:
    data, weights = [inputs[0], inputs[2], inputs[4]], [inputs[1], inputs[3], inputs[5]]
    if any(scale is None or scale.dtype != ir.DataType.FLOAT for scale in inputs[2:4]):
        raise _Unfit("its scales are not float32")
    try:
        product = build.op("MatMul", _activation(build, data), _weights(build, node, weights, -1), name=node.name)
    except _Unfit:  # scales for each row, or for each of a batch of matrices
        levels = build.op("MatMul", _centered(build, data), _centered(build, weights), name=node.name)
        product = build.op("Mul", build.op("Mul", levels, inputs[3]), inputs[2])
    return product if inputs[6] is None else build.op("Add", product, inputs[6])


def _centered(build: Builder, inputs: Inputs) -> ir.Value:
    codes, _, zero_point = (value and build.cast(value, ir.DataType.FLOAT) for value in inputs)
    if codes is None:
        raise _Unfit("an operand is missing")
    return codes if zero_point is None else build.op("Sub", codes, zero_point)


def _dynamic_product(build: Builder, node: ir.Node, inputs: Inputs) -> ir.Value:
    codes, scale, zero_point = build.ops("DynamicQuantizeLinear", [inputs[0]], 3)
    return _product_to_float(build, node, [codes, inputs[1], scale, inputs[2], zero_point, inputs[3], inputs[4]])


def _binary(build: Builder, node: ir.Node, inputs: Inputs) -> ir.Value:
    operands = _activation(build, inputs[:3]), _activation(build, inputs[3:6])
    return _result(build, build.op(_float_type(node), *operands, name=node.name), inputs[6], inputs[7], inputs[0])


def _unary(build: Builder, node: ir.Node, inputs: Inputs) -> ir.Value:
    floats = build.op(_float_type(node), _activation(build, inputs[:3]), name=node.name, **_attributes(node))
    return _result(build, floats, inputs[3], inputs[4], inputs[0])


def _pool(build: Builder, node: ir.Node, inputs: Inputs) -> ir.Value:
    floats, attributes = _activation(build, inputs[:3]), _attributes(node, "channels_last")
    if node.attributes.get_int("ceil_mode", 0) and node.attributes.get_int("count_include_pad", 0):
        attributes |= _whole_windows(build, node)
    if not node.attributes.get_int("channels_last", 0):
        return _result(
            build, build.op(_float_type(node), floats, name=node.name, **attributes), inputs[3], inputs[4], inputs[0]
        )
    if (rank := rank_of(inputs[0])) is None:
        raise _Unfit("its channels come last, and its rank is unknown")
    floats = build.op("Transpose", floats, perm=[0, rank - 1, *range(1, rank - 1)])
    floats = build.op(_float_type(node), floats, name=node.name, **attributes)
    return _result(build, build.op("Transpose", floats, perm=[0, *range(2, rank), 1]), inputs[3], inputs[4], inputs[0])


def _whole_windows(build: Builder, node: ir.Node) -> dict[str, Any]:
    """Unlike AveragePool, this one counts what `ceil_mode` adds as padding, so spell it as padding."""
    if node.attributes.get_string("auto_pad", "NOTSET").startswith("SAME"):
        return {}
    kernel = node.attributes.get_ints("kernel_shape", ())
    pads = node.attributes.get_ints("pads") or [0] * 2 * len(kernel)
    strides = node.attributes.get_ints("strides") or [1] * len(kernel)
    ends = [end + stride - 1 for end, stride in zip(pads[len(kernel) :], strides, strict=False)]
    if any(end >= size for end, size in zip(ends, kernel, strict=False)):
        raise _Unfit("with ceil_mode and count_include_pad, a window that may lie wholly in padding is not supported")
    changed: dict[str, Any] = {"auto_pad": "NOTSET", "ceil_mode": 0, "pads": [*pads[: len(kernel)], *ends]}
    return {attribute.name: attribute for attribute in ir.convenience.convert_attributes(changed)}


def _softmax(build: Builder, node: ir.Node, inputs: Inputs) -> ir.Value:
    floats, axis = _activation(build, inputs[:3]), node.attributes.get_int("axis", -1)
    if axis == -1 or axis + 1 == rank_of(inputs[0]) or node.attributes.get_int("opset", 13) >= 13:
        try:
            floats = build.op("Softmax", floats, name=node.name, axis=axis)
        except UnknownError:
            raise _Unfit("its axis is not the last, and its rank is unknown") from None
    else:  # before operator set 13, the input is flattened to two axes
        rows = build.op("Softmax", build.op("Flatten", floats, axis=axis), name=node.name, axis=-1)
        floats = build.op("Reshape", rows, build.op("Shape", inputs[0]))
    return _result(build, floats, inputs[3], inputs[4], inputs[0])


def _concat(build: Builder, node: ir.Node, inputs: Inputs) -> ir.Value:
    parts = [_activation(build, inputs[start : start + 3]) for start in range(2, len(node.inputs), 3)]
    return _result(
        build, build.op("Concat", *parts, name=node.name, **_attributes(node)), inputs[0], inputs[1], inputs[2]
    )


def _where(build: Builder, node: ir.Node, inputs: Inputs) -> ir.Value:
    floats = build.op(
        "Where", inputs[0], _activation(build, inputs[1:4]), _activation(build, inputs[4:7]), name=node.name
    )
    return _result(build, floats, inputs[7], inputs[8], inputs[1])


def _standard_twin(build: Builder, node: ir.Node, inputs: Inputs) -> ir.Value:
    codes = inputs[2] or (inputs[0] if node.op_type == DEQUANTIZE else None)
    if codes is not None and codes.dtype not in (ir.DataType.INT8, ir.DataType.UINT8, ir.DataType.INT32):
        raise _Unfit("its codes are of neither 8 nor 16 bits, or its other operands do not fit them")
    scales = constant_of(inputs[1])
    attributes = {} if scales is not None and scales.size == 1 else _attributes(node)
    return build.op(node.op_type, *inputs[:3], name=node.name, **attributes)


def _float_type(node: ir.Node) -> str:
    return node.op_type.removeprefix("QLinear")


_SPELLINGS: dict[tuple[str, str], Callable[[Builder, ir.Node, Inputs], ir.Value]] = {
    ("", "QLinearConv"): _convolution,
    ("", "QLinearMatMul"): _matrix_product,
    (MICROSOFT, DEQUANTIZE): _standard_twin,
    (MICROSOFT, "DynamicQuantizeMatMul"): _dynamic_product,
    (MICROSOFT, "MatMulIntegerToFloat"): _product_to_float,
    (MICROSOFT, "QGemm"): _gemm,
    (MICROSOFT, "QLinearAdd"): _binary,
    (MICROSOFT, "QLinearAveragePool"): _pool,
    (MICROSOFT, "QLinearConcat"): _concat,
    (MICROSOFT, "QLinearGlobalAveragePool"): _pool,
    (MICROSOFT, "QLinearLeakyRelu"): _unary,
    (MICROSOFT, "QLinearMul"): _binary,
    (MICROSOFT, "QLinearSigmoid"): _unary,
    (MICROSOFT, "QLinearSoftmax"): _softmax,
    (MICROSOFT, "QLinearWhere"): _where,
    (MICROSOFT, QUANTIZE): _standard_twin,
}
QLINEAR_OPERATORS = frozenset(_SPELLINGS)


def needs_qlinear_expansion(model: ir.Model) -> bool:
    """ONNX Runtime's quantized operators run in no other way, unlike the standard's."""
    return any(node.domain and (node.domain, node.op_type) in QLINEAR_OPERATORS for node in model.graph.all_nodes())


class ExpandQLinear(Property):
    """Spells QLinearConv, QLinearAdd, QGemm and their like with QuantizeLinear and DequantizeLinear."""

    name = "expand_qlinear"
    inference_only = True
    recursive = True

    def pre_partition(self, model: ir.Model, options: dict[str, Any]) -> None:
        self._expanded = False

    def post_partition(self, model: ir.Model) -> None:
        if self._expanded:
            simplify(model)  # folds the biases, and infers the shapes that these operators hid

    def create_selector(self) -> Selector:
        return Chain(Step(*(f"{domain}::{op_type}" if domain else op_type for domain, op_type in _SPELLINGS)))

    def create_node(self, subgraph: Subgraph) -> ir.Value | None:
        (node,) = subgraph.nodes
        inputs = [*node.inputs, *[None] * _MOST_INPUTS]
        try:
            if objection := objection_to(node):
                raise _Unfit(objection)
            spelled = _SPELLINGS[node.domain, node.op_type](Builder(node), node, inputs)
        except _Unfit as reason:
            note_refusal(node, str(reason))
            return self.decline(str(reason))
        self._expanded = True
        return spelled
