"""Works out types, symbolic shapes and the values of small tensors, from the graph's inputs alone.

The annotations that a file carries for its other values are often stale, so nothing is concluded from them.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace

import onnx_ir as ir

from graphweld.graph.inference.contents import contents_of
from graphweld.graph.inference.control_flow import Results, visit_bodies
from graphweld.graph.inference.facts import RULE_ERRORS, Call, Fact
from graphweld.graph.inference.records import apply_record
from graphweld.graph.inference.schemas import ask_schema
from graphweld.graph.inference.sequences import shape_from_elements
from graphweld.graph.limits import DEEPEST_CALL, DEEPEST_GRAPH
from graphweld.graph.plain import to_op
from graphweld.graph.queries import constant_tensor, is_op
from graphweld.operators import lookup
from graphweld.operators.shapes import PartialShape, Shape
from graphweld.operators.sizes import Dim, Size, symbol

# Exporters put these where they have no name for an axis, so two of them need not be equal.
NOT_NAMES = frozenset({None, "", "?", "-1", "None"})
_NOTHING = Fact()


class Inference:
    """Holds a fact for every value visited so far. Visiting a node again replaces the facts about its outputs."""

    def __init__(self, model: ir.Model, variables: Iterable[ir.Value] = ()) -> None:
        """`variables` are initializers whose values must not be relied on."""
        self.model = model
        self.facts: dict[ir.Value, Fact] = {}
        # For each value of a function, one fact per call.
        self.function_facts: dict[ir.Value, list[Fact]] = {}
        self.depth = 0
        # The nodes that the caller expands right after their visit, so that a preview would be wasted.
        self.will_expand: Callable[[ir.Node], bool] = _never
        self._attributes: Mapping[str, ir.Attr] = {}
        self._unknowns: dict[tuple[ir.Value, int], Size] = {}
        declared = {str(dim) for value in model.graph.inputs for dim in value.shape or ()}
        self.fresh_names = (name for number in itertools.count() if (name := f"unknown_{number}") not in declared)
        for value in model.graph.inputs:
            self.facts[value] = self._declared(value)
        for value in variables:
            self.facts[value] = replace(self.fact(value), content=None)

    def fact(self, value: ir.Value) -> Fact:
        fact = self.facts.get(value)
        if fact is None:
            tensor = constant_tensor(value)
            if tensor is None:
                return _NOTHING
            fact = self.facts[value] = Fact.of_tensor(tensor)
        return fact

    def call(self, node: ir.Node) -> Call:
        op, inputs = to_op(node, self._attributes), [self.fact(value) if value else None for value in node.inputs]
        return Call(op, op.arrange(inputs, Fact.of_array))

    def visit_model(self) -> None:
        for node in self.model.graph:
            self.visit(node)

    def visit_graph(self, graph: ir.Graph, inputs: Sequence[Fact]) -> list[Fact]:
        """Visit a body, and return the facts about its outputs."""
        if self.depth > DEEPEST_CALL + DEEPEST_GRAPH:
            raise OverflowError("the graphs are nested too deeply")
        for value, fact in zip(graph.inputs, inputs, strict=True):
            self.facts[value] = fact if fact.dtype or fact.container else Fact.of_type(value.type, fact.shape)
        self.depth += 1
        try:
            for node in graph:
                self.visit(node)
        finally:
            self.depth -= 1
        return [self.fact(value) for value in graph.outputs]

    def visit(self, node: ir.Node) -> None:
        facts: Sequence[Fact] = ()
        with contextlib.suppress(*RULE_ERRORS):
            facts = self._outputs(node)
        for value, fact in zip(node.outputs, itertools.chain(facts, itertools.repeat(_NOTHING)), strict=False):
            # The declared type is better than none.
            self.facts[value] = fact if fact.dtype or fact.container else Fact.of_type(value.type, fact.shape)

    def add(self, node: ir.Node) -> None:
        """Take note of a node that has just been made."""
        self.visit(node)

    def complete(self, value: ir.Value, shape: PartialShape | None) -> Shape | None:
        """Give each unknown size a symbol of its own."""
        if shape is None:
            return None
        return tuple(
            dim if isinstance(dim, Size) or (isinstance(dim, int) and 0 <= dim < 2**63) else self._unknown(value, axis)
            for axis, dim in enumerate(shape)
        )

    def _unknown(self, value: ir.Value, axis: int) -> Size:
        if (value, axis) not in self._unknowns:
            self._unknowns[value, axis] = symbol(next(self.fresh_names))
        return self._unknowns[value, axis]

    def _declared(self, value: ir.Value) -> Fact:
        if value.const_value is not None and self.model.ir_version < 4:
            return Fact.of_tensor(value.const_value)
        dims: list[Dim | None] | None = None
        if value.shape is not None:
            dims = [
                dim if isinstance(dim, int) else None if dim.value in NOT_NAMES else symbol(str(dim))
                for dim in value.shape
            ]
        fact = Fact.of_type(value.type, self.complete(value, dims))
        # The elements of a sequence may differ along an axis that has a name.
        return fact if fact.container is None or fact.static_shape else replace(fact, shape=None)

    def _outputs(self, node: ir.Node) -> Sequence[Fact]:
        function = self.model.functions.get(node.op_identifier()) if self.model.functions else None
        if function is not None:
            return self._visit_function(node, function)
        if is_op(node, "Constant") and (tensor := constant_tensor(node.outputs[0])) is not None:
            return [Fact.of_tensor(tensor)]
        call = self.call(node)
        if is_op(node, "Identity"):
            return [call.fact(0)]
        bodies = {name: item.value for name, item in node.attributes.items() if isinstance(item.value, ir.Graph)}
        results: Results
        if node.domain == "" and bodies:
            results = visit_bodies(self, call, bodies)
        elif (operator := lookup(node.op_type, node.domain)) and operator.has_shape_rule:
            results = apply_record(operator, call)
        elif not self.will_expand(node) and (previewed := self._preview(node)) is not None:
            return previewed
        else:
            answers = ask_schema(call, self._given_attributes(node))
            if answers is None:
                # A declared rank is seldom stale, unlike a size. But authors write a scalar when they do not care.
                answers = [(value.type, [None] * len(value.shape) if value.shape else None) for value in node.outputs]
            if is_op(node, "SequenceAt", "ConcatFromSequence") and answers[0][1] is None:
                answers = [(answers[0][0], shape_from_elements(node, call, self.fact))]
            results = [(Fact.of_type(kind), shape) for kind, shape in answers]
        facts = [
            self._fact_of(value, typed, shape) for value, (typed, shape) in zip(node.outputs, results, strict=False)
        ]
        if node.domain == "" and not bodies:
            with contextlib.suppress(*RULE_ERRORS):
                for index, content in enumerate(contents_of(call, facts)):
                    facts[index] = replace(facts[index], content=content)
        return facts

    def _preview(self, node: ir.Node) -> list[Fact] | None:
        # Expansions infer their nodes as they make them, so the two need each other.
        from graphweld.graph.expansion.previews import facts_by_expansion

        return facts_by_expansion(self, node, self._given_attributes(node).values())

    def _fact_of(self, value: ir.Value, typed: Fact, shape: PartialShape | None) -> Fact:
        if typed.container is not None and None in (shape or ()):
            shape = None
        return Fact(typed.dtype, self.complete(value, shape), None, typed.container)

    def _given_attributes(self, node: ir.Node) -> dict[str, ir.Attr]:
        given = {}
        for name, attribute in node.attributes.items():
            found = attribute if attribute.ref_attr_name is None else self._attributes.get(attribute.ref_attr_name)
            if found is not None and found.value is not None:
                given[name] = ir.Attr(name, found.type, found.value)
        return given

    def _visit_function(self, node: ir.Node, function: ir.Function) -> list[Fact]:
        arguments = [_NOTHING if value is None else self.fact(value) for value in node.inputs]
        arguments += [_NOTHING] * (len(function.inputs) - len(arguments))
        attributes = {**function.attributes, **self._given_attributes(node)}
        outer = self.facts, self._unknowns, self._attributes, self.will_expand
        self.facts, self._unknowns, self._attributes, self.will_expand = {}, {}, attributes, _never
        try:
            return self.visit_graph(function.graph, arguments)
        finally:
            for value, fact in self.facts.items():
                self.function_facts.setdefault(value, []).append(fact)
            self.facts, self._unknowns, self._attributes, self.will_expand = outer


def _never(node: ir.Node) -> bool:
    return False
