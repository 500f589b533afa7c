"""Layer normalizations, with what ONNX Runtime's optimizer fuses into them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from graphweld.operators.dtypes import ElementType
from graphweld.operators.expansions import add
from graphweld.operators.record import Operator
from graphweld.operators.registry import define
from graphweld.operators.signatures import FLAG_VALUES, Signature
from graphweld.operators.sizes import UnknownError

if TYPE_CHECKING:
    import onnx_ir as ir

    from graphweld.graph.building import Builder
    from graphweld.graph.expansion.use import Use


_SIMPLIFIED_NORM = Signature(2, "axis epsilon stash_type", outputs=2)


def _layer_norm(build: Builder, x: ir.Value, scale: ir.Value, bias: ir.Value | None, epsilon: float) -> ir.Value:
    return build.op("LayerNormalization", x, scale, bias, axis=-1, epsilon=epsilon)


def _rms_norm(build: Builder, x: ir.Value, scale: ir.Value, epsilon: float, axis: int = -1) -> ir.Value:
    return build.op("RMSNormalization", x, scale, axis=axis, epsilon=epsilon)


def _inverse_root_mean_square(build: Builder, x: ir.Value, epsilon: float, axes: Sequence[int] = (-1,)) -> ir.Value:
    mean_square = build.reduce("ReduceMean", build.op("Pow", x, 2.0), axes)
    return build.op("Reciprocal", build.op("Sqrt", build.op("Add", mean_square, epsilon)))


def _statistic(build: Builder, use: Use, value: ir.Value) -> ir.Value:
    """These outputs are float32 whatever the input is, while an expansion's results take the input's type."""
    if use.widened or build.dtype(value) != ElementType.FLOAT:
        raise UnknownError("the outputs mean and inv_std_var are supported only for a float32 input")
    return value


# ONNX Runtime writes this one in the standard domain.
def _simplified_layer_norm_expansion(build: Builder, use: Use) -> list[ir.Value | None]:
    epsilon, axis = use.attribute("epsilon", 1e-5), use.attribute("axis", -1)
    result = _rms_norm(build, use[0], use[1], epsilon, axis)
    if not use.wants(1):
        return [result]
    axes = range(axis if axis < 0 else axis - len(build.shape(use[0])), 0)
    return [result, _statistic(build, use, _inverse_root_mean_square(build, use[0], epsilon, axes))]


define(
    Operator(
        "com.microsoft::SimplifiedLayerNormalization",
        expand=_simplified_layer_norm_expansion,
        signature=_SIMPLIFIED_NORM,
    )
)
# ONNX Runtime also writes it in the standard domain.
define(Operator("SimplifiedLayerNormalization", expand=_simplified_layer_norm_expansion, signature=_SIMPLIFIED_NORM))


def _skip_layer_norm_expansion(build: Builder, use: Use) -> list[ir.Value | None]:
    # The bias comes first, so that it fuses with the product before it.
    total, epsilon = add(build, add(build, use[0], use.optional(4)), use[1]), use.attribute("epsilon", 1e-12)
    mean = inverse = None
    if use.wants(1) or use.wants(2):
        mean = _statistic(build, use, build.reduce("ReduceMean", total, [-1]))
        inverse = _inverse_root_mean_square(build, build.op("Sub", total, mean), epsilon)
    return [_layer_norm(build, total, use[2], use.optional(3), epsilon), mean, inverse, total]


define(
    Operator(
        "com.microsoft::SkipLayerNormalization",
        expand=_skip_layer_norm_expansion,
        signature=Signature(5, "epsilon", outputs=4),
    )
)


def _skip_simplified_layer_norm_expansion(build: Builder, use: Use) -> list[ir.Value | None]:
    total, epsilon = add(build, add(build, use[0], use.optional(3)), use[1]), use.attribute("epsilon", 1e-12)
    mean = inverse = None
    if use.wants(1) or use.wants(2):
        inverse = _statistic(build, use, _inverse_root_mean_square(build, total, epsilon))
        mean = build.op("Expand", build.scalar(0, inverse), build.op("Shape", inverse))
    return [_rms_norm(build, total, use[2], epsilon), mean, inverse, total]


define(
    Operator(
        "com.microsoft::SkipSimplifiedLayerNormalization",
        expand=_skip_simplified_layer_norm_expansion,
        signature=Signature(4, "epsilon", outputs=4),
    )
)


def _embed_layer_norm_expansion(build: Builder, use: Use) -> list[ir.Value]:
    return embed_and_normalize(build, use, lambda table, indices: build.op("Gather", use[table], indices))


def embed_and_normalize(build: Builder, use: Use, look_up: Callable[[int, ir.Value], ir.Value]) -> list[ir.Value]:
    """`look_up` takes the position of a table among the inputs, and indices."""
    tokens, segments, mask = use[0], use.optional(1), use.optional(7)
    positions = use.optional(8) or build.positions(tokens, 1)
    total = add(build, look_up(2, tokens), look_up(3, positions))
    if segments is not None:
        total = add(build, total, look_up(4, segments))
    if mask is None:
        lengths = build.op("Expand", np.zeros(1, np.int32), build.size(tokens, 0))
    else:
        lengths = build.reduce("ReduceSum", _ones_in(build, mask), [1], keep=False)
    return [_layer_norm(build, total, use[5], use[6], use.attribute("epsilon", 1e-12)), lengths, total]


def _ones_in(build: Builder, mask: ir.Value) -> ir.Value:
    return build.cast(build.op("Equal", mask, build.scalar(1, mask)), build.dtype(mask))


define(
    Operator(
        "com.microsoft::EmbedLayerNormalization",
        expand=_embed_layer_norm_expansion,
        signature=Signature(9, "epsilon", {"mask_index_type": FLAG_VALUES}, outputs=3),
    )
)
