"""Gives a model the shapes of a run, including those that depend on the data."""

from collections.abc import Sequence

import onnx_ir as ir

from graphweld.graph.inference import Inference
from graphweld.graph.inference.facts import Fact
from graphweld.graph.shapes import annotate
from graphweld.runtime.profile import Profile


class _Informed(Inference):
    """Takes what the run showed of a value in the place of what it would infer."""

    def __init__(self, model: ir.Model, profile: Profile) -> None:
        super().__init__(model)
        self._profile = profile
        self._correct(model.graph.inputs)

    def visit(self, node: ir.Node) -> None:
        self._correct([value for value in node.inputs if value is not None and value.is_graph_input()])
        super().visit(node)
        self._correct(node.outputs)

    def _correct(self, values: Sequence[ir.Value]) -> None:
        for value in values:
            if value.name in self._profile.seen and (dtype := self.fact(value).dtype) != ir.DataType.STRING:
                shape = self._profile.seen[value.name].shape
                self.facts[value] = Fact(dtype, shape, self._profile.contents_of(value.name))


def annotate_as_run(model: ir.Model, profile: Profile) -> None:
    for value in model.graph.inputs:
        if value.name in profile.seen:
            value.shape = ir.Shape(profile.seen[value.name].shape)
    inference = _Informed(model, profile)
    inference.visit_model()
    annotate(inference)
