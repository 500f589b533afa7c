"""A reduction that drops its axes, and then puts them back to broadcast against its input."""

import onnx_ir as ir

from graphweld.backends.cpu.common.operands import axes_of, keeps_axes
from graphweld.backends.cpu.common.rules import Rewrite
from graphweld.backends.cpu.common.sizes import same_sizes
from graphweld.rules import REDUCTIONS, ROW_WISE, Builder, Chain, Step, Subgraph, sizes_of

_REDUCTIONS = sorted(ROW_WISE & REDUCTIONS)


class KeepAxes(Rewrite):
    """Turns a reduction and the Unsqueeze or Reshape that restores its axes into one with keepdims=1."""

    name = "keep_axes"
    inference_only = False

    def create_selector(self) -> Chain:
        reduction = Step(*_REDUCTIONS, where=lambda node: not keeps_axes(node))
        return Chain(reduction, Step("Reshape", "Unsqueeze", at=0), where=_restores_the_axes)

    def create_node(self, subgraph: Subgraph) -> ir.Value:
        reduction, _ = subgraph.nodes
        return Builder(reduction).repeat(reduction, keepdims=1)[0]


def _restores_the_axes(chain: Chain) -> bool:
    reduction, view = chain.nodes
    sizes, axes = sizes_of(reduction.inputs[0]), axes_of(reduction)
    if sizes is None or not axes:
        return False
    return same_sizes([1 if axis in axes else size for axis, size in enumerate(sizes)], sizes_of(view.outputs[0]))
