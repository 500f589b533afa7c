"""Attention as one kernel, which never stores the whole matrix of scores.

Q [* s]   Kt [* s]
     MatMul -> scale, bias, mask -> Softmax -> [Where(IsNaN(p) or a mask, 0, p)] -> MatMul with V
"""

from collections.abc import Callable

import onnx_ir as ir

from graphweld.backends.cpu.common.epilogues import REACH, keeps_shape
from graphweld.backends.cpu.common.operands import (
    FLOAT,
    Verdict,
    is_elementwise,
    is_row_wise,
    is_weight,
    operand,
    operands,
    scalar_of,
    scaled_operand,
)
from graphweld.backends.cpu.common.rules import Fusion, QuietChain
from graphweld.backends.cpu.common.sizes import is_wider
from graphweld.rules import Builder, Chain, Grow, Step, is_op, only_reader, rank_of


class Attention(Fusion):
    """Groups both products of attention with the scale, mask, bias and softmax between them."""

    name = "attention"
    kind = "attention:1"

    def create_selector(self) -> Chain:
        return attention_pattern()


def attention_pattern(
    between: Callable[[ir.Node], bool] = is_elementwise,
    where: Callable[[Chain], Verdict] | None = None,
    *after: Step,
    starts_at: Callable[[ir.Node], bool] = lambda product: True,
) -> Chain:
    """Its nodes are named "scores", "softmax" and "result". Rewrites of attention add tests of their own.

    Only the fusion itself reports near misses, so that none is reported twice.
    """

    def holds(chain: Chain) -> Verdict:
        verdict = _is_attention(chain)
        return verdict if where is None else verdict is True and where(chain)

    def is_start(product: ir.Node) -> bool:
        return starts_at(product) and is_scores(product, between)

    scaling = Step("Mul", "Div", optional=True, where=_is_private_scaling)
    flattening = [] if between is is_elementwise else [Step("Reshape", at=0, optional=True, where=between)]
    return (Chain if where is None else QuietChain)(
        Step("MatMul", name="scores", where=is_start, inputs=[scaling, scaling]),
        Grow(between),
        Step("Softmax", name="softmax", where=_is_over_keys),
        Grow(lambda node: is_op(node, "IsNaN", "Where"), name="guard"),
        *flattening,
        Step("MatMul", name="result", at=0),
        *after,
        where=holds,
    )


def inputs_of_attention(nodes: list[ir.Node]) -> tuple[ir.Value, ir.Value, ir.Value]:
    """Q, the transposed K and V of a match, before any scale."""
    scores = next(node for node in nodes if node.op_type == "MatMul")
    queries, keys = (
        (scaled_operand(producer) if (producer := value.producer()) in nodes and producer else None) or value
        for value in operands(scores)
    )
    return queries, keys, operand(nodes[-1], 1)


def attention_again(build: Builder, node: ir.Node, inputs: list[ir.Value | None]) -> ir.Value:
    """Copy a node of a match onto inputs with other leading axes."""
    if node.op_type == "Softmax":
        return build.repeat(node, inputs, axis=len(build.shape(inputs[0])) - 1)[0]
    return build.repeat(node, inputs)[0]


def is_scores(product: ir.Node, between: Callable[[ir.Node], bool] = is_elementwise) -> bool:
    """Whether the node multiplies two computed tensors on the way to a softmax."""
    if product.outputs[0].dtype != FLOAT or is_weight(product.inputs[1]):
        return False
    return all((rank_of(value) or 0) >= 2 for value in product.inputs) and leads_to_softmax(product, between)


def leads_to_softmax(node: ir.Node, between: Callable[[ir.Node], bool] = is_elementwise) -> bool:
    reached = [node]
    for current in reached:
        for reader in current.outputs[0].consumers():
            if is_op(reader, "Softmax"):
                return True
            if len(reached) < REACH and reader not in reached and between(reader):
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
    # Only a rewrite lets a Reshape in, and it compares the shapes itself.
    is_reshaped = any(is_op(node, "Reshape") for node in chain.nodes)
    if chain["guard"] and not _only_clears(chain["guard"], softmax.outputs[0], may_read_mask=not is_reshaped):
        return f"{chain['guard'][-1].name} changes the weights after {softmax.name}"
    return is_reshaped or keeps_shape(chain["scores"], softmax)


def _only_clears(guard: list[ir.Node], weights: ir.Value, may_read_mask: bool) -> bool:
    """Whether the nodes put zero in the place of the weights that are NaN, or of those that a mask picks."""
    *tests, choice = guard
    if choice.op_type != "Where" or is_wider(choice.outputs[0], weights):
        return False
    condition, zero, otherwise = choice.inputs
    if not tests:
        return may_read_mask and any(
            kept is weights and scalar_of(fill) == 0 for fill, kept in ((zero, otherwise), (otherwise, zero))
        )
    tests_nan = [node.op_type for node in tests] == ["IsNaN"] and condition is tests[0].outputs[0]
    return tests_nan and otherwise is weights and scalar_of(zero) == 0
