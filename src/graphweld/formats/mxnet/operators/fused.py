"""Nodes that one of MXNet's backends has fused. Each keeps the operators it stands for, and those are translated."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from graphweld.formats.mxnet.attributes import Attributes
from graphweld.formats.mxnet.operators.quantized import in_float
from graphweld.formats.mxnet.operators.rounding import dequantize_operands, finish, quantize_weights, whole_bias
from graphweld.formats.mxnet.operators.table import Body, translates
from graphweld.formats.mxnet.symbol import SymbolNode
from graphweld.formats.mxnet.tensor import Tensor
from graphweld.formats.mxnet.translation import Translation

_LAYERS = ("Convolution", "FullyConnected")
_NEVER_NEGATIVE = ("relu", "sigmoid", "softrelu", "square", "sqrt", "exp", "abs", "clip")


@translates("_sg_", "_CachedOp", "_CachedOpThreadSafe", "_FusedOp")
def fused(translation: Translation, attributes: Attributes, body: Body, *operands: Tensor) -> list[Tensor]:
    if not attributes.flag("quantized"):
        return body(operands)
    variables = body.symbol.variable_indices()
    arguments = dequantize_operands(operands[: len(variables)], operands[len(variables) :])
    is_final = any(name in attributes for name in ("min_calib_range", "enabled_float_output")) or attributes.flag(
        "enable_float_output"
    )
    (result,) = body(arguments, _int8_layer(translation, body, dict(zip(variables, arguments, strict=True)), is_final))
    last = body.symbol.nodes[body.symbol.heads[0].node]
    unsigned = _function_of(last) in _NEVER_NEGATIVE
    if attributes.flag("with_sum") and "min_calib_range" in attributes and not attributes.flag("enable_float_output"):
        result = _saturated_like(attributes, result, unsigned, addend=operands[len(variables) - 1])
    return finish(
        attributes, result, unsigned, operands[0] if any(node.op in _LAYERS for node in body.symbol.nodes) else None
    )


def _split_heads(translation: Translation, attributes: Attributes, x: Tensor) -> Tensor:
    x.expect_rank(3)
    heads = attributes.positive("heads")
    return x.reshape([*x.shape[:2], heads, translation.quotient(x.shape[2], heads, x)]).transpose(0, 2, 1, 3)


def _query_key(translation: Translation, attributes: Attributes, first: Tensor, keys: Tensor | None = None) -> Tensor:
    queries, keys = first.split(2, 3)[:2] if keys is None else (first, keys)
    return _split_heads(translation, attributes, queries).apply(
        "MatMul", _split_heads(translation, attributes, keys).swap_axes(2, 3)
    )


def _value_attention(translation: Translation, attributes: Attributes, weights: Tensor, packed: Tensor) -> Tensor:
    weights.expect_rank(4)
    values = packed.split(2, 3)[2]
    mixed = weights.apply("MatMul", _split_heads(translation, attributes, values)).transpose(0, 2, 1, 3)
    return mixed.reshape([values.shape[0], weights.shape[2], values.shape[2]])


def _attention(
    product: Callable[..., Tensor], translation: Translation, attributes: Attributes, *operands: Any
) -> list[Tensor]:
    """MXNet 2 keeps no subgraph for these. Its operands are (batch, length, width), with Q, K and V side by side."""
    if not isinstance(operands[0], Tensor):
        return fused(translation, attributes, *operands)
    if not attributes.flag("quantized"):
        return [product(translation, attributes, *operands)]
    count = len(operands) // 3
    return finish(
        attributes,
        product(translation, attributes, *dequantize_operands(operands[:count], operands[count:])),
        unsigned=False,
    )


for _name, _product in (("qk", _query_key), ("qk_split", _query_key), ("valatt", _value_attention)):
    translates(f"_sg_onednn_selfatt_{_name}", f"_sg_mkldnn_selfatt_{_name}")(functools.partial(_attention, _product))


def _saturated_like(attributes: Attributes, result: Tensor, unsigned: bool, addend: Tensor) -> Tensor:
    """MXNet sums in place, so the addend's type bounds the integers as well as the result's own."""
    if addend.dtype == np.uint8 and not unsigned:
        return result.apply("Relu")
    if addend.dtype == np.int8 and unsigned:
        return result.apply("Clip", 0, attributes.number("max_calib_range") * 127 / 255.5)
    return result


def _function_of(node: SymbolNode) -> str:
    return node.attributes.text("act_type", node.op).removeprefix("_npi_").removeprefix("_npx_")


def _int8_layer(
    translation: Translation, body: Body, arguments: dict[int, Tensor], per_channel: bool
) -> dict[int, Tensor]:
    """The layer inside, as MXNet prepares it at its first run: weights stored as floats are folded and quantized."""
    nodes = body.symbol.nodes
    index = next((index for index, node in enumerate(nodes) if node.op in _LAYERS), None)
    if index is None:
        return {}
    layer = nodes[index]
    data, weight, *bias = (arguments[entry.node] for entry in layer.inputs)
    if weight.array is None or any(tensor.array is None for tensor in bias):
        bias = [whole_bias(data, weight, tensor) for tensor in bias]
        return {index: in_float(layer.op, translation, layer.attributes, [data, weight, *bias])}
    weights = weight.array.astype(np.float32)
    offsets = np.asarray(bias[0].array, np.float32) if bias else np.zeros(len(weights), np.float32)
    for place, node in enumerate(nodes):
        if node.op == "BatchNorm" and node.inputs[0].node == index:
            gamma, beta, mean, variance = (
                np.asarray(arguments[entry.node].array, np.float32) for entry in node.inputs[1:]
            )
            gamma = np.ones_like(gamma) if node.attributes.flag("fix_gamma", True) else gamma
            scale = (gamma / np.sqrt(variance.astype(np.float64) + node.attributes.number("eps", 1e-3))).astype(
                np.float32
            )
            weights, offsets = (weights.T * scale).T, beta + scale * (offsets - mean)
            index = place
            break
    prepared = quantize_weights(data, weight.value.name, weights, offsets, per_channel)
    return {index: in_float(layer.op, translation, layer.attributes, [data, *prepared])}
