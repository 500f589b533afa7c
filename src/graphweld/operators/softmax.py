"""Softmax and its kin."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np

from graphweld.operators.axes import along, normalize_axis
from graphweld.operators.dtypes import ElementType, widened
from graphweld.operators.op import Op
from graphweld.operators.record import Compute, Numerics, Operator
from graphweld.operators.registry import define
from graphweld.operators.shapes import same_shape
from graphweld.operators.terms import Term

if TYPE_CHECKING:
    import onnx_ir as ir

    from graphweld.autodiff.backward import Backward
    from graphweld.graph.building import Builder
    from graphweld.graph.expansion.use import Use
    from graphweld.kernels.formulas.elements import Element, Translation


def _shifted(x: np.ndarray, axis: int) -> np.ndarray:
    return x - x.max(axis, keepdims=True, initial=-np.inf)


def softmax(x: np.ndarray, axis: int) -> np.ndarray:
    powers = _shifted(x, axis)
    np.exp(powers, out=powers)
    powers /= powers.sum(axis, keepdims=True)
    return powers


def log_softmax(x: np.ndarray, axis: int) -> np.ndarray:
    shifted = _shifted(x, axis)
    # The peak's own term, which is 1, stays out of the sum, or it would round away the others.
    at_peak = shifted == 0
    others = np.where(at_peak, 0, np.exp(shifted)).sum(axis, keepdims=True)
    return shifted - np.log1p(others + (at_peak.sum(axis, x.dtype, keepdims=True) - 1))


def _hardmax(x: np.ndarray, axis: int) -> np.ndarray:
    return along(np.arange(x.shape[axis]), axis, x.ndim) == x.argmax(axis, keepdims=True) if x.size else x


def _softmax(op: Op) -> Compute:
    compute = {"Softmax": softmax, "LogSoftmax": log_softmax, "Hardmax": _hardmax}[op.type]

    def run(x: np.ndarray) -> np.ndarray:
        axis = normalize_axis(op.attributes.get("axis", -1), x.ndim)
        if not op.attributes.get("flatten"):
            return compute(x, axis)
        return compute(x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:])), 1).reshape(x.shape)

    return widened(run)


def _softmax_gradient(node: Backward) -> list[Term]:
    _, y, gradient = node.first()
    # Attention replaces the NaN of a fully masked row with zero, and such a row has no gradient.
    if any(reader.op_type == "IsNaN" for reader in y.value.consumers()):
        y = y.unless(y.apply("IsNaN"))
    elif any(reader.op_type == "Where" for reader in y.value.consumers()):
        y = y.unless(y.apply("IsNaN") & gradient.apply("Equal", 0))
    return [y * (gradient - (gradient * y).sum([node.get("axis", -1)]))]


def _log_softmax_gradient(node: Backward) -> list[Term]:
    _, y, gradient = node.first()
    return [gradient - y.apply("Exp") * gradient.sum([node.get("axis", -1)])]


def _shifted_powers(node: Translation) -> tuple[Element, Element, Element]:
    """A row less its peak, the powers of that, and their total."""
    node.require_last_axis(node.get("axis", -1))
    x = node.read(0)
    shifted = x - x.emit("RowPeak")
    powers = shifted.emit("ExpOfNegative")
    return shifted, powers, powers.emit("RowSum")


def _softmax_formula(node: Translation) -> Element:
    _, powers, row_total = _shifted_powers(node)
    return powers * row_total.emit("Reciprocal")


def _log_softmax_formula(node: Translation) -> Element:
    """Adds back what the total lost to rounding beside the peak's 1, so that a log-probability near 0 is precise."""
    shifted, powers, row_total = _shifted_powers(node)
    others = powers.where(shifted < 0).emit("RowSum")
    lost = others - (row_total - (row_total - others).emit("Round"))
    return shifted - (row_total.emit("Log") + lost / row_total)


def _softmax_expansion(build: Builder, use: Use) -> list[ir.Value] | None:
    shape = build.shape(use[0])
    last = len(shape) - 1
    axis = normalize_axis(use.attribute("axis", -1), len(shape))
    if axis == last or build.dtype(use[0]) != ElementType.FLOAT:
        return None
    if use.attribute("flatten"):
        rows = build.op(use.op.type, build.op("Flatten", use[0], axis=axis), axis=1)
        return [build.reshape(rows, shape)]
    # The other axes keep their order, so that a channels-last tensor is read and written as it lies.
    rows = build.op(use.op.type, build.transpose(use[0], [*range(axis), *range(axis + 1, last + 1), axis]), axis=-1)
    return [build.transpose(rows, [*range(axis), last, *range(axis, last)])]


define(
    Operator(
        "Softmax",
        bind=_softmax,
        shape=same_shape,
        backward=_softmax_gradient,
        expand=_softmax_expansion,
        translate=_softmax_formula,
        row_wise=True,
        numerics=Numerics.BLIND | Numerics.WITHIN_ONE,
    ),
    Operator(
        "LogSoftmax",
        bind=_softmax,
        shape=same_shape,
        backward=_log_softmax_gradient,
        expand=_softmax_expansion,
        translate=_log_softmax_formula,
        row_wise=True,
        numerics=Numerics.BLIND,
    ),
    Operator("Hardmax", bind=_softmax, shape=same_shape, row_wise=True, flat=True),
)
