"""ONNX Runtime's GELU family, and standard operators that a simpler one can stand in for."""

import math

import onnx_ir as ir

from graphweld.graph.building import Builder
from graphweld.graph.expansion.registry import Use, add, expands
from graphweld.operators.axes import normalize_axis
from graphweld.operators.signatures import MICROSOFT


def gelu(build: Builder, x: ir.Value, approximate: bool = False) -> ir.Value:
    if build.opset >= 20:
        return build.op("Gelu", x, approximate="tanh" if approximate else "none")
    if approximate:
        cubic = build.op("Add", x, build.op("Mul", build.op("Pow", x, 3.0), 0.044715))
        gate = build.op("Tanh", build.op("Mul", cubic, math.sqrt(2 / math.pi)))
    else:
        gate = build.op("Erf", build.op("Div", x, math.sqrt(2)))
    return build.op("Mul", build.op("Mul", x, build.op("Add", gate, 1.0)), 0.5)


@expands("Gelu", "BiasGelu", "FastGelu", domain=MICROSOFT)
def _gelu(build: Builder, use: Use) -> list[ir.Value]:
    return [gelu(build, add(build, use[0], use.optional(1)), use.op.type == "FastGelu")]


@expands("QuickGelu", domain=MICROSOFT)
def _quick_gelu(build: Builder, use: Use) -> list[ir.Value]:
    alpha = use.attribute("alpha", 1.702)
    return [build.op("Mul", use[0], build.op("Sigmoid", use[0] if alpha == 1 else build.op("Mul", use[0], alpha)))]


@expands("BiasSplitGelu", domain=MICROSOFT)
def _bias_split_gelu(build: Builder, use: Use) -> list[ir.Value]:
    values, gate = build.split(add(build, use[0], use[1]), [build.fixed_size(use[1], 0) // 2] * 2, -1)
    return [build.op("Mul", values, gelu(build, gate))]


@expands("BiasAdd", domain=MICROSOFT)
def _bias_add(build: Builder, use: Use) -> list[ir.Value]:
    return [add(build, add(build, use[0], use[1]), use[2])]


@expands("CastLike")
def _cast_like(build: Builder, use: Use) -> list[ir.Value] | None:
    if use.widened:
        return None
    return [build.op("Cast", use[0], to=int(build.dtype(use[1])), **use.op.attributes)]


@expands("Softmax", "LogSoftmax")
def _softmax_on_last_axis(build: Builder, use: Use) -> list[ir.Value] | None:
    shape, old = build.shape(use[0]), use.op.opset < 13
    last = len(shape) - 1
    axis = normalize_axis(use.attribute("axis", 1 if old else -1), len(shape))
    if axis == last or build.dtype(use[0]) != ir.DataType.FLOAT:
        return None
    if old:
        # Before operator set 13, a row is everything from the axis on.
        rows = build.op(use.op.type, build.op("Flatten", use[0], axis=axis), axis=1)
        return [build.reshape(rows, shape)]
    # The other axes keep their order, so that a channels-last tensor is read and written as it lies.
    rows = build.op(use.op.type, build.transpose(use[0], [*range(axis), *range(axis + 1, last + 1), axis]), axis=-1)
    return [build.transpose(rows, [*range(axis), last, *range(axis, last)])]
