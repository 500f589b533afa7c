"""The pieces that every attention operator is made of. Heads are laid out as [batch, heads, tokens, size]."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, NamedTuple

from graphweld.operators.expansions import add

if TYPE_CHECKING:
    import onnx_ir as ir

    from graphweld.graph.building import Builder


class Stages(NamedTuple):
    scores: ir.Value
    capped: ir.Value
    biased: ir.Value
    weights: ir.Value
    output: ir.Value


def split_heads(build: Builder, x: ir.Value, heads: int, size: int | None = None) -> ir.Value:
    size = size or build.fixed_size(x, 2) // heads
    return build.transpose(build.reshape(x, [0, 0, heads, size]), [0, 2, 1, 3])


def merge_heads(build: Builder, x: ir.Value) -> ir.Value:
    heads, size = build.shape(x)[1::2]
    width = heads * size
    return build.reshape(build.transpose(x, [0, 2, 1, 3]), [0, 0, width if isinstance(width, int) else -1])


def extend(build: Builder, past: ir.Value | None, new: ir.Value) -> ir.Value:
    if past is None:
        return new
    joined = build.op("Concat", past, new, axis=2)
    heads, size = build.shape(new)[1::2]
    if isinstance(heads, int) and isinstance(size, int) and build.shape(joined)[1::2] != (heads, size):
        # Either may be empty, so Concat promises the sizes of neither.
        return build.reshape(joined, [0, heads, 0, size])
    return joined


def distances(build: Builder, query: ir.Value, key: ir.Value, offset: ir.Value | None) -> ir.Value:
    """How far each key lies ahead of each query, if `offset` keys come before the first query."""
    queries = add(build, build.unsqueeze(build.positions(query, 2), [1]), offset)
    return build.op("Sub", build.positions(key, 2), queries)


def mask_out(build: Builder, visible: ir.Value, bias: ir.Value | None, fill: float, like: ir.Value) -> ir.Value:
    """The bias where a key is visible, and `fill` where it is not."""
    return build.op("Where", visible, bias or build.scalar(0, like), build.scalar(fill, like))


def attend(
    build: Builder,
    query: ir.Value,
    key: ir.Value,
    value: ir.Value,
    bias: ir.Value | None,
    scale: float | None,
    softcap: float = 0.0,
    zero_if_all_masked: bool = False,
    sink: ir.Value | None = None,
) -> Stages:
    """`sink` is one more score for each head, as [heads, 1, 1], which takes weight but has no value."""
    if scale is None:
        scale = 1 / math.sqrt(build.fixed_size(query, 3))
    key, value = (_repeat_heads(build, item, query) for item in (key, value))
    scores = build.op("Mul", build.op("MatMul", query, build.transpose(key, [0, 1, 3, 2])), scale)
    capped = scores
    if softcap > 0:
        capped = build.op("Mul", build.op("Tanh", build.op("Div", scores, softcap)), softcap)
    biased = add(build, capped, bias)
    if sink is None:
        weights = build.op("Softmax", biased, axis=3)
    else:
        column = build.op("Expand", sink, build.sizes([*(build.size(query, axis) for axis in range(3)), 1]))
        weights = build.slice(build.op("Softmax", build.op("Concat", biased, column, axis=3), axis=3), 3, 0, -1)
    if zero_if_all_masked and bias is not None:
        # Such a row is NaN. So is one with a NaN in a live key, and only the bias tells them apart.
        weights = build.op("Where", build.op("Equal", bias, -math.inf), build.scalar(0, weights), weights)
    return Stages(scores, capped, biased, weights, build.op("MatMul", weights, value))


def _repeat_heads(build: Builder, x: ir.Value, query: ir.Value) -> ir.Value:
    """Give each query head the head that its group shares."""
    batch, shared, tokens, size = build.shape(x)
    if shared == build.shape(query)[1]:
        return x
    heads = build.fixed_size(query, 1)
    repeated = build.op("Expand", build.unsqueeze(x, [2]), [1, 1, heads // build.fixed_size(x, 1), 1, 1])
    return build.reshape(repeated, [batch, heads, tokens if isinstance(tokens, int) else build.size(x, 2), size])
