"""Attention in which several query heads share one head of keys and values.

Exporters repeat those with Unsqueeze, Expand and Reshape, which is a copy. With the heads as two axes, [B,G,R,S,D]
for queries and [B,G,1,T,D] for keys and values, the products broadcast instead.
"""

from typing import NamedTuple

import onnx_ir as ir

from graphweld.backends.cpu.attention import attention_again, attention_pattern, inputs_of_attention
from graphweld.backends.cpu.common.building import apply, integers, rebuilt, transposed, with_axes
from graphweld.backends.cpu.common.operands import operand, operands, order_of, scaled_operand
from graphweld.backends.cpu.common.rules import Rewrite
from graphweld.backends.cpu.common.sizes import same_sizes, sizes_of
from graphweld.graph.cleanup import remove_dead_nodes
from graphweld.graph.plain import opset_of
from graphweld.graph.queries import producer_of
from graphweld.partitioner import Chain, Subgraph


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
        nodes, opset = subgraph.nodes, opset_of(subgraph.nodes[0])
        found = _shared_heads(nodes)
        assert found is not None
        _, keys, values = inputs_of_attention(nodes)
        _, groups, repeats = found[0]

        def in_groups(value: ir.Value) -> ir.Value:
            if value is keys:
                return transposed(found[0].value, (0, 1, 2, 4, 3), opset)
            if value is values:
                return found[1].value
            sizes = sizes_of(value) or ()
            if len(sizes) < 3 or sizes[:-2] in ((1,), (1, 1)):
                return value
            leading, heads = sizes[:-3], sizes[-3]
            value = with_axes("Unsqueeze", value, [len(sizes) - 2], (*leading, heads, 1, *sizes[-2:]), opset)
            target = integers([0] * len(leading) + [groups, repeats, 0, 0])
            return value if heads == 1 else apply("Reshape", [value, target], (*leading, groups, repeats, *sizes[-2:]))

        result = rebuilt(nodes, in_groups, attention_again)
        batch, heads, *matrix = sizes_of(nodes[-1].outputs[0]) or ()
        joined = apply("Reshape", [result, integers([0, groups * repeats, 1, 0, 0])], (batch, heads, 1, *matrix))
        return with_axes("Squeeze", joined, [2], (batch, heads, *matrix), opset)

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
