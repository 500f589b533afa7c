"""The standard Attention operator."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from graphweld.operators.dtypes import ElementType
from graphweld.operators.heads import attend, distances, extend, mask_out, merge_heads, split_heads
from graphweld.operators.record import Operator
from graphweld.operators.registry import define

if TYPE_CHECKING:
    import onnx_ir as ir

    from graphweld.graph.building import Builder
    from graphweld.graph.expansion.use import Use


def _attention_expansion(build: Builder, use: Use) -> list[ir.Value] | None:
    query, key, value = use[0], use[1], use[2]
    if build.dtype(query) != ElementType.FLOAT:
        return None
    merged = len(build.shape(query)) == 3
    if merged:
        query = split_heads(build, query, use.attribute("q_num_heads"))
        key, value = (split_heads(build, item, use.attribute("kv_num_heads")) for item in (key, value))
    key, value = extend(build, use.optional(4), key), extend(build, use.optional(5), value)
    bias = _bias(build, use, query, key)
    # A causal mask alone leaves every query a key.
    may_mask_all = use.optional(3) is not None or use.optional(6) is not None or "left_window_size" in use.op.attributes
    stages = attend(build, query, key, value, bias, use.attribute("scale"), use.attribute("softcap", 0.0), may_mask_all)
    shown = stages[use.attribute("qk_matmul_output_mode", 0)]
    return [merge_heads(build, stages.output) if merged else stages.output, key, value, shown]


def _bias(build: Builder, use: Use, query: ir.Value, key: ir.Value) -> ir.Value | None:
    bias, past, lengths = use.optional(3), use.optional(4), use.optional(6)
    if bias is not None:
        if build.dtype(bias) == ElementType.BOOL:
            bias = mask_out(build, bias, None, -math.inf, query)
        bias = _pad_to_keys(build, build.cast(bias, ElementType.FLOAT), key)
    offset = None if past is None else build.size(past, 2)
    if lengths is not None:
        lengths = build.reshape(lengths, [-1, 1, 1, 1])
        offset = build.op("Sub", lengths, build.size(query, 2))
        bias = mask_out(build, build.op("Less", build.positions(key, 2), lengths), bias, -math.inf, query)
    ahead = 0 if use.attribute("is_causal") else use.attribute("right_window_size", -1)
    if ahead >= 0:
        visible = build.op("LessOrEqual", distances(build, query, key, offset), ahead)
        bias = mask_out(build, visible, bias, -math.inf, query)
    if (behind := use.attribute("left_window_size", -1)) >= 0:
        visible = build.op("GreaterOrEqual", distances(build, query, key, offset), -behind)
        bias = mask_out(build, visible, bias, -math.inf, query)
    return bias


def _pad_to_keys(build: Builder, bias: ir.Value, key: ir.Value) -> ir.Value:
    """A mask may be shorter than the keys, and then hides the rest."""
    if build.shape(bias)[-1] == build.shape(key)[2]:
        return bias
    missing = build.op("Sub", build.size(key, 2), build.size(bias, -1))
    return build.op("Pad", bias, build.sizes([0, missing]), -math.inf, [-1])


define(Operator("Attention", expand=_attention_expansion, lengthens=lambda op: [(4, 1, 2), (5, 2, 2)]))
