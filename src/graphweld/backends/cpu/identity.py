"""Removes nodes that hand on their input."""

import onnx_ir as ir

from graphweld.backends.cpu.common.operands import Verdict, operand, scalar_of
from graphweld.backends.cpu.common.rules import Rewrite
from graphweld.rules import (
    Chain,
    Step,
    Subgraph,
    constant_of,
    gradient_factor,
    input_at,
    producer_of,
    to_op,
    why_visible,
)


class RemoveIdentity(Rewrite):
    """Removes Identity, a Pad of no width and Dropout outside training, so that their neighbours can fuse."""

    name = "identity"

    def create_selector(self) -> Chain:
        return Chain(Step("Dropout", "Identity", "Pad", where=_does_nothing))

    def create_node(self, subgraph: Subgraph) -> ir.Value:
        return operand(subgraph.nodes[0], 0)

    def post_partition(self, model: ir.Model) -> None:
        """An Identity that only names an output hands that name to the value before it."""
        graph = model.graph
        for position, output in enumerate(graph.outputs):
            identity = producer_of(output, "Identity")
            if identity is None or gradient_factor(identity) != 1 or graph.outputs.count(output) > 1:
                continue
            value = operand(identity, 0)
            if value.producer() is not None and not value.is_graph_output():
                graph.outputs[position] = value
                output.replace_all_uses_with(value)
                graph.remove(identity, safe=True)
                value.name, value.doc_string = output.name, output.doc_string
                value.metadata_props.update(output.metadata_props)
                value.type, value.shape = (
                    output.type or value.type,
                    value.shape if output.shape is None else output.shape,
                )


def _does_nothing(node: ir.Node) -> Verdict:
    if node.op_type == "Identity":
        return gradient_factor(node) == 1 and not node.outputs[0].is_graph_output()
    if node.op_type == "Pad":
        widths = constant_of(input_at(node, 1))
        return widths is not None and not widths.any()
    training = input_at(node, 2)
    if training is not None and scalar_of(training) != 0 and scalar_of(input_at(node, 1)) != 0:
        return f"{training.name} may put {node.name} in training mode"
    if not to_op(node).attributes.get("is_test", 1):
        return f"{node.name} is in training mode"
    if len(node.outputs) > 1 and why_visible(node.outputs[1], ()):
        return f"the mask {node.outputs[1].name} is used"
    return True
