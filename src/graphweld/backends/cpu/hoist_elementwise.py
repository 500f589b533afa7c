"""Moves element-wise nodes ahead of the views that separate them from a convolution or a dense layer.

MatMul -> Transpose -> Add(residual)     becomes     MatMul -> Add(Transpose(residual)) -> Transpose
"""

import onnx_ir as ir

from graphweld.backends.cpu.attention import is_scores
from graphweld.backends.cpu.common.copies import inverse, operand_transposed, rebuilt
from graphweld.backends.cpu.common.epilogues import product_behind
from graphweld.backends.cpu.common.operands import (
    FLOAT,
    is_elementwise,
    is_scaling,
    is_weight,
    operand,
    operands,
    order_of,
)
from graphweld.backends.cpu.common.rules import QuietChain, Rewrite
from graphweld.backends.cpu.common.sizes import is_single, same_sizes
from graphweld.rules import RESHAPES, Builder, Chain, Grow, Step, Subgraph, is_op, only_reader, rank_of, sizes_of

_VIEWS = (*RESHAPES, "Transpose")


class HoistElementwise(Rewrite):
    """Lets an activation or a residual sum join the layer that a Transpose or Reshape hides from it."""

    name = "hoist_elementwise"

    def create_selector(self) -> Chain:
        return QuietChain(
            Step(*_VIEWS, where=_follows_a_layer),
            Step(*_VIEWS, at=0, optional=True),
            Grow(is_elementwise, name="tail"),
            where=_can_hoist,
        )

    def create_node(self, subgraph: Subgraph) -> ir.Value:
        views, tail = _parts(subgraph.nodes)
        build = Builder(views[0])

        def before_the_views(value: ir.Value) -> ir.Value:
            if value is views[-1].outputs[0]:
                return operand(views[0], 0)
            order = order_of(views[0])
            return value if order is None else operand_transposed(build, value, inverse(order))

        value = rebuilt(build, tail, before_the_views)
        for view in views:
            (value,) = build.repeat(view, [value, *view.inputs[1:]], sizes=sizes_of(view.outputs[0]))
        return value


def _parts(nodes: list[ir.Node]) -> tuple[list[ir.Node], list[ir.Node]]:
    count = sum(node.op_type in _VIEWS for node in nodes)
    return nodes[:count], nodes[count:]


def _follows_a_layer(view: ir.Node) -> bool:
    value = operand(view, 0)
    reader = only_reader(view.outputs[0])
    if value.dtype != FLOAT or only_reader(value) is not view or is_op(reader, "MatMul"):
        return False
    layer = product_behind(value)
    return layer is not None and is_weight(layer.inputs[1])


def _can_hoist(chain: Chain) -> bool:
    views, tail = _parts(chain.nodes)
    viewed, result = views[-1].outputs[0], chain.nodes[-1].outputs[0]
    if not tail or result.dtype != FLOAT or not same_sizes(sizes_of(viewed), sizes_of(result)):
        return False
    reader = only_reader(result)
    if len(tail) == 1 and is_scaling(tail[0]) and reader is not None and is_op(reader, "MatMul") and is_scores(reader):
        return False  # attention applies it for nothing
    others = [
        value for node in tail for value in operands(node) if value is not viewed and value.producer() not in tail
    ]
    if any(is_op(node, "PRelu") for node in tail):  # its slope may not have more axes than its input
        return False
    if len(views) == 1 and order_of(views[0]) is not None:
        return all(rank_of(value) is not None for value in others)
    rank = rank_of(views[0].inputs[0])
    return rank is not None and all(is_single(value) and (rank_of(value) or 0) <= rank for value in others)
