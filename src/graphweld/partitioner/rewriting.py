"""Puts what `create_node` returned in place of a subgraph."""

import json
import re
from collections.abc import Iterable

import onnx_ir as ir

from graphweld.errors import GraphweldError
from graphweld.graph import groups
from graphweld.graph.copying import copy_type
from graphweld.graph.lineage import lineage_of, pair_off
from graphweld.graph.names import Names
from graphweld.graph.queries import bodies_of, defined_values, graphs_within
from graphweld.partitioner.annotation import annotate_new_nodes
from graphweld.partitioner.edges import inputs_of, readers_of
from graphweld.partitioner.plugins import attach_kernel
from graphweld.partitioner.properties import Property, Replacement
from graphweld.partitioner.stand_ins import check_stand_in, nodes_behind, read_replacement, schema_fault
from graphweld.partitioner.subgraph import Outline, Subgraph, twin_of
from graphweld.system.caching import cached_property


class Rewriter:
    """Rewrites the groups of one property in one graph. The graph is whole again after `finish`."""

    def __init__(self, owner: Property, model: ir.Model, graph: ir.Graph) -> None:
        self._owner = owner
        self._model = model
        self._graph = graph
        self._stem = re.sub(r"\W+", "_", owner.name, flags=re.ASCII)
        self._retired: list[ir.Node] = []
        self._bodies: list[tuple[Outline, list[ir.Value], tuple[ir.Node, ...]]] = []
        self._released: list[ir.Value] = []
        self._made_with: dict[ir.Node | None, list[ir.Node]] = {}
        # What now stands for each output of the subgraphs rewritten so far.
        self.successors: dict[ir.Value, ir.Value] = {}

    @cached_property
    def _node_names(self) -> Names:
        return Names([*(node.name for node in self._graph), *(name for _, name, _ in self._model.functions)])

    @cached_property
    def _value_names(self) -> Names:
        return Names(value.name for graph in graphs_within(self._model.graph) for value in defined_values(graph))

    @cached_property
    def _output_positions(self) -> dict[ir.Value, list[int]]:
        positions: dict[ir.Value, list[int]] = {}
        for position, value in enumerate(self._graph.outputs):
            positions.setdefault(value, []).append(position)
        return positions

    def replace(self, subgraph: Subgraph, replacement: Replacement) -> ir.Node | None:
        """Return the call, if the subgraph became a function. Members that the replacement reads stay."""
        members = subgraph._members
        if any(node.graph is not self._graph for node in members):
            raise GraphweldError(
                "it removed nodes from the graph; return the replacement, and they are removed for you"
            )
        stand_ins, roots = read_replacement(subgraph, replacement)
        needed = nodes_behind(roots, stand_ins.values(), members)
        new_nodes = [node for node in needed if node.graph is None]
        kept = set(needed).difference(new_nodes)
        replaced = tuple(node for node in members if node not in kept)
        outlines = [outline for outline in subgraph._outlines if outline.call in new_nodes]
        outline = outlines[0] if outlines else None
        if len(outlines) > 1 or (outline and kept):
            raise GraphweldError("the replacement needs the subgraph's nodes twice: in a call, and again beside it")
        call = outline.call if outline else None

        # A new node may take the name of one that goes, unless that lives on in a function.
        free_names = {node.name for node in replaced if outline is None}
        for node in new_nodes:
            self._admit(node, node is call, free_names, members[-1])
        annotate_new_nodes(self._model, [node for node in new_nodes if node is not call])
        if replaced and outline is None:
            self._record_origin(new_nodes, replaced, list(stand_ins.values()))
        self._adopt_constants(list(stand_ins.values()))
        self._hand_over({old: new for old, new in stand_ins.items() if old is not new}, new_nodes, members, kept)
        self._graph.insert_after(members[-1], new_nodes)
        self._retired += replaced

        if outline is not None:
            self._bodies.append((outline, _cut_loose(outline, members), members))
        else:
            for node in _with_inner_nodes(replaced):
                for index in range(len(node.inputs)):
                    node.replace_input_with(index, None)
        self._released += [value for value in subgraph._needed_inputs if value.is_initializer()]
        return call

    def settle_constants(self, read_before: Iterable[ir.Value]) -> None:
        """After an edit in place, add the new constants to the graph, and let those go that have lost their readers."""
        self._adopt_constants([value for node in self._graph for value in inputs_of(node)])
        self._released += [value for value in read_before if value.is_initializer()]

    def finish(self) -> None:
        # One removal for all groups, as each costs a scan of the graph's outputs.
        self._graph.remove(self._retired)
        for outline, parameters, members in self._bodies:
            self._define(outline, parameters, members)
        for value in dict.fromkeys(self._released):
            if value.graph is not None and not (readers_of(value) or value.is_graph_input() or value.is_graph_output()):
                del value.graph.initializers[value.name or ""]
        if self._bodies:
            self._model.ir_version = max(self._model.ir_version, groups.IR_VERSION)
        if len(self._retired) > sum(len(members) for _, _, members in self._bodies):
            groups.drop_unused_groups(self._model)

    def _admit(self, node: ir.Node, is_call: bool, free_names: set[str | None], last_member: ir.Node) -> None:
        """Give a new node its operator set, its constants and a name."""
        node.version = self._model.opset_imports.setdefault(node.domain, node.version or 1)
        self._graph.opset_imports.setdefault(node.domain, node.version)
        self._adopt_constants(inputs_of(node))
        if is_call:
            node.op_type = self._node_names.fresh(node.op_type or f"{self._stem}_group")
            node.name = self._node_names.fresh(node.name) if node.name else node.op_type
            return
        if node.name in free_names:
            free_names.remove(node.name)
        else:
            node.name = self._node_names.fresh(node.name or f"{last_member.name}_{node.op_type}")
        if fault := schema_fault(self._model, node):
            raise GraphweldError(fault)

    def _hand_over(
        self,
        stand_ins: dict[ir.Value, ir.Value],
        new_nodes: list[ir.Node],
        members: tuple[ir.Node, ...],
        kept: set[ir.Node],
    ) -> None:
        """Point outside readers at the stand-ins, which take over the old names where they can."""
        inside = set(_with_inner_nodes((*members, *new_nodes)))
        uses = {old: [use for use in old.uses() if use.node not in inside] for old in stand_ins}
        unnamed = {value: None for node in new_nodes for value in node.outputs if value.name != ""}
        outputs = {old for old in stand_ins if old.is_graph_output()}
        for old, new in stand_ins.items():
            check_stand_in(old, new)
            is_private = new.producer() in kept and new not in stand_ins and not new.is_graph_output()
            if old in outputs and new not in unnamed and not is_private:
                # The output must keep its name, and the stand-in needs its own.
                name = self._node_names.fresh(f"{old.name}_Identity")
                new_nodes.append(ir.Node("", "Identity", [new], name=name))
                new = new_nodes[-1].outputs[0]
            if new in unnamed or old in outputs:
                unnamed.pop(new, None)
                _take_over(old, new)
                if old.producer() in kept:
                    old.name = self._value_names.fresh(old.name or "value")
            self.successors[old] = new
            for reader, index in uses[old]:
                reader.replace_input_with(index, new)
            if old in outputs:
                for position in self._output_positions[old]:
                    self._graph.outputs[position] = new
        for value in unnamed:
            producer = value.producer()
            assert producer is not None
            value.name = self._value_names.fresh(value.name or f"{producer.name}_output")

    def _record_origin(self, new_nodes: list[ir.Node], members: tuple[ir.Node, ...], results: list[ir.Value]) -> None:
        """Note the replaced names on the new nodes, so that a placement shows them.

        With no new nodes, the results may be those of nodes that were made for an earlier subgraph.
        """
        operators = [operator for member in members for operator in groups.operators_in(self._model, member)]
        if (lineage := lineage_of(self._model)) is not None:
            lineage.replace(operators, results)
        self._made_with.update(dict.fromkeys(new_nodes, new_nodes))
        read = {value for member in members for value in member.inputs}
        earlier = (self._made_with.get(value.producer()) for value in results if value not in read)
        if heirs := new_nodes or next(filter(None, earlier), []):
            for heir, forebears in pair_off(operators, heirs).items():
                sources = forebears if new_nodes else [heir, *forebears]
                names = dict.fromkeys(name for node in sources for name in groups.original_names(node))
                heir.metadata_props[groups.REPLACES_KEY] = json.dumps(list(names))

    def _adopt_constants(self, values: list[ir.Value]) -> None:
        for value in values:
            if value.graph is None and value.producer() is None and (tensor := value.const_value) is not None:
                # Naming a value also names its tensor, which the caller's model may share.
                value.const_value = None
                value.name = self._value_names.fresh(value.name or f"{self._stem}_constant")
                value.const_value = tensor
                value.type, value.shape = ir.TensorType(tensor.dtype), ir.Shape(tensor.shape.numpy())
                self._graph.register_initializer(value)

    def _define(self, outline: Outline, parameters: list[ir.Value], members: tuple[ir.Node, ...]) -> None:
        call = outline.call
        domains = {"", *(node.domain for node in _with_inner_nodes(members))}
        imports = {domain: version for domain, version in self._model.opset_imports.items() if domain in domains}
        metadata = {key: call.metadata_props[key] for key in (groups.KIND_KEY, groups.PROPERTY_KEY)}
        body = ir.Graph(parameters, outline.outputs, nodes=members, opset_imports=imports, metadata_props=metadata)
        declared = [ir.Attr(name, attribute.type, None) for name, attribute in call.attributes.items()]
        function = ir.Function(call.domain, call.op_type, call.overload, graph=body, attributes=declared)
        self._model.functions[function.identifier()] = function
        attach_kernel(function, self._owner)


def _take_over(old: ir.Value, new: ir.Value) -> None:
    new.name = old.name
    new.doc_string = old.doc_string
    new.metadata_props.update(old.metadata_props)
    if old.type is not None:
        new.type = copy_type(old.type)
    if old.shape is not None:
        new.shape = old.shape.copy()


def _cut_loose(outline: Outline, members: tuple[ir.Node, ...]) -> list[ir.Value]:
    """Make the members read a function's parameters in place of outside values, and return the parameters."""
    nodes = _with_inner_nodes(members)
    names = Names(value.name for node in nodes for value in node.outputs)
    parameters = [twin_of(value) for value in outline.inputs]
    parameter_for: dict[ir.Value | None, ir.Value] = {}
    for value, parameter in zip(outline.inputs, parameters, strict=True):
        parameter.name = names.fresh(value.name or "input")
        parameter_for.setdefault(value, parameter)
    for node in nodes:
        for index, operand in enumerate(node.inputs):
            if operand in parameter_for:
                node.replace_input_with(index, parameter_for[operand])
    return parameters


def _with_inner_nodes(nodes: tuple[ir.Node, ...]) -> list[ir.Node]:
    bodies = [body for node in nodes for body in bodies_of(node)]
    return [*nodes, *(inner for body in bodies for inner in body.all_nodes())]
