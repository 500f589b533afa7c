"""The block of MobileNet and its kin: widen with a 1x1 convolution, filter each channel, and narrow again."""

from collections.abc import Sequence

import onnx_ir as ir

from graphweld.backends.cpu.common.operands import operands
from graphweld.backends.cpu.common.rules import Fusion, QuietChain
from graphweld.backends.cpu.conv import DEPTHWISE, FORM, POINTWISE, Conv
from graphweld.rules import Chain, Step


class InvertedBlock(Fusion):
    """Groups expand, depthwise and project convolutions, which run tile by tile while the wide tensor is in cache."""

    name = "inverted_block"
    kind = "inverted_block:1"

    def create_selector(self) -> Chain:
        steps = _conv(POINTWISE, optional=True), _conv(DEPTHWISE), _conv(POINTWISE)
        return QuietChain(*steps, where=_reads_no_inner_value, reports=_ends_like_a_block)


def _conv(form: str, optional: bool = False) -> Step:
    return Step(kind=Conv.kind, at=0, optional=optional, where=lambda call: call.attributes.get_string(FORM) == form)


def _ends_like_a_block(attempt: Sequence[ir.Node]) -> bool:
    return [call.attributes.get_string(FORM) for call in attempt[-2:]] == [DEPTHWISE, POINTWISE]


def _reads_no_inner_value(chain: Chain) -> bool:
    """An epilogue cannot read the wide tensors, which are never whole."""
    return not any(value.producer() in chain.nodes for call in chain.nodes for value in operands(call)[1:])
