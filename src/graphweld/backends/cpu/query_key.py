"""The scores of an attention that cannot run as one kernel, for example because its weights are an output."""

import onnx_ir as ir

from graphweld.backends.cpu.batched_matmul import has_no_weights
from graphweld.backends.cpu.common.epilogues import with_epilogue
from graphweld.backends.cpu.common.operands import order_of, scaled_operand
from graphweld.backends.cpu.common.rules import Fusion
from graphweld.backends.cpu.dense import KIND
from graphweld.rules import Chain, producer_of


class QueryKey(Fusion):
    """Groups queries times transposed keys with its scale and mask. Heads, split from one tensor or not, are views."""

    name = "query_key"
    kind = KIND

    def create_selector(self) -> Chain:
        return with_epilogue(("MatMul",), lambda product: has_no_weights(product) is True and _reads_keys(product))


def _reads_keys(product: ir.Node) -> bool:
    """Whether the product sums over what was the last axis of its second operand."""
    keys = product.inputs[1]
    scaling = producer_of(keys, "Mul", "Div")
    order = order_of(producer_of(keys if scaling is None else scaled_operand(scaling), "Transpose"))
    return order is not None and len(order) >= 3 and order[-2] == len(order) - 1
