"""The weighted sum of values in an attention that cannot run as one kernel."""

import onnx_ir as ir

from graphweld.backends.cpu.batched_matmul import has_no_weights
from graphweld.backends.cpu.common.epilogues import with_epilogue
from graphweld.backends.cpu.common.operands import order_of
from graphweld.backends.cpu.common.rules import Fusion
from graphweld.backends.cpu.dense import KIND
from graphweld.rules import Chain, producer_of


class ValueAttention(Fusion):
    """Groups attention weights times values. The softmax stays outside, and splitting and joining heads are views."""

    name = "value_attention"
    kind = KIND

    def create_selector(self) -> Chain:
        return with_epilogue(("MatMul",), lambda product: has_no_weights(product) is True and _weighs_values(product))


def _weighs_values(product: ir.Node) -> bool:
    weights, values = product.inputs
    guard = producer_of(weights, "Where")
    if any(producer_of(value, "Softmax") for value in ([weights] if guard is None else guard.inputs[1:])):
        return True
    return order_of(producer_of(values, "Transpose")) == (0, 2, 1, 3)
