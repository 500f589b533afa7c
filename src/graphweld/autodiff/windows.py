"""Gradients of convolutions and pools.

Each rule works on the *covered* part of the large tensor: the padded positions that the windows span, from the
first one's start to the last one's end. Padding and cropping to it are one Pad, whose amounts may be run-time
values, so free spatial axes need no special case.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from graphweld.autodiff.movement import added_at
from graphweld.autodiff.rules import Step, rule
from graphweld.operators.terms import Count, Term


@dataclass(frozen=True)
class _Cover:
    """Per spatial axis: the window, the model's own padding, and how far the covered part ends past the tensor."""

    kernel: list[Count]
    strides: list[int]
    dilations: list[int]
    before: list[Count]
    padding_after: list[Count]
    after: list[Count]

    @property
    def attributes(self) -> dict[str, Any]:
        return {"strides": self.strides, "dilations": self.dilations}

    def entered(self, large: Term) -> Term:
        return _padded(large, self.before, self.after)

    def left(self, covered: Term) -> Term:
        return _padded(covered, [-size for size in self.before], [-size for size in self.after])


def _padded(x: Term, before: Sequence[Count], after: Sequence[Count]) -> Term:
    # A size of zero is false, and a size that is computed at run time is true.
    return x.apply("Pad", [0, 0, *before, 0, 0, *after]) if any([*before, *after]) else x


def _cover(step: Step, large: Term, small: Term, kernel: Sequence[Count]) -> _Cover:
    """`large` is the tensor that windows slide over, and `small` has one element for each window."""
    rank, auto_pad = len(kernel), step.get("auto_pad") or "NOTSET"
    strides, dilations = (list(step.get(name) or [1] * rank) for name in ("strides", "dilations"))
    pads = step.get("pads") if auto_pad == "NOTSET" and step.get("pads") else [0] * 2 * rank
    extra = step.get("output_padding") or [0] * rank
    cover = _Cover(list(kernel), strides, dilations, list(pads[:rank]), list(pads[rank:]), [])
    for axis in range(rank):
        covered = (small.size(2 + axis) - 1) * strides[axis] + (kernel[axis] - 1) * dilations[axis] + 1
        excess = covered - large.size(2 + axis)
        if auto_pad.startswith("SAME") or step.get("output_shape"):
            wanted = excess + extra[axis]
            total = wanted.apply("Max", 0) if isinstance(wanted, Term) else max(wanted, 0)
            cover.before[axis] = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
            cover.padding_after[axis] = total - cover.before[axis]
        cover.after.append(excess - cover.before[axis])
    return cover


def _weight_gradient(covered: Term, small: Term, weights: Term, batch: Count, cover: _Cover, groups: int) -> Term:
    """A convolution of the two tensors in which the batch plays the channels, and strides and dilations swap."""
    spatial = range(2, weights.rank)
    if groups > 1:
        sizes = covered.apply("Shape", start=2)
        covered = covered.reshape([batch, groups, weights.size(1), sizes])
        images = covered.transpose(2, 1, 0, *(axis + 1 for axis in spatial))
        images = images.reshape([weights.size(1), groups * batch, sizes])
    else:
        images = covered.transpose(1, 0, *spatial)
    filters = small.transpose(1, 0, *spatial)
    swapped = images.apply("Conv", filters, strides=cover.dilations, dilations=cover.strides, group=groups)
    return swapped.transpose(1, 0, *spatial)


@rule("Conv", "ConvTranspose")
def _convolution(step: Step) -> list[Term]:
    (x, y, gradient), weights, groups = step.first(), step.inputs[1], step.get("group", 1)
    kernel = weights.sizes()[2:]
    if step.op.type == "Conv":
        cover = _cover(step, x, y, kernel)
        covered, small = cover.entered(x), gradient
        to_input = cover.left(gradient.apply("ConvTranspose", weights, group=groups, **cover.attributes))
    else:
        cover = _cover(step, y, x, kernel)
        covered, small = cover.entered(gradient), x
        to_input = covered.apply("Conv", weights, group=groups, **cover.attributes)
    to_weights = _weight_gradient(covered, small, weights, x.size(0), cover, groups)
    return [to_input, to_weights, gradient.sum([0, *range(2, weights.rank)], keep=False)]


def _spread(shares: Term, x: Term, cover: _Cover) -> Term:
    """Give each element of `x` the sum of the shares of the windows that hold it."""
    planes = shares.reshape([x.size(0) * x.size(1), 1, shares.apply("Shape", start=2)])
    ones = x.full(1, [1, 1, *cover.kernel])
    return cover.left(planes.apply("ConvTranspose", ones, **cover.attributes)).reshape(x.shape())


@rule("AveragePool")
def _average_pool(step: Step) -> list[Term]:
    x, y, gradient = step.first()
    cover = _cover(step, x, y, step.get("kernel_shape"))
    counted = x.full(1, [1, 1, *(x.size(2 + axis) for axis in range(len(cover.kernel)))])
    if step.get("count_include_pad", 0):
        counted = counted.apply("Pad", [0, 0, *cover.before, 0, 0, *cover.padding_after], 1)
        beyond = [after - padding for after, padding in zip(cover.after, cover.padding_after, strict=True)]
        counted = _padded(counted, [0] * len(beyond), beyond)
    else:
        counted = cover.entered(counted)
    counts = counted.apply("Conv", x.full(1, [1, 1, *cover.kernel]), **cover.attributes)
    return [_spread(gradient / counts.apply("Max", 1), x, cover)]


@rule("LpPool", "GlobalLpPool")
def _lp_pool(step: Step) -> list[Term]:
    (x, y, gradient), power = step.first(), step.get("p", 2)
    shares = (gradient / y ** (power - 1)).unless(y.equals(0))
    if step.op.type == "LpPool":
        shares = _spread(shares, x, _cover(step, x, y, step.get("kernel_shape")))
    return [shares * x.apply("Sign") * x.apply("Abs") ** (power - 1)]


@rule("MaxPool")
def _max_pool(step: Step) -> list[Term]:
    x, _, gradient = step.first()
    attributes = {**step.op.attributes, "storage_order": 0}
    _, places = x.apply_all("MaxPool", count=2, **attributes)
    return [added_at(gradient, places, x.apply("Size")).reshape(x.shape())]
