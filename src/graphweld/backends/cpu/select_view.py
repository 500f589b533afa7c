"""A Gather of one fixed position, which is how exporters write qkv[0]."""

import onnx_ir as ir

from graphweld.backends.cpu.common.operands import FLOAT, operand, scalar_of
from graphweld.backends.cpu.common.rules import Rewrite
from graphweld.rules import Builder, Chain, Step, Subgraph, rank_of, sizes_of


class SelectView(Rewrite):
    """Turns a Gather of one constant index into Slice and Squeeze, which copy nothing."""

    name = "select_view"
    inference_only = False

    def create_selector(self) -> Chain:
        return Chain(Step("Gather", where=lambda node: _selection(node) is not None))

    def create_node(self, subgraph: Subgraph) -> ir.Value:
        (node,) = subgraph.nodes
        selection, build = _selection(node), Builder(node)
        assert selection is not None
        axis, index = selection
        return build.squeeze(build.op("Slice", node.inputs[0], [index], [index + 1], [axis], name=node.name), [axis])


def _selection(gather: ir.Node) -> tuple[int, int] | None:
    """The axis and the position. The size must be known, as Slice would forgive an index that is out of range."""
    data, sizes, index = operand(gather, 0), sizes_of(gather.inputs[0]), scalar_of(gather.inputs[1])
    axis = gather.attributes.get_int("axis", 0)
    if data.dtype != FLOAT or data.producer() is None or rank_of(gather.inputs[1]) != 0:
        return None
    if sizes is None or index is None or not -len(sizes) <= axis < len(sizes):
        return None
    size = sizes[axis]
    return (axis % len(sizes), int(index) % size) if isinstance(size, int) and -size <= index < size else None
