"""Folds batch norm, and constant scales and shifts of each channel, into the weights of the layer before."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from graphweld.backends.cpu.common.affine import AFFINE, Affine, affine_after, array_of, has_fixed_weights, scaled
from graphweld.backends.cpu.common.epilogues import PRODUCTS
from graphweld.backends.cpu.common.operands import Verdict, operand
from graphweld.backends.cpu.common.rules import QuietChain, Rewrite
from graphweld.rules import Builder, Chain, Grow, Step, Subgraph, is_op


class FoldBatchNorm(Rewrite):
    """Turns Conv, ConvTranspose, Gemm or MatMul and the batch norm after it into one layer with rescaled weights."""

    name = "fold_batchnorm"

    def create_selector(self) -> Chain:
        tail = Grow(lambda node: is_op(node, *AFFINE), limit=8)
        return QuietChain(Step(*PRODUCTS, where=_may_gain), tail, where=_can_fold, reports=_has_batchnorm)

    def create_node(self, subgraph: Subgraph) -> ir.Value:
        layer, *tail = subgraph.nodes
        affine = affine_after(layer, tail)
        assert isinstance(affine, Affine)
        build, weights = Builder(layer), operand(layer, 1)
        bias = build.constant(affine.shift.astype(array_of(weights).dtype), f"{layer.name}_folded_bias")
        if (affine.scale != 1).any():
            weights = build.constant(_rescaled(layer, affine.scale), f"{weights.name}_folded")
        inputs = [layer.inputs[0], weights, bias]
        if layer.op_type == "MatMul":  # batch norm works on axis 1, so this is a product of two matrices
            return build.op("Gemm", *inputs, name=layer.name)
        return build.repeat(layer, inputs, alpha=None, beta=None)[0]


def _may_gain(layer: ir.Node) -> Verdict:
    return any(is_op(reader, *AFFINE) for reader in layer.outputs[0].consumers()) and has_fixed_weights(layer)


def _has_batchnorm(nodes: Sequence[ir.Node]) -> bool:
    return any(is_op(node, "BatchNormalization") for node in nodes)


def _can_fold(chain: Chain) -> Verdict:
    layer, *tail = chain.nodes
    # A dense kernel applies Mul and Add for nothing, which saves copying its weights.
    if not tail or (is_op(layer, "Gemm", "MatMul") and not _has_batchnorm(tail)):
        return False
    affine = affine_after(layer, tail)
    return isinstance(affine, Affine) or affine or False


def _rescaled(layer: ir.Node, scale: np.ndarray) -> np.ndarray:
    weights = array_of(layer.inputs[1])
    if layer.op_type == "ConvTranspose":
        # Its weights are [group * inputs per group, outputs per group, ...].
        groups = layer.attributes.get_int("group", 1)
        factors = np.repeat(scale.reshape(groups, -1), len(weights) // groups, axis=0)
    else:
        by_row = layer.op_type == "Conv" or layer.attributes.get_int("transB", 0) != 0
        factors = scale[:, None] if by_row else scale[None, :]
    return scaled(weights, factors.reshape(factors.shape + (1,) * (weights.ndim - 2)))
