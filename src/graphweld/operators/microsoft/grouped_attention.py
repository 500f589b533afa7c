"""ONNX Runtime's GroupQueryAttention: causal, with a cache in which each sequence has a length of its own."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from graphweld.operators.dtypes import ElementType
from graphweld.operators.heads import attend, distances, mask_out, merge_heads, split_heads
from graphweld.operators.record import Operator, Writing
from graphweld.operators.registry import define
from graphweld.operators.rotary import rotate
from graphweld.operators.signatures import FLAG_VALUES, Signature
from graphweld.operators.sizes import UnknownError

if TYPE_CHECKING:
    import onnx_ir as ir

    from graphweld.graph.building import Builder
    from graphweld.graph.expansion.use import Use
    from graphweld.graph.inference.facts import Call
    from graphweld.operators.shapes import PartialShape


_INT64 = ElementType.INT64


def _group_query_attention_expansion(build: Builder, use: Use) -> list[ir.Value]:
    query, key, value = _projections(build, use)
    total, new = build.reshape(build.cast(use[6], _INT64), [1]), build.size(query, 2)
    lengths = build.op("Add", build.reshape(build.cast(use[5], _INT64), [-1, 1, 1, 1]), 1)
    # A first prompt starts at position 0, and is padded on the right.
    is_prompt = build.op("Equal", total, new)
    cached = stored = build.op("Where", is_prompt, 0, build.op("Sub", lengths, new))
    if build.shape(key)[2] != build.shape(query)[2]:
        # A layer that shares another's cache gets no new keys, and the cache already has the queries' own.
        stored = build.op("Where", build.op("Equal", build.size(key, 2), 0), lengths, cached)
    if use.attribute("do_rotary"):
        positions = build.op("Add", build.squeeze(cached, [3]), build.positions(query, 2))
        if use.optional(9) is not None:
            # For a first prompt, only the first entry counts: it is where every sequence starts.
            start = build.slice(build.reshape(use[9], [-1]), 0, 0, 1)
            positions = build.op("Where", is_prompt, build.op("Add", positions, start), build.unsqueeze(use[9], [1]))
        query, key = (_rotate(build, use, item, positions) for item in (query, key))
    key, value = (
        _store(build, use.optional(3), key, stored, total),
        _store(build, use.optional(4), value, stored, total),
    )

    ahead, window = distances(build, query, key, cached), use.attribute("local_window_size", -1)
    visible = build.op("Less", build.positions(key, 2), lengths)
    if use.attribute("causal", 1):
        visible = build.op("And", build.op("Less", ahead, 1), visible)
    elif window > 0:
        raise UnknownError("local_window_size needs causal=1")
    if window > 0:
        visible = build.op("And", visible, build.op("Greater", ahead, -window))
    bias = use.optional(10)
    if bias is not None:
        missing = build.op("Sub", build.size(key, 2), build.size(bias, 3))
        bias = build.op("Pad", bias, build.sizes([*[0] * 7, missing]))
    bias = mask_out(build, visible, bias, float(np.finfo(np.float32).min), query)
    scale, softcap = use.attribute("scale") or None, use.attribute("softcap", 0.0)
    output = merge_heads(build, attend(build, query, key, value, bias, scale, softcap, sink=_sink(build, use)).output)
    if window > 0:
        # A padding token whose window has left its sequence behind gets zeros.
        behind = build.op("Sub", build.unsqueeze(build.positions(query, 2), [1]), window - 1)
        has_keys = build.op("Less", behind, build.squeeze(lengths, [3]))
        output = build.op("Where", has_keys, output, build.scalar(0, output))
    return [output, key, value]


def _rotate(build: Builder, use: Use, x: ir.Value, positions: ir.Value) -> ir.Value:
    if build.shape(x)[2] != build.shape(positions)[2]:
        positions = build.slice(positions, 2, 0, build.size(x, 2))
    cosines, sines = (build.op("Gather", table, positions) for table in (use[7], use[8]))
    return rotate(build, x, cosines, sines, bool(use.attribute("rotary_interleaved")), build.fixed_size(use[7], 1))


def _sink(build: Builder, use: Use) -> ir.Value | None:
    if use.optional(11) is not None:
        return build.reshape(use[11], [-1, 1, 1])
    return build.scalar(0, use[0]) if use.attribute("smooth_softmax") == 1 else None


def _projections(build: Builder, use: Use) -> list[ir.Value]:
    counts = [use.attribute("num_heads"), *[use.attribute("kv_num_heads")] * 2]
    if use.optional(1) is None:
        size = build.fixed_size(use[0], 2) // sum(counts)
        parts = build.split(use[0], [count * size for count in counts], 2)
    else:
        parts = [use[0], use[1], use[2]]
    query, key, value = (split_heads(build, part, count) for part, count in zip(parts, counts, strict=True))
    return [
        _normalized(build, use, query, 14, "q_norm_epsilon"),
        _normalized(build, use, key, 15, "k_norm_epsilon"),
        value,
    ]


def _normalized(build: Builder, use: Use, x: ir.Value, position: int, attribute: str) -> ir.Value:
    if use.optional(position) is None:
        return x
    epsilon = use.attribute(attribute, use.attribute("qk_norm_epsilon", 1e-6))
    return build.op("RMSNormalization", x, use[position], axis=-1, epsilon=epsilon)


def _shapes(call: Call) -> list[PartialShape]:
    batch, tokens, width = call.shape()
    heads, key_heads = call.attribute("num_heads"), call.attribute("kv_num_heads")
    size = width // (heads if call.has(1) else heads + 2 * key_heads) if isinstance(width, int) else None
    present = batch, key_heads, None, size
    return [(batch, tokens, size and heads * size), present, present]


def _store(build: Builder, past: ir.Value | None, new: ir.Value, cached: ir.Value, total: ir.Value) -> ir.Value:
    """Return a cache with each sequence's `cached` old tokens, then its new ones, and then zeros."""
    if past is None:
        return new
    heads, size = build.fixed_size(new, 1), build.fixed_size(new, 3)
    room, count = build.size(past, 2), build.size(new, 2)
    length = build.op("Where", build.op("Greater", room, total), room, total)
    slots = build.op("Range", 0, build.squeeze(length, [0]), 1)
    cached = build.squeeze(cached, [3])
    # Pick rows from the old tokens, the new ones and a last row of zeros, which is at `blank`.
    pool = build.op("Pad", build.op("Concat", past, new, axis=2), [0, 0, 0, 0, 0, 0, 1, 0])
    blank = build.op("Add", room, count)
    moved = build.op("Add", build.op("Sub", slots, cached), room)
    rows = build.op(
        "Where", build.op("Less", slots, cached), slots, build.op("Where", build.op("Less", moved, blank), moved, blank)
    )
    head_numbers = build.op(
        "Add",
        build.op("Mul", build.reshape(build.positions(new, 0), [-1, 1, 1]), heads),
        np.arange(heads).reshape(-1, 1),
    )
    rows = build.op("Add", rows, build.op("Mul", head_numbers, build.op("Add", blank, 1)))
    return build.op("Gather", build.reshape(pool, [-1, size]), rows)


class _Windows:
    def __contains__(self, size: object) -> bool:
        return isinstance(size, int) and (size == -1 or size > 0)


define(
    Operator(
        "com.microsoft::GroupQueryAttention",
        shapes=_shapes,
        expand=_group_query_attention_expansion,
        controls=(6,),
        joins_regions=True,
        lengthens=lambda op: [(3, 1, 2), (4, 2, 2)],
        writing=Writing.ANYWHERE,
        signature=Signature(
            16,
            # `qk_output` applies only to an output that is refused.
            "k_norm_epsilon kv_num_heads num_heads q_norm_epsilon qk_norm_epsilon qk_output scale softcap",
            {
                **dict.fromkeys(("causal", "do_rotary", "rotary_interleaved"), FLAG_VALUES),
                **dict.fromkeys(("k_quant_type", "v_quant_type"), ("NONE",)),
                **dict.fromkeys(("kv_cache_bit_width", "sliding_window_cache"), (0,)),
                "local_window_size": _Windows(),
                "smooth_softmax": (-1, 0, 1),
            },
            outputs=3,
            refused_inputs={12: "k_scale", 13: "v_scale"},
            later_inputs="query_seqlens",
            later_outputs="output_qk",
        ),
    )
)
