"""A convolution with its residual sum and activation."""

import onnx_ir as ir

from graphweld.backends.cpu.common.epilogues import with_epilogue
from graphweld.backends.cpu.common.operands import Verdict, is_float, is_weight, operands
from graphweld.backends.cpu.common.rules import Fusion
from graphweld.rules import Chain, Replacement, Subgraph, sizes_of

# The attribute of a group that later properties read, and its values.
FORM = "form"
POINTWISE = "pointwise"
DEPTHWISE = "depthwise"


class Conv(Fusion):
    """Groups Conv or ConvTranspose with the element-wise nodes after it."""

    name = "conv"
    kind = "conv:1"

    def create_selector(self) -> Chain:
        return with_epilogue(("Conv", "ConvTranspose"), _has_a_kernel)

    def create_node(self, subgraph: Subgraph) -> Replacement:
        conv, *epilogue = subgraph.nodes
        if (form := _form_of(conv)) and not any(conv.inputs[0] in node.inputs for node in epilogue):
            subgraph.attributes[FORM] = form
        return super().create_node(subgraph)


def _has_a_kernel(conv: ir.Node) -> Verdict:
    for value in operands(conv)[1:]:
        if not is_weight(value):
            return f"{value.name} is not a constant"
    return is_float(conv)


def _form_of(conv: ir.Node) -> str | None:
    sizes, attributes = sizes_of(conv.inputs[1]), conv.attributes
    if conv.op_type != "Conv" or sizes is None or len(sizes) != 4:
        return None
    groups = attributes.get_int("group", 1)
    if groups > 1:
        return DEPTHWISE if sizes[:2] == (groups, 1) else None
    is_dense = not any(attributes.get_ints("pads", ())) and all(
        step == 1 for step in attributes.get_ints("strides", ())
    )
    return POINTWISE if is_dense and sizes[2:] == (1, 1) else None
