"""A dense layer with its bias and activation."""

import onnx_ir as ir

from graphweld.backends.cpu.common.epilogues import side_inputs, with_epilogue
from graphweld.backends.cpu.common.operands import Verdict, is_float, is_weight
from graphweld.backends.cpu.common.rules import Fusion
from graphweld.rules import Chain, rank_of

KIND = "dense:1"


class Dense(Fusion):
    """Groups Gemm, or MatMul with weights, with any element-wise nodes after it that read only it and constants."""

    name = "dense"
    kind = KIND

    def create_selector(self) -> Chain:
        return with_epilogue(("Gemm", "MatMul"), is_dense, lambda chain: not side_inputs(chain))


def is_dense(product: ir.Node) -> Verdict:
    """Weights that are a graph input, as they may be in training, count if they are one matrix."""
    weights = product.inputs[1]
    is_given = weights is not None and weights.is_graph_input() and rank_of(weights) == 2
    return (product.op_type == "Gemm" or is_given or any(map(is_weight, product.inputs))) and is_float(product)
