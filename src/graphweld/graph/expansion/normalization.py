"""Normalizations, as operators that work along the last axis."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from graphweld.graph.building import Builder
from graphweld.graph.expansion.registry import Use, add, expands
from graphweld.operators.axes import normalize_axis
from graphweld.operators.signatures import MICROSOFT
from graphweld.operators.sizes import UnknownError, product


def _divide_by_root_mean_square(build: Builder, x: ir.Value, epsilon: float, axes: Sequence[int] = (-1,)) -> ir.Value:
    mean_square = build.reduce("ReduceMean", build.op("Pow", x, 2.0), axes)
    return build.op("Div", x, build.op("Sqrt", build.op("Add", mean_square, epsilon)))


def _standardize(build: Builder, x: ir.Value, epsilon: float) -> ir.Value:
    return _divide_by_root_mean_square(build, build.op("Sub", x, build.reduce("ReduceMean", x, [-1])), epsilon)


def _layer_norm(build: Builder, x: ir.Value, scale: ir.Value, bias: ir.Value | None, epsilon: float) -> ir.Value:
    if build.opset >= 17:
        return build.op("LayerNormalization", x, scale, bias, axis=-1, epsilon=epsilon)
    return add(build, build.op("Mul", _standardize(build, x, epsilon), scale), bias)


def _rms_norm(build: Builder, x: ir.Value, scale: ir.Value, epsilon: float, axis: int = -1) -> ir.Value:
    if build.opset >= 23:
        return build.op("RMSNormalization", x, scale, axis=axis, epsilon=epsilon)
    axes = range(axis if axis < 0 else axis - len(build.shape(x)), 0)
    return build.op("Mul", _divide_by_root_mean_square(build, x, epsilon, axes), scale)


# ONNX Runtime writes this one in the standard domain.
@expands("SimplifiedLayerNormalization")
@expands("SimplifiedLayerNormalization", domain=MICROSOFT)
def _simplified_layer_norm(build: Builder, use: Use) -> list[ir.Value | None]:
    epsilon, axis = use.attribute("epsilon", 1e-5), use.attribute("axis", -1)
    result = _rms_norm(build, use[0], use[1], epsilon, axis)
    if not use.wants(1):
        return [result]
    axes = range(axis if axis < 0 else axis - len(build.shape(use[0])), 0)
    return [result, _statistic(build, use, _inverse_root_mean_square(build, use[0], epsilon, axes))]


@expands("SkipLayerNormalization", domain=MICROSOFT)
def _skip_layer_norm(build: Builder, use: Use) -> list[ir.Value | None]:
    # The bias comes first, so that it fuses with the product before it.
    total, epsilon = add(build, add(build, use[0], use.optional(4)), use[1]), use.attribute("epsilon", 1e-12)
    mean = inverse = None
    if use.wants(1) or use.wants(2):
        mean = _statistic(build, use, build.reduce("ReduceMean", total, [-1]))
        inverse = _inverse_root_mean_square(build, build.op("Sub", total, mean), epsilon)
    return [_layer_norm(build, total, use[2], use.optional(3), epsilon), mean, inverse, total]


@expands("SkipSimplifiedLayerNormalization", domain=MICROSOFT)
def _skip_simplified_layer_norm(build: Builder, use: Use) -> list[ir.Value | None]:
    total, epsilon = add(build, add(build, use[0], use.optional(3)), use[1]), use.attribute("epsilon", 1e-12)
    mean = inverse = None
    if use.wants(1) or use.wants(2):
        inverse = _statistic(build, use, _inverse_root_mean_square(build, total, epsilon))
        mean = build.op("Expand", build.scalar(0, inverse), build.op("Shape", inverse))
    return [_rms_norm(build, total, use[2], epsilon), mean, inverse, total]


def _inverse_root_mean_square(build: Builder, x: ir.Value, epsilon: float, axes: Sequence[int] = (-1,)) -> ir.Value:
    mean_square = build.reduce("ReduceMean", build.op("Pow", x, 2.0), axes)
    return build.op("Reciprocal", build.op("Sqrt", build.op("Add", mean_square, epsilon)))


def _statistic(build: Builder, use: Use, value: ir.Value) -> ir.Value:
    """These outputs are float32 whatever the input is, while an expansion's results take the input's type."""
    if use.widened or build.dtype(value) != ir.DataType.FLOAT:
        raise UnknownError("the outputs mean and inv_std_var are supported only for a float32 input")
    return value


@expands("EmbedLayerNormalization", domain=MICROSOFT)
def _embed_layer_norm(build: Builder, use: Use) -> list[ir.Value]:
    tokens, segments, mask = use[0], use.optional(1), use.optional(7)
    positions = use.optional(8) or build.positions(tokens, 1)
    total = add(build, build.op("Gather", use[2], tokens), build.op("Gather", use[3], positions))
    if segments is not None:
        total = add(build, total, build.op("Gather", use[4], segments))
    if mask is None:
        lengths = build.op("Expand", np.zeros(1, np.int32), build.size(tokens, 0))
    else:
        lengths = build.reduce("ReduceSum", _ones_in(build, mask), [1], keep=False)
    return [_layer_norm(build, total, use[5], use[6], use.attribute("epsilon", 1e-12)), lengths, total]


def _ones_in(build: Builder, mask: ir.Value) -> ir.Value:
    return build.cast(build.op("Equal", mask, build.scalar(1, mask)), build.dtype(mask))


@expands("GroupNormalization", "InstanceNormalization")
def _group_norm(build: Builder, use: Use) -> list[ir.Value] | None:
    shape, channels = build.shape(use[0]), build.fixed_size(use[0], 1)
    groups, scales = use.attribute("num_groups", channels), build.fixed_size(use[1], 0)
    if build.dtype(use[0]) != ir.DataType.FLOAT or channels % groups or scales not in (channels, groups):
        return None
    rows = build.reshape(use[0], [shape[0], groups, product(shape[2:]) * (channels // groups)])
    result = _standardize(build, rows, use.attribute("epsilon", 1e-5))
    # With a scale for each row, as in instance normalization and in operator set 18, one pass does it all.
    if scales != groups:
        result = build.reshape(result, shape)
    scale, bias = (build.reshape(use[index], [scales, *[1] * (len(build.shape(result)) - 2)]) for index in (1, 2))
    result = add(build, build.op("Mul", result, scale), bias)
    return [build.reshape(result, shape) if scales == groups else result]


@expands("LpNormalization")
def _lp_norm(build: Builder, use: Use) -> list[ir.Value] | None:
    x, order = use[0], use.attribute("p", 2)
    rank = len(build.shape(x))
    if normalize_axis(use.attribute("axis", -1), rank) != rank - 1 or order not in (1, 2) or build.opset < 11:
        return None
    if build.dtype(x) != ir.DataType.FLOAT:
        return None
    norm = build.reduce("ReduceL2", x, [-1]) if order == 2 else build.reduce("ReduceSum", build.op("Abs", x), [-1])
    return [build.op("Where", build.op("Equal", norm, 0.0), build.scalar(0, x), build.op("Div", x, norm))]
