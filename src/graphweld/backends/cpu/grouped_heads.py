"""Attention in which several query heads share one head of keys and values.

Exporters repeat those with Unsqueeze, Expand and Reshape, which is a copy. With the heads as two axes, [B,G,R,S,D]
for queries and [B,G,1,T,D] for keys and values, the products broadcast instead.
"""

from typing import NamedTuple

import onnx_ir as ir

from graphweld.backends.cpu.attention import attention_again, attention_pattern, inputs_of_attention
from graphweld.backends.cpu.common.copies import rebuilt, transposed
from graphweld.backends.cpu.common.operands import operand, operands, order_of, scaled_operand
from graphweld.backends.cpu.common.rules import Rewrite
from graphweld.backends.cpu.common.sizes import same_sizes
from graphweld.rules import Builder, Chain, Subgraph, producer_of, remove_dead_nodes, sizes_of


class _Shared(NamedTuple):
    value: ir.Value
    groups: int
    repeats: int


class GroupedHeads(Rewrite):
    """Lets grouped-query and multi-query attention read their keys and values in place."""

    name = "grouped_heads"
    inference_only = False

    def create_selector(self) -> Chain:
        return attention_pattern(where=lambda chain: _shared_heads(chain.nodes) is not None, starts_at=_repeats_keys)

    def create_node(self, subgraph: Subgraph) -> ir.Value:
        nodes, build = subgraph.nodes, Builder(subgraph.nodes[0])
        found = _shared_heads(nodes)
        assert found is not None
        _, keys, values = inputs_of_attention(nodes)
        _, groups, repeats = found[0]

        def in_groups(value: ir.Value) -> ir.Value:
            if value is keys:
                return transposed(build, found[0].value, (0, 1, 2, 4, 3))
            if value is values:
                return found[1].value
            sizes = sizes_of(value) or ()
            if len(sizes) < 3 or sizes[:-2] in ((1,), (1, 1)):
                return value
            value = build.unsqueeze(value, [len(sizes) - 2])
            return value if sizes[-3] == 1 else build.reshape(value, [0] * (len(sizes) - 3) + [groups, repeats, 0, 0])

        result = rebuilt(build, nodes, in_groups, attention_again)
        return build.squeeze(build.reshape(result, [0, groups * repeats, 1, 0, 0]), [2])

    def post_partition(self, model: ir.Model) -> None:
        remove_dead_nodes(model.graph)


def _repeats_keys(product: ir.Node) -> bool:
    """A quick look, since most attention has no shared heads."""
    scaling = producer_of(product.inputs[1], "Mul", "Div")
    transpose = producer_of(product.inputs[1] if scaling is None else scaled_operand(scaling), "Transpose")
    return transpose is not None and _before_repeating(operand(transpose, 0)) is not None


def _shared_heads(nodes: list[ir.Node]) -> tuple[_Shared, _Shared] | None:
    queries, keys, values = inputs_of_attention(nodes)
    transpose = producer_of(keys, "Transpose")
    if transpose is None or order_of(transpose) != (0, 1, 3, 2):
        return None
    shared_keys, shared_values = _before_repeating(operand(transpose, 0)), _before_repeating(values)
    if shared_keys is None or shared_values is None or shared_keys[1:] != shared_values[1:]:
        return None
    heads = shared_keys.groups * shared_keys.repeats
    read = [value for node in nodes for value in operands(node) if value.producer() not in nodes]
    if read.count(keys) > 1 or read.count(values) > 1 or len(sizes_of(queries) or ()) != 4:
        return None
    for sizes in map(sizes_of, (*read, nodes[-1].outputs[0])):
        if sizes is None or len(sizes) > 4 or (len(sizes) > 2 and sizes[-3] not in (1, heads)):
            return None
    return shared_keys, shared_values


def _before_repeating(value: ir.Value) -> _Shared | None:
    reshape = producer_of(value, "Reshape")
    expand = None if reshape is None else producer_of(reshape.inputs[0], "Expand")
    wide = None if expand is None else sizes_of(expand.outputs[0])
    if expand is None or wide is None or len(wide) != 5:
        return None
    batch, groups, repeats, length, depth = wide
    if not isinstance(groups, int) or not isinstance(repeats, int) or not groups * repeats:
        return None
    is_repeat = same_sizes(sizes_of(expand.inputs[0]), (batch, groups, 1, length, depth))
    is_joined = same_sizes(sizes_of(value), (batch, groups * repeats, length, depth))
    return _Shared(operand(expand, 0), groups, repeats) if is_repeat and is_joined else None
