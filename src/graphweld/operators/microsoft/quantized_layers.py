"""The fused layers that ONNX Runtime's `quantize_dynamic` writes, spelled as their float forms."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING

from graphweld.operators.dtypes import ElementType
from graphweld.operators.microsoft.normalization import embed_and_normalize
from graphweld.operators.record import Operator
from graphweld.operators.registry import define, lookup
from graphweld.operators.signatures import FLAG_VALUES, Signature
from graphweld.operators.versions import Feature

if TYPE_CHECKING:
    from collections.abc import Sequence

    import onnx_ir as ir

    from graphweld.graph.building import Builder
    from graphweld.graph.expansion.use import Use


def _decoded(build: Builder, codes: ir.Value, scale: ir.Value, zero_point: ir.Value | None) -> ir.Value:
    """Unlike DequantizeLinear, this broadcasts, and is folded for constants."""
    levels = build.cast(codes, ElementType.FLOAT)
    if zero_point is not None:
        levels = build.op("Sub", levels, build.cast(zero_point, ElementType.FLOAT))
    return build.op("Mul", levels, scale)


def _dequantized(build: Builder, codes: ir.Value, scale: ir.Value, zero_point: ir.Value | None) -> ir.Value:
    """By one scale, or by one for each column of a matrix. The quantized kernels are found by DequantizeLinear."""
    parameters = [value for value in (scale, zero_point) if value is not None]
    shapes = {tuple(build.shape(value)) for value in parameters}
    if shapes <= {(), (1,)}:
        scalars = [build.squeeze(value, range(len(build.shape(value)))) for value in parameters]
        return build.op("DequantizeLinear", codes, *scalars)
    if shapes == {tuple(build.shape(codes)[1:])} and build.allows(Feature.CHANNEL_SCALES):
        return build.op("DequantizeLinear", codes, *parameters, axis=1)
    return _decoded(build, codes, scale, zero_point)


def _lstm(build: Builder, use: Use) -> Sequence[ir.Value]:
    """The input is rounded to 8 bits as in ONNX Runtime. The hidden state, which it rounds too, stays float32."""

    def weights(position: int, first_parameter: int) -> ir.Value:
        # The parameters are [directions] or [directions, gates], and the codes [directions, inputs, gates].
        scale, zero_point = (build.reshape(use[first_parameter + at], [0, -1, 1]) for at in range(2))
        return _decoded(build, build.transpose(use[position], [0, 2, 1]), scale, zero_point)

    data = build.op("DequantizeLinear", *build.ops("DynamicQuantizeLinear", [use[0]], 3))
    operands = data, weights(1, 8), weights(2, 10), *use.inputs[3:8]
    return build.ops("LSTM", operands, len(use.outputs), **use.op.attributes)


def _attention(build: Builder, use: Use) -> Sequence[ir.Value | None] | None:
    data, weights = (_dequantized(build, use[at], use[3 + at], use.optional(6 + at)) for at in range(2))
    attention = lookup("Attention", "com.microsoft")
    assert attention is not None and attention.expand is not None
    return attention.expand(build, dataclasses.replace(use, inputs=[data, weights, use[2], *map(use.optional, (5, 8))]))


def _embed_layer_norm(build: Builder, use: Use) -> list[ir.Value]:
    """Inputs 2 to 6 have their scales six places on, and their zero points eleven."""

    def look_up(table: int, indices: ir.Value) -> ir.Value:
        return _dequantized(build, build.op("Gather", use[table], indices), use[table + 6], use[table + 11])

    gain, shift = (_decoded(build, use[at], use[at + 6], use[at + 11]) for at in (5, 6))
    inputs = [*use.inputs[:5], gain, shift, use.optional(7)]
    return embed_and_normalize(build, dataclasses.replace(use, inputs=inputs), look_up)


define(
    Operator(
        "com.microsoft::DynamicQuantizeLSTM",
        expand=_lstm,
        signature=Signature(
            12, "activation_alpha activation_beta activations clip direction hidden_size input_forget", outputs=3
        ),
    ),
    Operator(
        "com.microsoft::QAttention",
        expand=_attention,
        signature=Signature(
            9,
            "mask_filter_value num_heads scale",
            {"do_rotary": [0], "past_present_share_buffer": [0], "unidirectional": FLAG_VALUES},
            outputs=2,
        ),
    ),
    Operator(
        "com.microsoft::QEmbedLayerNormalization",
        expand=_embed_layer_norm,
        signature=Signature(18, "epsilon", outputs=2),
    ),
)
