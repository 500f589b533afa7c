"""Attention as one kernel, which never stores the whole matrix of scores.

Q [* s]   Kt [* s]
     MatMul -> scale, bias, mask -> Softmax -> [Where(IsNaN(p), 0, p)] -> MatMul with V
"""

import onnx_ir as ir

from graphweld.backends.cpu.common.epilogues import REACH, keeps_shape
from graphweld.backends.cpu.common.operands import (
    FLOAT,
    Verdict,
    is_elementwise,
    is_row_wise,
    is_weight,
    only_reader,
    scalar_of,
    scaled_operand,
)
from graphweld.backends.cpu.common.rules import Fusion
from graphweld.backends.cpu.common.sizes import is_wider
from graphweld.graph.queries import is_op, rank_of
from graphweld.partitioner import Chain, Grow, Step


class Attention(Fusion):
    """Groups both products of attention with the scale, mask, bias and softmax between them."""

    name = "attention"
    kind = "attention:1"

    def create_selector(self) -> Chain:
        scaling = Step("Mul", "Div", optional=True, where=_is_private_scaling)
        return Chain(
            Step("MatMul", name="scores", where=is_scores, inputs=[scaling, scaling]),
            Grow(is_elementwise),
            Step("Softmax", name="softmax", where=_is_over_keys),
            Grow(lambda node: is_op(node, "IsNaN", "Where"), name="guard"),
            Step("MatMul", name="result", at=0),
            where=_is_attention,
        )


def is_scores(product: ir.Node) -> bool:
    """Whether the node multiplies two computed tensors on the way to a softmax."""
    if product.outputs[0].dtype != FLOAT or is_weight(product.inputs[1]):
        return False
    return all((rank_of(value) or 0) >= 2 for value in product.inputs) and leads_to_softmax(product)


def leads_to_softmax(node: ir.Node) -> bool:
    reached = [node]
    for current in reached:
        for reader in current.outputs[0].consumers():
            if is_op(reader, "Softmax"):
                return True
            if len(reached) < REACH and reader not in reached and is_elementwise(reader):
                reached.append(reader)
    return False


def _is_private_scaling(node: ir.Node) -> bool:
    value, result = scaled_operand(node), node.outputs[0]
    return value is not None and not is_wider(result, value) and only_reader(result) is not None


def _is_over_keys(softmax: ir.Node) -> Verdict:
    return is_row_wise(softmax) or f"{softmax.name} is not over the last axis alone"


def _is_attention(chain: Chain) -> Verdict:
    softmax, result = chain["softmax"], chain["result"]
    values = result.inputs[1]
    if values.producer() in chain.nodes or (rank_of(values) or 0) < 2:
        return f"{values.name} is not a matrix of values"
    if chain["guard"] and not _replaces_nan_by_zero(chain["guard"], softmax.outputs[0]):
        return f"{chain['guard'][-1].name} changes the weights after {softmax.name}"
    return keeps_shape(chain["scores"], softmax)


def _replaces_nan_by_zero(guard: list[ir.Node], weights: ir.Value) -> bool:
    if [node.op_type for node in guard] != ["IsNaN", "Where"]:
        return False
    test, choice = guard
    condition, zero, otherwise = choice.inputs
    is_same = condition is test.outputs[0] and otherwise is weights and not is_wider(choice.outputs[0], weights)
    return is_same and scalar_of(zero) == 0
