"""The attention operators of decoders, which kernels run whole. Spelled out, they would copy the cache many times.

In a float16 model the casts around such an operator join its group, so that only the cache is float16.
"""

import onnx_ir as ir

from graphweld.backends.cpu.common.epilogues import REACH
from graphweld.backends.cpu.common.operands import FLOAT, Verdict
from graphweld.backends.cpu.common.rules import Fusion
from graphweld.rules import Selector, input_at, is_op, is_read, objection_to, only_reader, rank_of, traits_of

_HALF = ir.DataType.FLOAT16


def is_kept_whole(node: ir.Node) -> bool:
    """An encoder gains more from the rewrites that see it spelled out, such as the one that skips padding."""
    if is_op(node, "Attention"):
        return bool(input_at(node, 4) or input_at(node, 6) or node.attributes.get_int("is_causal"))
    if node.op_type == "RotaryEmbedding" and node.domain in ("", "com.microsoft"):
        return _has_cache(node.graph) or not _leads_to_spelled_attention(node)
    return (node.domain, node.op_type) == ("com.microsoft", "GroupQueryAttention")


def _has_cache(graph: ir.Graph | None) -> bool:
    heads = (
        value for value in (graph.inputs if graph else ()) if value.dtype in (FLOAT, _HALF) and rank_of(value) == 4
    )
    return any(traits_of(reader).lengthens for value in heads for reader in value.consumers())


def _leads_to_spelled_attention(node: ir.Node) -> bool:
    reached = [node]
    for current in reached:
        for reader in current.outputs[0].consumers():
            if reader.op_type in ("Attention", "MatMul", "MultiHeadAttention"):
                return not is_kept_whole(reader)
            if len(reached) < REACH and (traits_of(reader).view or traits_of(reader).elementwise):
                reached.append(reader)
    return False


class WholeAttention(Fusion):
    """Keeps a decoder's GroupQueryAttention, Attention and RotaryEmbedding as one step each."""

    name = "whole_attention"
    kind = "whole_attention:1"

    def create_selector(self) -> Selector:
        return _WithCasts()


class _WithCasts(Selector):
    def select(self, node: ir.Node) -> bool:
        if not is_kept_whole(node):
            return False
        verdict = _is_native(node)
        return self.decline(verdict, node) if isinstance(verdict, str) else bool(verdict)

    def select_input(self, node: ir.Node, producer: ir.Node) -> bool:
        if is_op(node, "Cast") or not _converts(producer, FLOAT, _HALF):
            return False
        result, count = producer.outputs[0], 1 if node.op_type == "RotaryEmbedding" else 3
        return only_reader(result) is node and result not in node.inputs[count:]

    def select_output(self, node: ir.Node, consumer: ir.Node) -> bool:
        return (
            not is_op(node, "Cast") and _converts(consumer, _HALF, FLOAT) and only_reader(node.outputs[0]) is consumer
        )


def _converts(node: ir.Node, source: ir.DataType, target: ir.DataType) -> bool:
    value = input_at(node, 0)
    return is_op(node, "Cast") and value is not None and (value.dtype, node.outputs[0].dtype) == (source, target)


def _is_native(node: ir.Node) -> Verdict:
    first = input_at(node, 0)
    if first is None or first.dtype not in (FLOAT, _HALF) or objection_to(node):
        return False
    if node.op_type != "Attention":
        return True
    mask = input_at(node, 3)
    if len(node.outputs) > 3 and is_read(node.outputs[3]):
        return f"the scores of {node.name} are read"
    return mask is None or mask.dtype in (ir.DataType.BOOL, FLOAT, _HALF) or f"{mask.name} is {mask.dtype}"
