"""Any product of two computed tensors that no other property took."""

import onnx_ir as ir

from graphweld.backends.cpu.common.epilogues import with_epilogue
from graphweld.backends.cpu.common.operands import Verdict, is_float
from graphweld.backends.cpu.common.rules import Fusion
from graphweld.backends.cpu.dense import KIND, is_dense
from graphweld.rules import Chain


class BatchedMatMul(Fusion):
    """Groups a MatMul without weights with the element-wise nodes after it. Transposes before it are views."""

    name = "batched_matmul"
    kind = KIND

    def create_selector(self) -> Chain:
        return with_epilogue(("MatMul",), has_no_weights)


def has_no_weights(product: ir.Node) -> Verdict:
    return is_dense(product) is False and is_float(product)
