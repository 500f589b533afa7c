"""The block of MobileNet and its kin: widen with a 1x1 convolution, filter each channel, and narrow again."""

import onnx_ir as ir

from graphweld.backends.cpu.common.rules import Fusion
from graphweld.backends.cpu.conv import DEPTHWISE, FORM, POINTWISE, Conv
from graphweld.partitioner import Chain, Step


class InvertedBlock(Fusion):
    """Groups expand, depthwise and project convolutions, which run tile by tile while the wide tensor is in cache."""

    name = "inverted_block"
    kind = "inverted_block:1"

    def create_selector(self) -> Chain:
        steps = _conv(POINTWISE, optional=True), _conv(DEPTHWISE), _conv(POINTWISE)
        return Chain(*steps, where=lambda chain: not any(_reads_inner_value(node, chain) for node in chain.nodes))


def _conv(form: str, optional: bool = False) -> Step:
    return Step(kind=Conv.kind, at=0, optional=optional, where=lambda call: call.attributes.get_string(FORM) == form)


def _reads_inner_value(call: ir.Node, chain: Chain) -> bool:
    """An epilogue cannot read the wide tensors, which are never whole."""
    return any(value is not None and value.producer() in chain.nodes for value in call.inputs[1:])
