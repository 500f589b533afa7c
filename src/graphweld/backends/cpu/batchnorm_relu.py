"""Batch norm and ReLU where there are no weights to fold into, as at the start of a pre-activation block."""

import onnx_ir as ir

from graphweld.backends.cpu.elementwise import Elementwise
from graphweld.rules import producer_of


class BatchNormRelu(Elementwise):
    """Groups BatchNormalization with the Relu that is its only reader."""

    name = "batchnorm_relu"
    inference_only = True
    seeds = frozenset({"BatchNormalization"})

    def starts_at(self, node: ir.Node) -> bool:
        return self.recognizes([node, *node.successors()])

    def recognizes(self, nodes: list[ir.Node]) -> bool:
        return any(node.op_type == "Relu" and producer_of(node.inputs[0], *self.seeds) in nodes for node in nodes)
