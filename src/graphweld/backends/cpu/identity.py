"""Removes nodes that hand on their input."""

import onnx_ir as ir

from graphweld.backends.cpu.common.operands import Verdict, operand, scalar_of
from graphweld.backends.cpu.common.rules import Rewrite
from graphweld.graph.plain import opset_of
from graphweld.graph.queries import input_at
from graphweld.partitioner import Chain, Step, Subgraph
from graphweld.partitioner.edges import why_visible


class RemoveIdentity(Rewrite):
    """Removes Identity, and Dropout outside training, so that their neighbours can fuse."""

    name = "identity"

    def create_selector(self) -> Chain:
        return Chain(Step("Identity", "Dropout", where=_does_nothing))

    def create_node(self, subgraph: Subgraph) -> ir.Value:
        return operand(subgraph.nodes[0], 0)


def _does_nothing(node: ir.Node) -> Verdict:
    if node.op_type == "Identity":
        # One that gives a graph output its name has to stay.
        return not node.outputs[0].is_graph_output()
    training = input_at(node, 2)
    if training is not None and scalar_of(training) != 0:
        return f"{training.name} may put {node.name} in training mode"
    if opset_of(node) < 7 and not node.attributes.get_int("is_test", 0):
        return f"{node.name} is in training mode"
    if len(node.outputs) > 1 and why_visible(node.outputs[1], ()):
        return f"the mask {node.outputs[1].name} is used"
    return True
