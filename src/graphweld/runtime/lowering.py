"""Turns an `onnx_ir` graph into plain nodes."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir

from graphweld.errors import GraphweldError
from graphweld.graph.copying import Copier
from graphweld.graph.expansion import needs_expansion
from graphweld.graph.groups import find_group, original_names
from graphweld.graph.inference import NOT_NAMES
from graphweld.graph.isolating import isolate
from graphweld.graph.plain import to_op, to_tensor
from graphweld.graph.prepare import prepare
from graphweld.graph.queries import captured_values, constant_of, is_constant, is_read
from graphweld.graph.refusals import refusal_of
from graphweld.kernels.nodes import Graph, Node, Value
from graphweld.kernels.store import Store
from graphweld.operators.dtypes import dtype_of
from graphweld.operators.map_types import MapType
from graphweld.operators.op import Op
from graphweld.runtime.control_flow import operand_count
from graphweld.runtime.host import Plugin, Unsupported
from graphweld.runtime.plugins import find_plugin
from graphweld.runtime.program import Port

_IDENTITY = Op("Identity", 16)

Scope = dict[ir.Value, Value | None]


def lower(
    model: ir.Model, store: Store, options: Mapping[str, Any]
) -> tuple[Graph, dict[Node, Plugin], dict[str, list[str]]]:
    """Return the model's graph, the plug-in of each node that has one, and `Program.origins`."""
    lowering = _Lowering(model, store, options)
    return lowering.lower_graph(model.graph, {}), lowering.plugins, lowering.origins


def describe(value: ir.Value) -> Port:
    containers = []
    kind: object = value.type
    while isinstance(kind, ir.SequenceType | ir.OptionalType):
        containers.append("sequence" if isinstance(kind, ir.SequenceType) else "optional")
        kind = kind.elem_type
    known = isinstance(kind, ir.TensorType) and kind.dtype != ir.DataType.UNDEFINED
    dtype = np.dtype(kind.dtype.numpy()) if known and isinstance(kind, ir.TensorType) else None
    shape = None if value.shape is None else tuple(_axis(axis) for axis in value.shape)
    key_dtype = None
    if (mapped := MapType.behind(kind)) is not None:
        containers.append("map")
        key_dtype, dtype = map(dtype_of, mapped)
    guessed = "graphweld.inferred_rank" in value.metadata_props
    return Port(value.name or "", dtype, shape, containers[:1] == ["optional"], tuple(containers), guessed, key_dtype)


def _axis(axis: int | ir.SymbolicDim) -> int | str | None:
    if isinstance(axis, int):
        return axis if axis >= 0 else None
    return None if axis.value is None or axis.value in NOT_NAMES else axis.value


def _new_value(value: ir.Value) -> Value:
    constant = constant_of(value)
    if constant is not None:
        return Value(value.name or "", constant.dtype, constant.shape, constant)
    port = describe(value)
    return Value(port.name) if port.containers else Value(port.name, port.dtype, port.shape)


def _placeholder(value: Value) -> ir.Value:
    kind = None if value.dtype is None else ir.TensorType(ir.DataType.from_numpy(value.dtype))
    tensor = None if value.constant is None else to_tensor(value.constant)
    return ir.Value(type=kind, shape=None if value.shape is None else ir.Shape(value.shape), const_value=tensor)


class _Lowering:
    def __init__(self, model: ir.Model, store: Store, options: Mapping[str, Any]) -> None:
        self._model, self._store, self._options = model, store, options
        self.plugins: dict[Node, Plugin] = {}
        self.origins: dict[str, list[str]] = {}
        self._is_in_plugin = False

    def lower_graph(self, graph: ir.Graph, scope: Scope) -> Graph:
        inputs = tuple(_new_value(value) for value in graph.inputs)
        scope.update(zip(graph.inputs, inputs, strict=True))
        nodes = self._lower_nodes(graph, scope)
        outputs = [_read(value, scope, f"graph {graph.name!r}") for value in graph.outputs]
        return Graph(inputs, tuple(value for value in outputs if value is not None), tuple(nodes))

    def _lower_nodes(self, nodes: Iterable[ir.Node], scope: Scope) -> list[Node]:
        return [self._lower_node(node, scope) for node in nodes if not (node.outputs and is_constant(node.outputs[0]))]

    def _lower_node(self, node: ir.Node, scope: Scope) -> Node:
        name = node.name or node.op_type
        inputs = tuple(_read(value, scope, f"node {name!r}") for value in node.inputs)
        for value in node.outputs:
            if value not in scope:  # a group has already said which of its outputs this is
                scope[value] = _new_value(value) if value.name or value.uses() else None
        outputs = tuple(scope[value] for value in node.outputs)

        group = find_group(self._model, node) if node.domain else None
        if group is not None:
            op = Op(node.op_type, 1, dict(group.attributes), len(outputs), node.domain)
            lowered = Node(name, op, inputs, outputs, group.kind, group.property)
            plugin = find_plugin(self._model, group, self._store, self._options)
            if plugin is not None:
                self.plugins[lowered] = plugin
            if plugin is None or plugin.run is None:
                outer, self._is_in_plugin = self._is_in_plugin, self._is_in_plugin or plugin is not None
                lowered.body = self._lower_call(node, group.function, inputs, outputs)
                self._is_in_plugin = outer
            return lowered

        self._check_refusal(node)
        if (origins := original_names(node)) != [name]:
            self.origins[name] = origins
        op = to_op(node)
        if op.layout is not None:
            inputs = tuple(op.arrange(inputs, lambda array: Value(f"{name}/constant", array.dtype, array.shape, array)))
            op = replace(op, layout=None)
        lowered = Node(name, op, inputs, outputs)
        if needs_expansion(node) and (body := self._lower_expansion(node, inputs, outputs)):
            lowered.body = body
            return lowered
        lowered.graphs = {
            key: self.lower_graph(attribute.value, scope)
            for key, attribute in node.attributes.items()
            if attribute.type == ir.AttributeType.GRAPH
        }
        if lowered.graphs:
            omitted = (None,) * (operand_count(lowered) - len(inputs))
            captured = dict.fromkeys(_read(value, scope, f"node {name!r}") for value in captured_values(node))
            lowered.inputs += omitted + tuple(value for value in captured if value and value.constant is None)
        return lowered

    def _check_refusal(self, node: ir.Node) -> None:
        if not self._is_in_plugin and (refusal := refusal_of(node)):
            raise Unsupported(f"node {node.name or node.op_type!r} ({node.op_type}): {refusal}")

    def _lower_expansion(
        self, node: ir.Node, inputs: Sequence[Value | None], outputs: Sequence[Value | None]
    ) -> tuple[Node, ...] | None:
        """An operator that a group kept whole gets its expansion as a body, for when no kernel runs the group."""
        if captured_values(node):
            return None
        model = isolate(node, [_placeholder(value) if value else None for value in inputs])
        copy = model.graph[0]
        if not prepare(model) and copy.graph is not None:
            self._check_refusal(copy)
            return None
        computed = [value for value in inputs if value is not None and value.constant is None]
        read = [lowered for value, lowered in zip(node.outputs, outputs, strict=True) if is_read(value)]
        return self._lower_body(node, model.graph, computed, read)

    def _lower_call(
        self, call: ir.Node, function: ir.Function, inputs: Sequence[Value | None], outputs: Sequence[Value | None]
    ) -> tuple[Node, ...]:
        graph = function.graph
        if function.attributes:
            graph = Copier(attributes={**function.attributes, **call.attributes}).copy_graph(graph)
        if len(inputs) > len(graph.inputs) or len(outputs) > len(graph.outputs):
            raise GraphweldError(f"node {call.name!r} has more inputs or outputs than the function that it calls")
        return self._lower_body(call, graph, inputs, outputs)

    def _lower_body(
        self, call: ir.Node, graph: ir.Graph, inputs: Sequence[Value | None], outputs: Sequence[Value | None]
    ) -> tuple[Node, ...]:
        scope: Scope = dict.fromkeys(graph.inputs)
        scope.update(zip(graph.inputs, inputs, strict=False))
        copies = []
        for inner, outer in zip(graph.outputs, outputs, strict=False):
            if outer is None:
                continue
            if inner in scope or is_constant(inner):  # an input, a constant, or an output for the second time
                copies.append((inner, outer))
            else:
                scope[inner] = outer
        body = self._lower_nodes(graph, scope)
        for inner, outer in copies:
            source = _read(inner, scope, f"node {call.name!r}")
            body.append(Node(f"{call.name}/{outer.name}", _IDENTITY, (source,), (outer,)))
        return tuple(body)


def _read(value: ir.Value | None, scope: Scope, reader: str) -> Value | None:
    if value is None:
        return None
    if value not in scope:
        if not is_constant(value):
            raise GraphweldError(f"{reader} reads {value.name!r}, which nothing before it computes")
        scope[value] = _new_value(value)
    return scope[value]
