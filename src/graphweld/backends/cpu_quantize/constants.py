"""Leaves DequantizeLinear on a constant only where an int8 kernel will read the codes."""

import numpy as np
import onnx_ir as ir

from graphweld.backends.cpu.common.stored import is_unpacked_by_readers
from graphweld.backends.cpu_quantize.codings import DEQUANTIZE, dequantizes_activation, weights_of
from graphweld.backends.cpu_quantize.conversions import dequantize
from graphweld.rules import (
    Builder,
    Chain,
    Property,
    Selector,
    Step,
    Subgraph,
    constant_of,
    implementation_of,
    is_constant,
    is_op,
    producer_of,
)


def is_int8_layer(node: ir.Node) -> bool:
    """Whether the node is a product of an 8-bit activation and 8-bit weights whose scales go by output channel."""
    if not is_op(node, "Conv", "Gemm", "MatMul") or not dequantizes_activation(producer_of(node.inputs[0])):
        return False
    weights = weights_of(producer_of(node.inputs[1]))
    if weights is None or (node.op_type != "Conv" and weights.codes.ndim != 2):
        return False
    return weights.axis in (None, 0 if node.op_type == "Conv" or node.attributes.get_int("transB") else 1)


class TransposeQuantizedWeights(Property):
    """Transposes 8-bit weights once, where the model transposes them after DequantizeLinear."""

    name = "transpose_quantized_weights"
    inference_only = True
    recursive = True

    def create_selector(self) -> Selector:
        return Chain(Step("Transpose", where=lambda node: weights_of(producer_of(node.inputs[0])) is not None))

    def create_node(self, subgraph: Subgraph) -> ir.Value:
        (transpose,) = subgraph.nodes
        weights = weights_of(producer_of(transpose.inputs[0]))
        assert weights is not None
        order = list(transpose.attributes.get_ints("perm") or range(weights.codes.ndim)[::-1])
        axis = None if weights.axis is None else order.index(weights.axis)
        return dequantize(
            Builder(transpose),
            np.ascontiguousarray(weights.codes.transpose(order)),
            weights.scales,
            weights.zero_points,
            axis,
        )


class DequantizeConstants(Property):
    """Turns quantized biases, and weights that meet a float input, into float constants."""

    name = "dequantize_constants"
    inference_only = True
    recursive = True

    def create_selector(self) -> Selector:
        return Chain(Step(DEQUANTIZE, where=_is_needed_as_floats))

    def create_node(self, subgraph: Subgraph) -> ir.Value | None:
        (node,) = subgraph.nodes
        run = implementation_of(node)
        assert run is not None
        try:
            with np.errstate(all="ignore"):
                return Builder(node).constant(np.asarray(run(*map(constant_of, node.inputs))[0]))
        except (IndexError, ValueError) as error:
            return self.decline(str(error))


def _is_needed_as_floats(node: ir.Node) -> bool:
    if not all(value is None or is_constant(value) for value in node.inputs):
        return False
    if is_unpacked_by_readers(node.outputs[0]):
        return False
    return not any(index == 1 and is_int8_layer(reader) for reader, index in node.outputs[0].uses())
