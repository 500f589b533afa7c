"""What the gradients of convolutions and pools share.

Each works on the *covered* part of the large tensor: the padded positions that the windows span, from the
first one's start to the last one's end. Padding and cropping to it are one Pad, whose amounts may be run-time
values, so free spatial axes need no special case.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from graphweld.operators.terms import Count, Term

if TYPE_CHECKING:
    from graphweld.autodiff.backward import Backward


class Cover(NamedTuple):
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
        return padded_by(large, self.before, self.after)

    def spread(self, small: Term, weights: Term, groups: int = 1) -> Term:
        """A transposed convolution that gives the large tensor. It does its own cropping, if the amounts are fixed."""
        after = [size for size in self.after if isinstance(size, int)]
        is_fixed = len(after) == len(self.after) and all(isinstance(size, int) for size in self.before)
        if not is_fixed or any(-size >= stride for size, stride in zip(after, self.strides, strict=True)):
            return self.left(small.apply("ConvTranspose", weights, group=groups, **self.attributes))
        pads, extra = [*self.before, *(max(size, 0) for size in after)], [max(-size, 0) for size in after]
        return small.apply("ConvTranspose", weights, group=groups, pads=pads, output_padding=extra, **self.attributes)

    def left(self, covered: Term) -> Term:
        return padded_by(covered, [-size for size in self.before], [-size for size in self.after])


def padded_by(x: Term, before: Sequence[Count], after: Sequence[Count]) -> Term:
    # A size of zero is false, and a size that is computed at run time is true.
    return x.apply("Pad", [0, 0, *before, 0, 0, *after]) if any([*before, *after]) else x


def cover_of(node: Backward, large: Term, small: Term, kernel: Sequence[Count]) -> Cover:
    """`large` is the tensor that windows slide over, and `small` has one element for each window."""
    rank, auto_pad = len(kernel), node.get("auto_pad") or "NOTSET"
    strides, dilations = (list(node.get(name) or [1] * rank) for name in ("strides", "dilations"))
    pads = node.get("pads") if auto_pad == "NOTSET" and node.get("pads") else [0] * 2 * rank
    extra = node.get("output_padding") or [0] * rank
    cover = Cover(list(kernel), strides, dilations, list(pads[:rank]), list(pads[rank:]), [])
    for axis in range(rank):
        covered = (small.size(2 + axis) - 1) * strides[axis] + (kernel[axis] - 1) * dilations[axis] + 1
        excess = covered - large.size(2 + axis)
        if auto_pad.startswith("SAME") or node.get("output_shape"):
            wanted = excess + extra[axis]
            padding = wanted.apply("Max", 0) if isinstance(wanted, Term) else max(wanted, 0)
            cover.before[axis] = padding // 2 if auto_pad == "SAME_UPPER" else padding - padding // 2
            cover.padding_after[axis] = padding - cover.before[axis]
        elif strides[axis] == 1 and not extra[axis]:  # the windows span all the padding, whatever the size
            excess = cover.before[axis] + cover.padding_after[axis]
        cover.after.append(excess - cover.before[axis])
    return cover
