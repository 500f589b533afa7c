"""Reductions and running totals."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from graphweld.operators.axes import integers, normalize_axes, normalize_axis
from graphweld.operators.dtypes import is_integer, limits, widened
from graphweld.operators.elementwise import instruction
from graphweld.operators.op import Op
from graphweld.operators.record import Compute, Numerics, Operator
from graphweld.operators.registry import define
from graphweld.operators.shapes import PartialShape, same_shape
from graphweld.operators.sizes import UnknownError
from graphweld.operators.terms import Term

if TYPE_CHECKING:
    from graphweld.autodiff.backward import Backward
    from graphweld.graph.inference.facts import Call
    from graphweld.kernels.formulas.elements import Element, Translation


Axes = tuple[int, ...]


def _sum(x: np.ndarray, axes: Axes) -> np.ndarray:
    # NumPy sums pairwise along the last axis only. Along the others, float32 drifts.
    drifts = x.dtype == np.float32 and (x.ndim - 1 not in axes or not x.flags.c_contiguous or len(axes) > 1)
    return np.add.reduce(x, axes, np.float64 if drifts else None, keepdims=True)


def mean(x: np.ndarray, axes: Axes) -> np.ndarray:
    total, count = _sum(x, axes), math.prod(x.shape[axis] for axis in axes)
    if is_integer(x.dtype) and count:
        return (total - np.fmod(total, count)) // count
    return (total / count).astype(x.dtype, copy=False)


def _log_sum_exp(x: np.ndarray, axes: Axes) -> np.ndarray:
    x = x.astype(np.float64) if is_integer(x.dtype) else x
    peak = x.max(axes, keepdims=True, initial=-np.inf)
    peak = np.where(np.isfinite(peak), peak, 0)
    return np.log(_sum(np.exp(x - peak), axes)) + peak


def _reduce(reducer: Callable[[np.ndarray, Axes], np.ndarray], op: Op) -> Compute:
    keep, empty_means_all = op.attributes.get("keepdims", 1), not op.attributes.get("noop_with_empty_axes", 0)

    def run(x: np.ndarray, given: np.ndarray | None = None) -> np.ndarray:
        chosen: Sequence[int] = () if given is None else integers(given)
        if not chosen and empty_means_all:
            chosen = range(x.ndim)
        axes = tuple(set(normalize_axes(chosen, x.ndim)))
        result = reducer(x, axes)
        return result if keep else result.squeeze(axes)

    return widened(run)


def reduced_axes(call: Call) -> set[int]:
    rank = len(call.shape())
    axes = [call.attribute("axis", 0)] if call.op.type.startswith("Arg") else call.listed(1)
    if not axes:
        return set() if call.attribute("noop_with_empty_axes") else set(range(rank))
    if None in axes:
        raise UnknownError
    return {normalize_axis(axis, rank) for axis in axes}


def reduced_shape(call: Call) -> PartialShape:
    shape, keep = call.shape(), call.attribute("keepdims", 1)
    if keep and call.has(1) and call.fact(1).constant is None:
        return [None] * len(shape)
    axes = reduced_axes(call)
    return [1 if axis in axes else dim for axis, dim in enumerate(shape) if keep or axis not in axes]


TermAxes = Sequence[int] | Term


def mean_gradient(x: Term, y: Term, gradient: Term, axes: TermAxes) -> Term:
    count = x.apply("Size") // y.apply("Size").apply("Max", 1)
    return (gradient / count.cast(x.dtype)).apply("Expand", x.shape())


def extreme_gradient(x: Term, y: Term, gradient: Term, axes: TermAxes) -> Term:
    """Elements that tie share the gradient."""
    winners = x.equals(y).cast(x.dtype)
    return winners * (gradient / winners.sum(axes))


def _product_gradient(x: Term, y: Term, gradient: Term, axes: TermAxes) -> Term:
    """The product of the other elements, without dividing by a zero."""
    zeros, nonzero = x.equals(0).cast(x.dtype), x.unless(x.equals(0), 1)
    return (gradient * nonzero.reduce("ReduceProd", axes) / nonzero).where(zeros.sum(axes).equals(zeros))


def _axes_of(node: Backward) -> TermAxes:
    x, given = node.inputs[0], node.input(1)
    if node.op.type.startswith("Global"):
        return range(2, x.rank)
    empty_means_all = not node.get("noop_with_empty_axes", 0)
    if given is None or given.constant is not None:
        axes = [] if given is None else integers(given.constant)
        if axes or not empty_means_all:
            return axes
        if x.dims is not None:
            return range(x.rank)
    elif not empty_means_all or (isinstance(count := given.size(0), int) and count):
        return given
    # The rank, or whether the list is empty, is known only at run time.
    given = x.integers([]) if given is None else given
    implied = x.apply("Shape").apply("Size").where(given.apply("Size").equals(0))
    return given.apply("Concat", given.like(0).apply("Range", implied, 1), axis=0)


def reduction_gradient(rule: Callable[[Term, Term, Term, TermAxes], Term], node: Backward) -> list[Term]:
    """`rule` takes the input x, the output y and its gradient g with the reduced axes kept, and those axes."""
    (x, y, gradient), axes = node.first(), _axes_of(node)
    if not node.get("keepdims", 1) and axes:
        y, gradient = y.apply("Unsqueeze", axes), gradient.apply("Unsqueeze", axes)
    return [rule(x, y, gradient, axes)]


def _along_rows(formula: Callable[[Element], Element], node: Translation) -> Element:
    given = node.constant(1)
    axes = [] if given is None else integers(given)
    if len(axes) != 1 or not node.get("keepdims", 1):
        raise node.refusal("does not reduce the last axis alone and keep it")
    node.require_last_axis(axes[0])
    return formula(node.read(0))


def _reduction(
    name: str,
    reducer: Callable[[np.ndarray, Axes], np.ndarray],
    gradient: Callable[[Term, Term, Term, TermAxes], Term],
    formula: Callable[[Element], Element] | None = None,
    numerics: Numerics = Numerics.UNKNOWN,
) -> Operator:
    """`reducer` keeps the reduced axes. `formula` reduces a row."""
    return Operator(
        name,
        bind=functools.partial(_reduce, reducer),
        shape=reduced_shape,
        backward=functools.partial(reduction_gradient, gradient),
        translate=formula and functools.partial(_along_rows, formula),
        reduction=True,
        numerics=numerics,
        controls=(1,),
    )


define(
    _reduction(
        "ReduceSum",
        _sum,
        lambda x, y, g, axes: g.apply("Expand", x.shape()),
        instruction("RowSum"),
        numerics=Numerics.STEADY,
    ),
    _reduction("ReduceMean", mean, mean_gradient, lambda x: x.row_mean(), numerics=Numerics.STEADY),
    _reduction(
        "ReduceMax",
        lambda x, axes: x.max(axes, keepdims=True, initial=limits(x.dtype)[0]),
        extreme_gradient,
        instruction("RowMax"),
        numerics=Numerics.STEADY,
    ),
    _reduction(
        "ReduceMin",
        lambda x, axes: x.min(axes, keepdims=True, initial=limits(x.dtype)[1]),
        extreme_gradient,
        instruction("RowMin"),
        numerics=Numerics.STEADY,
    ),
    _reduction("ReduceProd", lambda x, axes: x.prod(axes, keepdims=True), _product_gradient),
    _reduction(
        "ReduceSumSquare",
        lambda x, axes: _sum(np.square(x), axes),
        lambda x, y, g, axes: 2 * g * x,
        lambda x: (x * x).emit("RowSum"),
        numerics=Numerics.STEADY,
    ),
    _reduction(
        "ReduceL1",
        lambda x, axes: _sum(np.abs(x), axes),
        lambda x, y, g, axes: g * x.apply("Sign"),
        numerics=Numerics.STEADY,
    ),
    _reduction(
        "ReduceL2",
        lambda x, axes: np.sqrt(_sum(np.square(x, dtype=np.result_type(x, np.float32)), axes)),
        lambda x, y, g, axes: x * (g / y).unless(y.equals(0)),
        lambda x: (x * x).emit("RowSum").emit("Sqrt"),
        numerics=Numerics.STEADY,
    ),
    _reduction(
        "ReduceLogSum",
        lambda x, axes: np.log(_sum(x, axes)),
        lambda x, y, g, axes: (g / x.sum(axes)).apply("Expand", x.shape()),
    ),
    _reduction("ReduceLogSumExp", _log_sum_exp, lambda x, y, g, axes: g * (x - y).apply("Exp")),
)


def _cumulate(op: Op) -> Compute:
    combine: Any = np.add if op.type == "CumSum" else np.multiply
    direction = -1 if op.attributes.get("reverse", 0) else 1

    def run(x: np.ndarray, given: np.ndarray) -> np.ndarray:
        axis = normalize_axis(given.item(), x.ndim)
        result = np.empty(x.shape, x.dtype)
        source, target = (array.swapaxes(axis, -1)[..., ::direction] for array in (x, result))
        if op.attributes.get("exclusive", 0):
            target[..., :1] = combine.identity
            source, target = source[..., :-1], target[..., 1:]
        combine.accumulate(source, -1, x.dtype, target)
        return result

    return widened(run)


def _log_cumulative_sum_exp(op: Op) -> Compute:
    return widened(lambda x: np.logaddexp.accumulate(x, normalize_axis(op.attributes.get("axis", 0), x.ndim)))


def _cumulative_sum_gradient(node: Backward) -> list[Term]:
    direction = {"exclusive": node.get("exclusive", 0), "reverse": int(not node.get("reverse", 0))}
    return [node.first()[2].apply("CumSum", node.inputs[1], **direction)]


define(
    Operator("CumSum", bind=_cumulate, shape=same_shape, backward=_cumulative_sum_gradient, numerics=Numerics.STEADY),
    Operator("CumProd", bind=_cumulate),
    Operator("LogCumSumExp", bind=_log_cumulative_sum_exp),
)
