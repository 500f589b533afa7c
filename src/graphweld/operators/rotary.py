"""Rotary position embeddings, standard and ONNX Runtime's."""

from __future__ import annotations

from typing import TYPE_CHECKING

from graphweld.operators.record import Operator
from graphweld.operators.registry import define
from graphweld.operators.shapes import same_shape
from graphweld.operators.signatures import FLAG_VALUES, Signature

if TYPE_CHECKING:
    import onnx_ir as ir

    from graphweld.graph.building import Builder
    from graphweld.graph.expansion.use import Use


def rotate(build: Builder, x: ir.Value, cosines: ir.Value, sines: ir.Value, interleaved: bool, pairs: int) -> ir.Value:
    """Rotate the first `pairs` pairs along the last of four axes. The angles have one entry for each pair."""
    size = build.fixed_size(x, -1)
    rest = []
    if 2 * pairs < size:
        x, *rest = build.split(x, [2 * pairs, size - 2 * pairs], 3)
    if interleaved:
        first, second = (build.op("Slice", x, [start], [size], [3], [2]) for start in range(2))
    else:
        first, second = build.split(x, [pairs, pairs], 3)
    real = build.op("Sub", build.op("Mul", first, cosines), build.op("Mul", second, sines))
    imaginary = build.op("Add", build.op("Mul", first, sines), build.op("Mul", second, cosines))
    parts = [real, imaginary]
    if interleaved:
        woven = build.op("Concat", *(build.unsqueeze(part, [4]) for part in parts), axis=4)
        parts = [build.reshape(woven, [0, 0, 0, 2 * pairs])]
    return build.op("Concat", *parts, *rest, axis=3) if len(parts) + len(rest) > 1 else parts[0]


def _embed(build: Builder, use: Use, angles: list[ir.Value], size: int) -> list[ir.Value]:
    """`angles` are the cosines and sines, as [batch, tokens, pairs]. `size` is a head's, if heads are merged."""
    x = use[0]
    merged = len(build.shape(x)) == 3
    if merged:
        x = build.reshape(x, [0, 0, build.fixed_size(x, 2) // size, size])
    pairs = (use.attribute("rotary_embedding_dim") or build.fixed_size(x, 3)) // 2
    if build.shape(angles[0])[-1] != pairs:
        angles = [build.slice(item, 2, 0, pairs) for item in angles]
    cosines, sines = (build.unsqueeze(item, [2 if merged else 1]) for item in angles)
    result = rotate(build, x, cosines, sines, bool(use.attribute("interleaved")), pairs)
    return [build.reshape(result, [0, 0, build.fixed_size(use[0], 2)]) if merged else result]


def _standard_expansion(build: Builder, use: Use) -> list[ir.Value]:
    positions = use.optional(3)
    angles = [table if positions is None else build.op("Gather", table, positions) for table in (use[1], use[2])]
    merged = len(build.shape(use[0])) == 3
    return _embed(build, use, angles, build.fixed_size(use[0], 2) // use.attribute("num_heads") if merged else 0)


define(Operator("RotaryEmbedding", shape=same_shape, expand=_standard_expansion))


def _microsoft_expansion(build: Builder, use: Use) -> list[ir.Value]:
    x, positions, heads = use[0], use[1], use.attribute("num_heads")
    merged = len(build.shape(x)) == 3
    if len(build.shape(positions)) < 2:
        # It is the position of the first token.
        first = build.reshape(positions, [1])
        positions = build.unsqueeze(build.op("Add", build.positions(x, 1 if merged else 2), first), [0])
    size = build.fixed_size(x, 2) // heads if heads and merged else 2 * build.fixed_size(use[2], 1)
    return _embed(build, use, [build.op("Gather", table, positions) for table in (use[2], use[3])], size)


define(
    Operator(
        "com.microsoft::RotaryEmbedding",
        expand=_microsoft_expansion,
        joins_regions=True,
        signature=Signature(
            4, "num_heads rotary_embedding_dim", {"interleaved": FLAG_VALUES, "is_packed_batching": [0], "scale": [1]}
        ),
    )
)
