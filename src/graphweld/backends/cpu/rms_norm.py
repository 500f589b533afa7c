"""Normalization by the root of the mean square, as one operator or spelled out."""

import onnx_ir as ir

from graphweld.backends.cpu.common.operands import scalar_of
from graphweld.backends.cpu.rows import Rows
from graphweld.rules import producer_of


class RmsNorm(Rows):
    """Groups an RMS norm with its scale and the residual sum before it."""

    name = "rms_norm"
    seeds = frozenset({"RMSNormalization", "ReduceL2", "ReduceMean", "ReduceSum", "ReduceSumSquare"})

    def starts_at(self, node: ir.Node) -> bool:
        if node.op_type not in ("ReduceMean", "ReduceSum"):
            return True
        square = producer_of(node.inputs[0], "Mul", "Pow")
        if square is None:
            return False
        base, other = square.inputs
        return other is base if square.op_type == "Mul" else scalar_of(other) == 2
