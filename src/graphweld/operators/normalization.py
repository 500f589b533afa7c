"""Normalizations along axes of any kind: layer, RMS, mean and variance, and Lp."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from graphweld.operators.axes import normalize_axes, normalize_axis
from graphweld.operators.dtypes import ElementType, dtype_of, widen, widened
from graphweld.operators.gradients import unbroadcast
from graphweld.operators.op import Op
from graphweld.operators.record import Compute, Operator
from graphweld.operators.reductions import Axes, mean
from graphweld.operators.registry import define
from graphweld.operators.shapes import PartialShape, same_shape
from graphweld.operators.terms import Term
from graphweld.operators.versions import Feature

if TYPE_CHECKING:
    import onnx_ir as ir

    from graphweld.autodiff.backward import Backward
    from graphweld.graph.building import Builder
    from graphweld.graph.expansion.use import Use
    from graphweld.graph.inference.facts import Call
    from graphweld.kernels.formulas.elements import Element, Translation


EPSILON = float(np.float32(1e-5))


def moments(x: np.ndarray, axes: Axes) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The mean, `x` less the mean, and the variance."""
    center = mean(x, axes)
    centered = x - center
    return center, centered, mean(np.square(centered), axes)


def standardized(x: np.ndarray, axes: Axes, epsilon: float) -> np.ndarray:
    _, centered, variance = moments(x, axes)
    return centered / np.sqrt(variance + epsilon)


def standardized_gradient(
    node: Backward, x: Term, gradient: Term, axes: Sequence[int], centered: bool = True
) -> tuple[Term, Term]:
    """`x` at zero mean and unit variance, and the gradient of `x`, given the gradient of that."""
    if centered:
        x, gradient = x - x.mean(axes), gradient - gradient.mean(axes)
    deviation = ((x * x).mean(axes) + node.get("epsilon", 1e-5)).apply("Sqrt")
    unit = x / deviation
    return unit, (gradient - unit * (gradient * unit).mean(axes)) / deviation


def _trailing_axes(op: Op, x: np.ndarray) -> Axes:
    return tuple(range(normalize_axis(op.attributes.get("axis", -1), x.ndim), x.ndim))


def _layer_normalization(op: Op) -> Compute:
    epsilon, stash = op.attributes.get("epsilon", EPSILON), dtype_of(op.attributes.get("stash_type", 1))

    def run(x: np.ndarray, scale: np.ndarray, bias: Any = None) -> list[np.ndarray]:
        center, result, variance = moments(widen(x), _trailing_axes(op, x))
        inverse = 1 / np.sqrt(variance + epsilon)
        result *= inverse
        result *= widen(scale)
        if bias is not None:
            result += widen(bias)
        return [result.astype(x.dtype, copy=False), center.astype(stash), inverse.astype(stash)]

    return run


def _rms_normalization(op: Op) -> Compute:
    epsilon = op.attributes.get("epsilon", EPSILON)

    def run(x: np.ndarray, scale: np.ndarray) -> np.ndarray:
        wide = widen(x)
        result = wide / np.sqrt(mean(np.square(wide), _trailing_axes(op, x)) + epsilon)
        result *= widen(scale)
        return result.astype(scale.dtype, copy=False)

    return run


def _layer_normalization_shape(call: Call) -> list[PartialShape]:
    shape = call.shape()
    axis = normalize_axis(call.attribute("axis", -1), len(shape))
    statistics = [*shape[:axis], *[1] * (len(shape) - axis)]
    return [shape, statistics, statistics]


def _layer_normalization_gradient(node: Backward) -> list[Term | None]:
    (x, y, gradient), scale, bias = node.first(), node.inputs[1], node.input(2)
    first = node.get("axis", -1)
    axes = range(first, 0) if first < 0 else range(first, x.rank)
    unit, to_input = standardized_gradient(
        node, x, (gradient * scale).cast(x.dtype), axes, node.op.type != "RMSNormalization"
    )
    to_scale = unbroadcast(gradient * unit.cast(y.dtype), scale, y.dims)
    return [to_input, to_scale, bias and unbroadcast(gradient, bias, y.dims)]


def _layer_normalization_formula(node: Translation) -> Element:
    node.require_last_axis(node.get("axis", -1))
    x = node.read(0)
    if node.op.type == "LayerNormalization":
        x = x - x.row_mean()
    normal = x * ((x * x).row_mean() + node.get("epsilon", 1e-5)).emit("Sqrt").emit("Reciprocal")
    return normal.emit("MulAdd", node.read(1), node.read(2)) if node.has(2) else normal * node.read(1)


define(
    Operator(
        "LayerNormalization",
        bind=_layer_normalization,
        many=True,
        shapes=_layer_normalization_shape,
        types=lambda call: (0, ElementType(call.attribute("stash_type", 1))),
        backward=_layer_normalization_gradient,
        translate=_layer_normalization_formula,
        row_wise=True,
    ),
    Operator(
        "RMSNormalization",
        bind=_rms_normalization,
        shape=same_shape,
        types=(1,),
        backward=_layer_normalization_gradient,
        translate=_layer_normalization_formula,
        row_wise=True,
    ),
)


def _mean_variance_normalization(op: Op) -> Compute:
    def run(x: np.ndarray) -> np.ndarray:
        axes = normalize_axes(op.attributes.get("axes", (0, 2, 3)) or range(x.ndim), x.ndim)
        _, centered, variance = moments(x, axes)
        if not op.attributes.get("normalize_variance", 1):
            return centered
        return centered / (np.sqrt(variance) + op.attributes.get("epsilon", 1e-9))

    return widened(run)


def _mean_variance_normalization_gradient(node: Backward) -> list[Term]:
    x, y, gradient = node.first()
    axes = node.get("axes", (0, 2, 3)) or range(x.rank)
    if not node.get("normalize_variance", 1):
        return [gradient - gradient.mean(axes)]
    centered = x - x.mean(axes)
    deviation = (centered * centered).mean(axes).apply("Sqrt")
    through_deviation = (centered * (gradient * y).mean(axes) / deviation).unless(deviation.equals(0))
    return [(gradient - gradient.mean(axes) - through_deviation) / (deviation + node.get("epsilon", 1e-9))]


define(
    Operator(
        "MeanVarianceNormalization",
        bind=_mean_variance_normalization,
        shape=same_shape,
        backward=_mean_variance_normalization_gradient,
    )
)


def _lp_normalization(op: Op) -> Compute:
    power = op.attributes.get("p", 2)
    if power not in (1, 2):
        raise ValueError(f"p is {power}, but must be 1 or 2")

    def run(x: np.ndarray) -> np.ndarray:
        norm = np.linalg.norm(x, power, normalize_axis(op.attributes.get("axis", -1), x.ndim), keepdims=True)
        return np.divide(x, norm, out=np.zeros(x.shape, x.dtype), where=norm != 0)

    return widened(run)


def _lp_normalization_gradient(node: Backward) -> list[Term]:
    (x, y, gradient), axes = node.first(), [node.get("axis", -1)]
    norm, slope = (
        (x.reduce("ReduceL2", axes), y) if node.get("p", 2) == 2 else (x.reduce("ReduceL1", axes), x.apply("Sign"))
    )
    return [((gradient - slope * (gradient * y).sum(axes)) / norm).unless(norm.equals(0))]


def _lp_normalization_expansion(build: Builder, use: Use) -> list[ir.Value] | None:
    x, order = use[0], use.attribute("p", 2)
    rank = len(build.shape(x))
    if normalize_axis(use.attribute("axis", -1), rank) != rank - 1 or order not in (1, 2):
        return None
    if build.dtype(x) != ElementType.FLOAT or not build.allows(Feature.FLOAT_EQUALITY):
        return None
    norm = build.reduce("ReduceL2", x, [-1]) if order == 2 else build.reduce("ReduceSum", build.op("Abs", x), [-1])
    return [build.op("Where", build.op("Equal", norm, 0.0), build.scalar(0, x), build.op("Div", x, norm))]


define(
    Operator(
        "LpNormalization",
        bind=_lp_normalization,
        shape=same_shape,
        backward=_lp_normalization_gradient,
        expand=_lp_normalization_expansion,
        row_wise=True,
    )
)
