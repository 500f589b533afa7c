"""Gradients of reductions and running sums."""

from collections.abc import Callable, Sequence

from graphweld.autodiff.rules import Step, rule
from graphweld.operators.axes import integers
from graphweld.operators.terms import Term

Axes = Sequence[int] | Term


def _mean(x: Term, y: Term, gradient: Term, axes: Axes) -> Term:
    count = x.apply("Size") // y.apply("Size").apply("Max", 1)
    return (gradient / count.cast(x.dtype)).apply("Expand", x.shape())


def _extreme(x: Term, y: Term, gradient: Term, axes: Axes) -> Term:
    """Elements that tie share the gradient."""
    winners = x.equals(y).cast(x.dtype)
    return winners * (gradient / winners.sum(axes))


def _product(x: Term, y: Term, gradient: Term, axes: Axes) -> Term:
    """The product of the other elements, without dividing by a zero."""
    zeros, nonzero = x.equals(0).cast(x.dtype), x.unless(x.equals(0), 1)
    return (gradient * nonzero.reduce("ReduceProd", axes) / nonzero).where(zeros.sum(axes).equals(zeros))


# The output y and its gradient g come with the reduced axes kept.
_REDUCTIONS: dict[str, Callable[[Term, Term, Term, Axes], Term]] = {
    "GlobalAveragePool": _mean,
    "GlobalMaxPool": _extreme,
    "ReduceL1": lambda x, y, g, axes: g * x.apply("Sign"),
    "ReduceL2": lambda x, y, g, axes: x * (g / y).unless(y.equals(0)),
    "ReduceLogSum": lambda x, y, g, axes: (g / x.sum(axes)).apply("Expand", x.shape()),
    "ReduceLogSumExp": lambda x, y, g, axes: g * (x - y).apply("Exp"),
    "ReduceMax": _extreme,
    "ReduceMean": _mean,
    "ReduceMin": _extreme,
    "ReduceProd": _product,
    "ReduceSum": lambda x, y, g, axes: g.apply("Expand", x.shape()),
    "ReduceSumSquare": lambda x, y, g, axes: 2 * g * x,
}


def _reduced_axes(step: Step) -> Axes:
    x, given = step.inputs[0], step.input(1)
    if step.op.type.startswith("Global"):
        return range(2, x.rank)
    empty_means_all = not step.get("noop_with_empty_axes", 0)
    if given is None or given.constant is not None:
        axes = step.get("axes", ()) if given is None else integers(given.constant)
        if axes or not empty_means_all:
            return axes
        if x.value.shape is not None:
            return range(x.rank)
    elif not empty_means_all or (isinstance(count := given.size(0), int) and count):
        return given
    # The rank, or whether the list is empty, is known only at run time.
    given = x.integers([]) if given is None else given
    implied = x.apply("Shape").apply("Size").where(given.apply("Size").equals(0))
    return given.apply("Concat", given.like(0).apply("Range", implied, 1), axis=0)


@rule(*_REDUCTIONS)
def _reduction(step: Step) -> list[Term]:
    (x, y, gradient), axes = step.first(), _reduced_axes(step)
    if not step.get("keepdims", 1) and axes:
        y, gradient = y.apply("Unsqueeze", axes), gradient.apply("Unsqueeze", axes)
    return [_REDUCTIONS[step.op.type](x, y, gradient, axes)]


@rule("CumSum")
def _cumulative_sum(step: Step) -> list[Term]:
    direction = {"exclusive": step.get("exclusive", 0), "reverse": int(not step.get("reverse", 0))}
    return [step.first()[2].apply("CumSum", step.inputs[1], **direction)]
