"""Attention written with the batch and the heads as one axis, as in BART, CLIP and Whisper.

Joining those axes copies Q, K and V, and the Reshapes around the mask hide the pattern. On four axes neither is needed.
"""

import onnx_ir as ir

from graphweld.backends.cpu.attention import attention_again, attention_pattern, inputs_of_attention
from graphweld.backends.cpu.common.copies import rebuilt, transposed
from graphweld.backends.cpu.common.operands import is_elementwise, operand, operands, order_of
from graphweld.backends.cpu.common.rules import Rewrite
from graphweld.backends.cpu.common.sizes import covers, same_sizes
from graphweld.rules import (
    Builder,
    Chain,
    Dim,
    Step,
    Subgraph,
    is_op,
    producer_of,
    rank_of,
    remove_dead_nodes,
    sizes_of,
)


class UnflattenHeads(Rewrite):
    """Gives attention on [B*H,S,D] its four axes back."""

    name = "unflatten_heads"
    inference_only = False

    def create_selector(self) -> Chain:
        return attention_pattern(
            lambda node: is_elementwise(node) or is_op(node, "Reshape"),
            _has_four_axes_inside,
            Step("Reshape", at=0),
            starts_at=lambda product: rank_of(product.outputs[0]) == 3,
        )

    def create_node(self, subgraph: Subgraph) -> ir.Value:
        *nodes, _ = subgraph.nodes
        build, (queries, keys, values) = Builder(nodes[0]), inputs_of_attention(nodes)
        sources = {queries: _unflattened(queries), keys: _unflattened(keys), values: _unflattened(values)}
        heads, flat = (sizes_of(sources[queries]) or ())[:2], sizes_of(queries) or ()

        def with_heads(value: ir.Value) -> ir.Value:
            if (source := sources.get(value)) is None:
                return _split_heads(build, value, heads) if _is_per_head(value, flat, heads) else value
            return transposed(build, source, (0, 1, 3, 2)) if _is_transposed(value) else source

        def copy(build: Builder, node: ir.Node, inputs: list[ir.Value | None]) -> ir.Value:
            return inputs[0] if node.op_type == "Reshape" and inputs[0] else attention_again(build, node, inputs)

        return rebuilt(build, nodes, with_heads, copy)

    def post_partition(self, model: ir.Model) -> None:
        remove_dead_nodes(model.graph)


def _is_transposed(value: ir.Value) -> bool:
    return order_of(value.producer()) == (0, 2, 1)


def _unflattened(value: ir.Value) -> ir.Value | None:
    """The value with four axes whose first two were joined to make this one, or its transpose."""
    transpose = value.producer() if _is_transposed(value) else None
    flat = value if transpose is None else operand(transpose, 0)
    reshape = producer_of(flat, "Reshape")
    before, after = None if reshape is None else sizes_of(reshape.inputs[0]), sizes_of(flat)
    if reshape is None or before is None or after is None or len(before) != 4:
        return None
    return reshape.inputs[0] if same_sizes(before[2:], after[1:]) else None


def _has_four_axes_inside(chain: Chain) -> bool:
    *nodes, last = chain.nodes
    inputs = inputs_of_attention(nodes)
    shapes = [sizes_of(_unflattened(value)) for value in inputs]
    heads = (shapes[0] or ())[:2]
    flat_result, flat_scores = sizes_of(nodes[-1].outputs[0]), sizes_of(chain["scores"].outputs[0])
    if (
        flat_result is None
        or flat_scores is None
        or not all(same_sizes(sizes and sizes[:2], heads) for sizes in shapes)
    ):
        return False
    if not same_sizes(sizes_of(last.outputs[0]), (*heads, *flat_result[1:])):
        return False
    between = nodes[nodes.index(chain["scores"]) + 1 : -1]
    return all(_works_on_scores(node, nodes, flat_scores, (*heads, *flat_scores[1:])) for node in between)


def _works_on_scores(
    node: ir.Node, nodes: list[ir.Node], flat: tuple[Dim | None, ...], whole: tuple[Dim | None, ...]
) -> bool:
    """Whether the node means the same when the scores always have four axes."""
    sizes = sizes_of(node.outputs[0])
    if not same_sizes(sizes, flat) and not same_sizes(sizes, whole):
        return False
    if node.op_type == "Reshape":
        return operand(node, 0).producer() in nodes
    for value in operands(node):
        if value.producer() in nodes:
            fits = same_sizes(sizes_of(value), sizes)
        else:
            fits = covers(whole, sizes_of(value)) if len(sizes or ()) == 4 else _is_one_matrix(value)
            fits = fits or (len(sizes or ()) == 3 and _is_per_head(value, flat, whole[:2]))
        if not fits:
            return False
    return True


def _is_one_matrix(value: ir.Value) -> bool:
    sizes = sizes_of(value)
    return sizes is not None and all(size == 1 for size in sizes[:-2])


def _is_per_head(value: ir.Value, flat: tuple[Dim | None, ...], heads: tuple[Dim | None, ...]) -> bool:
    """Whether the value is a bias with a matrix for each head of each sequence, as ALiBi's and DeBERTa's are."""
    sizes = sizes_of(value) or ()
    return (
        len(sizes) == 3 and not _is_one_matrix(value) and same_sizes(sizes[:1], flat[:1]) and isinstance(heads[1], int)
    )


def _split_heads(build: Builder, value: ir.Value, heads: tuple[Dim | None, ...]) -> ir.Value:
    sizes = sizes_of(value) or ()
    target = [size if isinstance(size, int) else -1 for size in heads]
    # With four axes already, the Reshape can copy the last two sizes.
    return build.op("Reshape", build.unsqueeze(value, [0]), [*target, 0, 0], sizes=(*heads, *sizes[1:]))
