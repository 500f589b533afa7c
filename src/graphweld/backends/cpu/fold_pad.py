"""Folds a border of zeros into the padding of the convolution that reads it."""

import onnx_ir as ir

from graphweld.backends.cpu.common.operands import Verdict, scalar_of
from graphweld.backends.cpu.common.rules import Rewrite
from graphweld.rules import (
    Builder,
    Chain,
    Step,
    Subgraph,
    input_at,
    integers_at,
    rank_of,
)


class FoldPad(Rewrite):
    """Turns Pad and Conv into one Conv. Pools are left alone, as their padding is not zero."""

    name = "fold_pad"
    inference_only = False

    def create_selector(self) -> Chain:
        return Chain(Step("Pad"), Step("Conv", at=0), where=_can_fold)

    def create_node(self, subgraph: Subgraph) -> ir.Value:
        pad, conv = subgraph.nodes
        border = _border(pad, conv)
        assert not isinstance(border, str)
        own = conv.attributes.get_ints("pads") or [0] * len(border)
        pads = [first + second for first, second in zip(own, border, strict=True)]
        return Builder(conv).repeat(conv, [pad.inputs[0], *conv.inputs[1:]], pads=pads, auto_pad=None)[0]


def _can_fold(chain: Chain) -> Verdict:
    pad, conv = chain.nodes
    if pad.outputs[0] in conv.inputs[1:]:
        return False
    mode = conv.attributes.get_string("auto_pad", "NOTSET")
    if mode != "NOTSET" and (mode != "VALID" or any(conv.attributes.get_ints("pads", ()))):
        return f"{conv.name} works out its own padding"
    fill = pad.attributes.get_float("value", 0.0) if input_at(pad, 2) is None else scalar_of(pad.inputs[2])
    if pad.attributes.get_string("mode", "constant") != "constant" or fill != 0:
        return f"{pad.name} does not pad with zeros"
    border = _border(pad, conv)
    return border if isinstance(border, str) else True


def _border(pad: ir.Node, conv: ir.Node) -> list[int] | str:
    """The widths before and then after each spatial axis, or why a convolution cannot take them."""
    rank = rank_of(conv.inputs[1])
    widths, axes = integers_at(pad, 1), integers_at(pad, 3)
    if rank is None or widths is None or axes is None:
        return f"the widths of {pad.name} are not constant"
    order = axes or list(range(rank))
    if len(widths) != 2 * len(order) or not all(-rank <= axis < rank for axis in order):
        return f"the widths of {pad.name} do not fit its input"
    before, after = [0] * rank, [0] * rank
    for index, axis in enumerate(order):
        before[axis], after[axis] = widths[index], widths[len(order) + index]
    if any(before[:2] + after[:2]):
        return f"{pad.name} pads the batch or the channels"
    return f"{pad.name} crops" if min(widths, default=0) < 0 else before[2:] + after[2:]
