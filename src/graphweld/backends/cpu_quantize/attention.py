"""Attention with rounding between its products, as the full mode and other tools leave it."""

import onnx_ir as ir

from graphweld.backends.cpu.attention import Attention
from graphweld.backends.cpu.common.epilogues import keeps_shape
from graphweld.backends.cpu.common.operands import Verdict, is_elementwise, is_float, is_row_wise, is_weight
from graphweld.backends.cpu_quantize.codings import coding_of
from graphweld.rules import Chain, Grow, Step, is_op, rank_of


class RoundedAttention(Attention):
    """Groups attention whose scores or probabilities pass through QuantizeLinear and DequantizeLinear."""

    name = "rounded_attention"
    inference_only = True

    def create_selector(self) -> Chain:
        return Chain(
            Step("MatMul", name="scores", where=_multiplies_activations),
            Grow(lambda node: is_elementwise(node) or coding_of(node) is not None),
            Step("Softmax", name="softmax", where=is_row_wise),
            Grow(lambda node: is_op(node, "IsNaN", "Where") or coding_of(node) is not None),
            Step("MatMul", name="result", at=0, where=_multiplies_activations),
            where=_is_rounded,
        )


def _multiplies_activations(product: ir.Node) -> bool:
    matrices = all((rank_of(value) or 0) >= 2 for value in product.inputs)
    return matrices and is_float(product) is True and not is_weight(product.inputs[1])


def _is_rounded(chain: Chain) -> Verdict:
    if chain["result"].inputs[1].producer() in chain.nodes or not any(map(coding_of, chain.nodes)):
        return False
    return keeps_shape(chain["scores"], chain["softmax"])
