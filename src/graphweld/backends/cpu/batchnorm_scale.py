"""Spells out a batch norm that could not be folded, so that it can join the epilogue of the layer before."""

import onnx_ir as ir

from graphweld.backends.cpu.common.affine import Affine, batchnorm_affine
from graphweld.backends.cpu.common.epilogues import product_behind
from graphweld.backends.cpu.common.operands import FLOAT, operand
from graphweld.backends.cpu.common.rules import Rewrite
from graphweld.rules import (
    Builder,
    Chain,
    Feature,
    Step,
    Subgraph,
    allows,
    only_reader,
    rank_of,
    sizes_of,
)


class BatchNormScale(Rewrite):
    """Turns the batch norm of Conv, Relu, BatchNormalization and its like into Mul and Add."""

    name = "batchnorm_scale"

    def create_selector(self) -> Chain:
        return Chain(Step("BatchNormalization", where=_ends_an_epilogue))

    def create_node(self, subgraph: Subgraph) -> ir.Value:
        (node,) = subgraph.nodes
        affine, sizes = batchnorm_affine(node), sizes_of(node.inputs[0])
        assert isinstance(affine, Affine) and sizes is not None
        scale, shift = (part.astype("float32").reshape(-1, *[1] * (len(sizes) - 2)) for part in affine)
        build = Builder(node)
        return build.op("Add", build.op("Mul", node.inputs[0], scale), shift, name=node.name)


def _ends_an_epilogue(node: ir.Node) -> bool:
    value = operand(node, 0)
    if (
        value.dtype != FLOAT
        or not allows(node, Feature.BROADCASTING)
        or (rank_of(value) or 0) < 2
        or only_reader(value) is not node
    ):
        return False
    affine, sizes = batchnorm_affine(node), sizes_of(value) or ()
    return isinstance(affine, Affine) and sizes[1] == len(affine.scale) and product_behind(value) is not None
