"""Nodes that one of MXNet's backends has fused. Each keeps the operators it stands for, and those are translated."""

import numpy as np

from graphweld.formats.mxnet.attributes import Attributes
from graphweld.formats.mxnet.builder import Builder
from graphweld.formats.mxnet.operators.quantized import dequantize_operands, finish, quantize_weights
from graphweld.formats.mxnet.operators.table import Body, find_translator, translates
from graphweld.formats.mxnet.symbol import SymbolNode
from graphweld.formats.mxnet.tensor import Tensor

_LAYERS = ("Convolution", "FullyConnected")
_NEVER_NEGATIVE = ("relu", "sigmoid", "softrelu", "square", "sqrt", "exp", "abs", "clip")


@translates("_sg_", "_CachedOp", "_CachedOpThreadSafe", "_FusedOp")
def fused(g: Builder, a: Attributes, body: Body, *operands: Tensor) -> list[Tensor]:
    if not a.flag("quantized"):
        return body(operands)
    variables = body.symbol.variable_indices()
    arguments = dequantize_operands(operands[: len(variables)], operands[len(variables) :])
    is_final = any(name in a for name in ("min_calib_range", "enabled_float_output")) or a.flag("enable_float_output")
    (result,) = body(arguments, _int8_layer(g, body, dict(zip(variables, arguments, strict=True)), is_final))
    last = body.symbol.nodes[body.symbol.heads[0].node]
    return finish(a, result, unsigned=_function_of(last) in _NEVER_NEGATIVE)


def _function_of(node: SymbolNode) -> str:
    return node.attributes.text("act_type", node.op).removeprefix("_npi_").removeprefix("_npx_")


def _int8_layer(g: Builder, body: Body, arguments: dict[int, Tensor], per_channel: bool) -> dict[int, Tensor]:
    """The layer inside, if its weights are stored as floats: MXNet folds and quantizes those at its first run."""
    nodes = body.symbol.nodes
    index = next((index for index, node in enumerate(nodes) if node.op in _LAYERS), None)
    if index is None:
        return {}
    layer = nodes[index]
    data, weight, *bias = (arguments[entry.node] for entry in layer.inputs)
    if weight.array is None or any(tensor.array is None for tensor in bias):
        return {}
    weights = weight.array.astype(np.float32)
    offsets = np.asarray(bias[0].array, np.float32) if bias else np.zeros(len(weights), np.float32)
    for place, node in enumerate(nodes):
        if node.op == "BatchNorm" and node.inputs[0].node == index:
            gamma, beta, mean, variance = (
                np.asarray(arguments[entry.node].array, np.float32) for entry in node.inputs[1:]
            )
            gamma = np.ones_like(gamma) if node.attributes.flag("fix_gamma", True) else gamma
            scale = gamma / np.sqrt(variance + np.float32(node.attributes.number("eps", 1e-3)))
            weights, offsets = (weights.T * scale).T, beta + scale * (offsets - mean)
            index = place
            break
    translate = find_translator(layer.op)
    assert translate is not None
    result = translate(
        g, layer.attributes, data, *quantize_weights(data, weight.value.name, weights, offsets, per_channel)
    )
    assert isinstance(result, Tensor)
    return {index: result}
