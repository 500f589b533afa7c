"""A dense layer with its residual sum."""

import onnx_ir as ir

from graphweld.backends.cpu.common.epilogues import REACH, side_inputs, with_epilogue
from graphweld.backends.cpu.common.operands import is_elementwise, is_weight, operands
from graphweld.backends.cpu.common.rules import Fusion
from graphweld.backends.cpu.dense import KIND, is_dense
from graphweld.rules import Chain


class DenseSum(Fusion):
    """Groups a dense layer with element-wise nodes that also read another tensor: a residual on either side, a gate."""

    name = "dense_sum"
    kind = KIND

    def create_selector(self) -> Chain:
        return with_epilogue(
            ("Gemm", "MatMul"),
            lambda product: is_dense(product) is True and _meets_another_tensor(product),
            lambda chain: bool(side_inputs(chain)),
        )


def _meets_another_tensor(product: ir.Node) -> bool:
    """A look ahead, so that the near misses of plain dense layers are not reported twice."""
    reached = [product]
    for node in reached:
        if len(reached) > 2 * REACH:
            return True
        reached += [
            reader for reader in node.outputs[0].consumers() if reader not in reached and is_elementwise(reader)
        ]
    read = [value for node in reached[1:] for value in operands(node)]
    return any(value.producer() not in reached and not is_weight(value) for value in read)
