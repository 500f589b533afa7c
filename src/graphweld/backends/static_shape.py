"""Static regions: the largest parts of a graph whose shapes follow from the shapes of their inputs."""

from collections.abc import Callable
from typing import Any

import onnx_ir as ir

from graphweld.rules import (
    SHAPE_READERS,
    Property,
    Subgraph,
    bodies_of,
    has_plugin,
    input_at,
    is_constant,
    is_op,
    is_pure,
    kind_of,
    read_switch,
    traits_of,
)

_REGION_KIND = "static_shape:1"
_OPTIONS = ("static_alloc", "static_shape")
# Types may be unknown, so the operators that make or read other things than tensors are also known by name.
_CONTAINER_WORDS = ("Sequence", "Optional")


class StaticShape(Property):
    """Groups the regions that can be planned once per input shape, around data-dependent shapes and control flow."""

    name = "static_shape"
    kind = _REGION_KIND
    recursive = True

    _model: ir.Model
    _settings: dict[str, bool]

    def __init__(self, runs_last: bool = False) -> None:
        """A region hides its nodes, so a backend that ends with regions lets other properties go first."""
        self.runs_last = runs_last

    def pre_partition(self, model: ir.Model, options: dict[str, Any]) -> None:
        self._settings = {name: read_switch(options, name) for name in _OPTIONS}
        self._model = model

    def post_partition(self, model: ir.Model) -> None:
        del self._model, self._settings

    def create_selector(self) -> Callable[[ir.Node], bool]:
        model = self._model
        verdicts: dict[ir.Node, bool] = {}

        def is_static(node: ir.Node) -> bool:
            if node not in verdicts:
                assert node.graph is not None
                verdicts.update(_judge(model, node.graph, _given_lengths(model, node.graph)))
            return verdicts[node]

        return is_static

    def create_node(self, subgraph: Subgraph) -> Any:
        if len(subgraph.nodes) == 1:
            return self.decline("a region of one node gains nothing")
        subgraph.attributes.update(self._settings)
        # Parameters are bound once, and data on every run.
        positions = range(len(subgraph.inputs))
        subgraph.attributes["param_indices"] = [index for index in positions if is_constant(subgraph.inputs[index])]
        subgraph.attributes["data_indices"] = [index for index in positions if not is_constant(subgraph.inputs[index])]
        return super().create_node(subgraph)


def properties() -> list[Property]:
    return [StaticShape()]


def _given_lengths(model: ir.Model, graph: ir.Graph) -> set[ir.Value]:
    """The graph's inputs that tell a group how long a cache becomes. A plan takes those as it takes a size."""
    lengths: set[ir.Value | None] = set()
    for call in graph:
        if (function := model.functions.get(call.op_identifier())) is not None:
            growing = [(node, traits) for node in function.graph if (traits := traits_of(node)).lengthens]
            controls = {input_at(node, position) for node, traits in growing for position in traits.controls}
            lengths.update(
                given for inside, given in zip(function.inputs, call.inputs, strict=False) if inside in controls
            )
    return {value for value in graph.inputs if value in lengths}


def _judge(model: ir.Model, graph: ir.Graph, derived: set[ir.Value]) -> dict[ir.Node, bool]:
    """Say which nodes are static.

    `derived` gains the values that follow from shapes and constants alone. Unlike `shape_derived`, this sees through
    earlier groups, and stops at a node that stays outside, since no plan could work its result out.
    """

    def is_derived(value: ir.Value | None) -> bool:
        return value is None or value in derived or is_constant(value)

    verdicts = {}
    for node in graph:
        function = model.functions.get(node.op_identifier())
        if function is None:
            static = _is_static_operator(node, is_derived)
            if static and (is_op(node, *SHAPE_READERS) or (all(map(is_derived, node.inputs)) and is_pure(node))):
                derived.update(node.outputs)
        elif kind_of(node) == _REGION_KIND:
            static = False
        elif has_plugin(model, node):  # the runtime cuts the region at a kernel that it cannot plan
            static = all(isinstance(value.type, ir.TensorType) for value in node.outputs)
        else:
            inner = {inside for inside, given in zip(function.inputs, node.inputs, strict=False) if is_derived(given)}
            static = all(_judge(model, function.graph, inner).values())
            if static:
                pairs = zip(function.outputs, node.outputs, strict=False)
                derived.update(outside for inside, outside in pairs if inside in inner)
        verdicts[node] = static
    return verdicts


def _is_static_operator(node: ir.Node, is_derived: Callable[[ir.Value | None], bool]) -> bool:
    op_type, operator = node.op_type, traits_of(node)
    if node.domain != "" and not (
        operator.is_custom or operator.joins_regions or (operator.signature and operator.bind)
    ):
        return False
    if operator.data_dependent or (node.attributes and bodies_of(node)):
        return False
    if not operator.is_custom and op_type != "ReverseSequence" and any(word in op_type for word in _CONTAINER_WORDS):
        return False
    for value in node.outputs:
        if value.type is not None and not isinstance(value.type, ir.TensorType):
            return False
    return all(is_derived(input_at(node, position)) for position in operator.controls)
