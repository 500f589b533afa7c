"""ONNX Runtime's Attention and MultiHeadAttention."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from graphweld.operators.dtypes import ElementType
from graphweld.operators.expansions import add
from graphweld.operators.heads import attend, distances, extend, mask_out, merge_heads, split_heads
from graphweld.operators.record import Operator
from graphweld.operators.registry import define
from graphweld.operators.signatures import FLAG_VALUES, Signature
from graphweld.operators.sizes import UnknownError

if TYPE_CHECKING:
    import onnx_ir as ir

    from graphweld.graph.building import Builder
    from graphweld.graph.expansion.use import Use


_LOWEST = float(np.finfo(np.float32).min)


def _attention_expansion(build: Builder, use: Use) -> list[ir.Value | None]:
    heads, past = use.attribute("num_heads"), use.optional(4)
    widths = use.attribute("qkv_hidden_sizes") or [build.fixed_size(use[1], 1) // 3] * 3
    projected = build.split(add(build, build.op("MatMul", use[0], use[1]), use.optional(2)), widths, 2)
    query, key, value = (
        split_heads(build, item, heads, width // heads) for item, width in zip(projected, widths, strict=True)
    )
    past_key, past_value = (past and build.op("Gather", past, index) for index in range(2))
    key, value = extend(build, past_key, key), extend(build, past_value, value)
    bias = _bias(build, use, query, key, past_key, use.optional(3), use.optional(5))
    output = attend(build, query, key, value, bias, use.attribute("scale") or None).output
    present = None
    if use.wants(1):
        present = build.op("Concat", build.unsqueeze(key, [0]), build.unsqueeze(value, [0]), axis=0)
    return [merge_heads(build, output), present]


def _multi_head_attention_expansion(build: Builder, use: Use) -> list[ir.Value]:
    query, key, value = _projections(build, use)
    key, value = extend(build, use.optional(6), key), extend(build, use.optional(7), value)
    bias = _bias(build, use, query, key, use.optional(6), use.optional(4), use.optional(5))
    stages = attend(build, query, key, value, bias, use.attribute("scale") or None)
    return [merge_heads(build, stages.output), key, value, stages.biased]


def _projections(build: Builder, use: Use) -> list[ir.Value]:
    """Return the query, key and value with their biases added, however they were packed."""
    given = [item for index in range(3) if (item := use.optional(index)) is not None]
    if len(given) < 3:
        # The last one is [batch, tokens, heads, 2 or 3, size].
        packed = given.pop()
        width = build.fixed_size(packed, 2) * build.fixed_size(packed, 4)
        parts = [build.op("Gather", packed, index, axis=3) for index in range(3 - len(given))]
        given += [build.reshape(part, [0, 0, width]) for part in parts]
    heads, bias = use.attribute("num_heads"), use.optional(3)
    projections, start = [], 0
    for item in given:
        # A key or value of rank 4 was split into heads, and given its bias, in an earlier run.
        if len(build.shape(item)) == 3:
            end = start + build.fixed_size(item, 2)
            item = split_heads(build, add(build, item, bias and build.slice(bias, 0, start, end)), heads)
            start = end
        projections.append(item)
    return projections


def _bias(
    build: Builder,
    use: Use,
    query: ir.Value,
    key: ir.Value,
    past: ir.Value | None,
    mask: ir.Value | None,
    given: ir.Value | None,
) -> ir.Value | None:
    bias = None
    if mask is not None:
        bias = mask_out(build, _visible(build, mask, key), None, use.attribute("mask_filter_value", -10000.0), query)
    if use.attribute("unidirectional"):
        earlier = build.op("Less", distances(build, query, key, past and build.size(past, 2)), 1)
        if build.shape(key)[2] != build.shape(query)[2] + (build.shape(past)[2] if past else 0):
            # However many keys there are, the last query sees them all.
            is_last = build.op("Equal", build.op("Add", build.positions(query, 2), 1), build.size(query, 2))
            earlier = build.op("Or", earlier, build.unsqueeze(is_last, [1]))
        bias = mask_out(build, earlier, bias, _LOWEST, query)
    return given if bias is None else add(build, bias, given)


def _visible(build: Builder, mask: ir.Value, key: ir.Value) -> ir.Value:
    rank, mask = len(build.shape(mask)), build.cast(mask, ElementType.INT64)
    if rank == 3:
        return build.unsqueeze(build.op("Greater", mask, 0), [1])
    if rank == 2:
        # A mask of one column is a dummy that hides nothing, whatever it holds.
        floor = build.op("Where", build.op("Equal", build.size(mask, 1), 1), np.iinfo(np.int64).min, 0)
        return build.unsqueeze(build.op("Greater", mask, floor), [1, 2])
    if rank != 1:
        raise UnknownError(f"a mask of rank {rank} is not supported")
    positions, batch = build.positions(key, 2), build.size(key, 0)
    if build.shape(mask)[0] == build.shape(key)[0]:
        return build.op("Less", positions, build.unsqueeze(mask, [1, 2, 3]))
    # The end of each sequence comes first. The starts follow only in a mask of 2 * batch entries. In one of
    # 3 * batch + 2, what follows are offsets into packed tokens, which repeat what the ends say.
    length, twice = build.size(mask, 0), build.op("Mul", batch, 2)
    bounds = build.op("Concat", mask, build.op("Expand", [0], batch), axis=0)
    ends = build.slice(bounds, 0, 0, batch)
    starts = build.op("Where", build.op("Equal", length, twice), build.slice(bounds, 0, batch, twice), 0)
    ends, starts = (build.unsqueeze(item, [1, 2, 3]) for item in (ends, starts))
    return build.op("And", build.op("Less", positions, ends), build.op("Not", build.op("Less", positions, starts)))


define(
    Operator(
        "com.microsoft::Attention",
        expand=_attention_expansion,
        signature=Signature(
            6,
            "mask_filter_value num_heads qkv_hidden_sizes rotary_embedding_dim scale",
            {"do_rotary": [0], "past_present_share_buffer": [0], "unidirectional": FLAG_VALUES},
            outputs=2,
            later_inputs="past_sequence_length",
        ),
    )
)
define(
    Operator(
        "com.microsoft::MultiHeadAttention",
        expand=_multi_head_attention_expansion,
        signature=Signature(
            8,
            "mask_filter_value num_heads scale",
            {"unidirectional": FLAG_VALUES},
            outputs=4,
            later_inputs="past_sequence_length cache_indirection",
        ),
    )
)
