"""Structural copies that share tensors.

Unlike `onnx_ir`'s own `clone`, these accept nodes in any order and undefined values, so that the
checks can report them, and give each value a type object of its own, since setting `dtype` edits it.
"""

import copy
from collections.abc import Iterable, Mapping

import onnx_ir as ir

from graphweld.graph.queries import graphs_within


def copy_model(model: ir.Model) -> ir.Model:
    functions = [
        ir.Function(
            function.domain,
            function.name,
            function.overload,
            graph=Copier().copy_graph(function.graph),
            attributes=list(function.attributes.values()),
        )
        for function in model.functions.values()
    ]
    copied = ir.Model(
        Copier().copy_graph(model.graph),
        ir_version=model.ir_version,
        producer_name=model.producer_name,
        producer_version=model.producer_version,
        domain=model.domain,
        model_version=model.model_version,
        doc_string=model.doc_string,
        functions=functions,
        metadata_props=dict(model.metadata_props),
    )
    copied.meta.update(model.meta)
    share_opsets(copied)
    return copied


def share_opsets(model: ir.Model) -> None:
    """Give control-flow bodies the operator sets of what encloses them, as a body cannot look outwards."""
    for root in (model.graph, *(function.graph for function in model.functions.values())):
        if "ai.onnx" in root.opset_imports:
            root.opset_imports.setdefault("", root.opset_imports.pop("ai.onnx"))
        for graph in graphs_within(root):
            if graph is not root:
                graph.opset_imports.update(root.opset_imports)


class Copier:
    """Copies graphs and nodes.

    `values` says what stands in for a value, and grows as copies are made. With `attributes`,
    references to a function's attributes are resolved.
    """

    def __init__(
        self,
        values: Mapping[ir.Value, ir.Value | None] | None = None,
        attributes: Mapping[str, ir.Attr] | None = None,
    ) -> None:
        self.values = dict(values or {})
        self._attributes = attributes

    def copy_graph(self, graph: ir.Graph) -> ir.Graph:
        nodes = self.copy_nodes(graph)
        copied = ir.Graph(
            self._copy_values(graph.inputs),
            self._copy_values(graph.outputs),
            nodes=nodes,
            initializers=self._copy_values(graph.initializers.values()),
            doc_string=graph.doc_string,
            opset_imports=dict(graph.opset_imports),
            name=graph.name,
            metadata_props=dict(graph.metadata_props),
        )
        copied.meta.update(graph.meta)
        return copied

    def copy_nodes(self, nodes: Iterable[ir.Node]) -> list[ir.Node]:
        return [self._copy_node(node) for node in nodes]

    def copy_value(self, value: ir.Value | None) -> ir.Value | None:
        if value is None:
            return None
        if value not in self.values:
            self.values[value] = ir.Value(
                name=value.name,
                type=copy_type(value.type),
                shape=None if value.shape is None else value.shape.copy(),
                doc_string=value.doc_string,
                const_value=value.const_value,
                metadata_props=dict(value.metadata_props) or None,
            )
        return self.values[value]

    def _copy_values(self, values: Iterable[ir.Value]) -> list[ir.Value]:
        return [copied for value in values if (copied := self.copy_value(value)) is not None]

    def _copy_node(self, node: ir.Node) -> ir.Node:
        attributes = [self._copy_attribute(attribute) for attribute in node.attributes.values()]
        return ir.Node(
            node.domain,
            node.op_type,
            [self.copy_value(value) for value in node.inputs],
            [attribute for attribute in attributes if attribute is not None],
            overload=node.overload,
            outputs=self._copy_values(node.outputs),
            version=node.version,
            name=node.name,
            doc_string=node.doc_string,
            metadata_props=dict(node.metadata_props) or None,
        )

    def _copy_attribute(self, attribute: ir.Attr) -> ir.Attr | None:
        if attribute.ref_attr_name is not None:
            if self._attributes is None:
                return attribute
            given = self._attributes.get(attribute.ref_attr_name)
            if given is None or given.value is None:
                return None
            return ir.Attr(attribute.name, given.type, given.value)
        if attribute.type == ir.AttributeType.GRAPH:
            return ir.AttrGraph(attribute.name, self.copy_graph(attribute.value))
        if attribute.type == ir.AttributeType.GRAPHS:
            return ir.AttrGraphs(attribute.name, [self.copy_graph(graph) for graph in attribute.value])
        return attribute


def copy_type(kind: ir.TypeProtocol | None) -> ir.TypeProtocol | None:
    if type(kind) is ir.TensorType:
        return ir.TensorType(kind.dtype, denotation=kind.denotation)
    return None if kind is None else copy.deepcopy(kind)
