"""One view of Loop and Scan, and the record of its states that a loop must keep for the way back."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import onnx_ir as ir

from graphweld.autodiff.bodies import draws_numbers
from graphweld.autodiff.sequences import is_sequence, mapped
from graphweld.errors import GraphweldError
from graphweld.graph.annotations import sizes_of, typed_like
from graphweld.graph.building import Builder
from graphweld.graph.copying import Copier, copy_type
from graphweld.graph.queries import bodies_of, captured_values, describe, input_at, is_op, values_read
from graphweld.operators.gradients import NoGradient
from graphweld.operators.sizes import Dim
from graphweld.operators.terms import Term

# In another loop's body, gives a value as it was on the trip of this number.
Recall = Callable[[Term], ir.Value]


class Stack(NamedTuple):
    """A tensor that has a row for each trip."""

    value: ir.Value
    axis: int = 0
    is_reversed: bool = False


@dataclass(frozen=True)
class Loop:
    """The body takes `controls`, `states` and an item of each sequence. It gives `updated` states and `rows`."""

    node: ir.Node
    body: ir.Graph
    initial: Sequence[ir.Value]
    sequences: Sequence[Stack]
    stacks: Sequence[Stack]
    controls: Sequence[ir.Value]
    states: Sequence[ir.Value]
    items: Sequence[ir.Value]
    updated: Sequence[ir.Value]
    rows: Sequence[ir.Value]

    @classmethod
    def of(cls, node: ir.Node) -> Self:
        body = node.attributes["body"].as_graph() if "body" in node.attributes else None
        skipped, scanned = (2, 0) if node.op_type == "Loop" else (0, node.attributes.get_int("num_scan_inputs", 0))
        operands = [value for value in node.inputs[skipped:] if value is not None]
        count = len(operands) - scanned
        results = () if body is None else body.outputs[bool(skipped) :]
        if body is None or len(body.inputs) != skipped + len(operands) or not 0 <= count <= len(results):
            raise GraphweldError(f"cannot differentiate {describe(node)}, whose body does not fit its operands")

        def stacks(values: Sequence[ir.Value], side: str) -> list[Stack]:
            axes, directions = (
                node.attributes.get_ints(f"scan_{side}_{name}") or [0] * len(values) for name in ("axes", "directions")
            )
            return list(map(Stack, values, axes, map(bool, directions)))

        return cls(
            node,
            body,
            initial=operands[:count],
            sequences=stacks(operands[count:], "input"),
            stacks=stacks(node.outputs[count:], "output"),
            controls=body.inputs[:skipped],
            states=body.inputs[skipped : skipped + count],
            items=body.inputs[skipped + count :],
            updated=results[:count],
            rows=results[count:],
        )

    def count_trips(self, builder: Builder) -> Term:
        """As a scalar."""
        stack = self.sequences[0] if self.sequences else Stack(self._stack(self.controls[0]))
        return builder.term(builder.squeeze(builder.size(stack.value, stack.axis), [0]))

    def can_stack(self, value: ir.Value) -> bool:
        """Whether a tensor of the body, or of a copy of it, has the same shape on every trip."""
        sizes = sizes_of(value)
        if sizes is None or is_sequence(value):
            return False
        return all(isinstance(size, int) or size in self._outer_sizes for size in sizes)

    @functools.cached_property
    def _outer_sizes(self) -> set[Dim | None]:
        tensors = [value for value in values_read(self.node) if not is_sequence(value)]
        return {size for value in tensors for size in sizes_of(value) or ()} - {None}

    def record(self, builder: Builder, values: Sequence[ir.Value]) -> list[Recall]:
        """How to recall some states as they entered a trip, and other values of the body that can be stacked."""
        changing = [value for value in values if self.controls and not (is_sequence(value) or self.can_stack(value))]
        listed = dict(zip(changing, self._list(builder, changing), strict=True)) if changing else {}

        def recall(value: ir.Value) -> Recall:
            if is_sequence(value):
                return self._record_sequence(value)
            op_type, record = ("SequenceAt", listed[value]) if value in listed else ("Gather", self._stack(value))
            return lambda trip: typed_like(trip.builder.op(op_type, record, trip), value)

        return [recall(value) for value in values]

    def _record_sequence(self, state: ir.Value) -> Recall:
        """A sequence that only grows at its end was a prefix of its last value."""
        index = self.states.index(state)
        if not _extends(self.updated[index], state):
            raise NoGradient(f"its body reads the sequence {state.name!r}, and changes it other than by appending")
        length = ir.Value(name=f"{state.name}/length", type=ir.TensorType(ir.DataType.INT64), shape=ir.Shape([]))
        self.body.append(ir.node("SequenceLength", [state], outputs=[length], name=length.name))
        lengths, last = self._stack(length), self.node.outputs[index]

        def recall(trip: Term) -> ir.Value:
            count = trip.builder.term(lengths).apply("Gather", trip)
            return typed_like(mapped(lambda element: element, trip.builder.term(last), count=count).value, state)

        return recall

    def _stack(self, value: ir.Value) -> ir.Value:
        """Make the loop stack one more value of its body."""
        node, name = self.node, f"{self.node.name}/{value.name}"
        row = typed_like(ir.Value(name=f"{name}/row"), value)
        self.body.append(ir.node("Identity", [value], outputs=[row], name=row.name))
        self.body.outputs.append(row)
        node.resize_outputs(len(self.body.outputs) - bool(self.controls))
        for attribute in ("scan_output_axes", "scan_output_directions"):
            if listed := node.attributes.get_ints(attribute):
                node.attributes.add(ir.AttrInt64s(attribute, [*listed, 0]))
        for output in node.outputs:
            output.name = output.name or f"{name}/stack"
        stack = node.outputs[-1]
        stack.type, stack.shape = copy_type(value.type), None if value.shape is None else ir.Shape([None, *value.shape])
        return stack

    def _list(self, builder: Builder, states: Sequence[ir.Value]) -> Sequence[ir.Value]:
        """States that may change shape cannot be stacked. A second run of the loop puts them in sequences."""
        for node in filter(draws_numbers, self.body):
            raise NoGradient(f"{describe(node)} draws random numbers, and the shape of {states[0].name!r} may change")
        copier = Copier({value: value for value in captured_values(self.node)})
        body, empty = copier.copy_graph(self.body), []
        del body.outputs[1 + len(self.states) :]
        for state in states:
            kind = ir.SequenceType(ir.TensorType(builder.dtype(state)))
            before, after = (ir.Value(name=f"{state.name}/{role}", type=kind) for role in ("before", "after"))
            body.append(ir.node("SequenceInsert", [before, copier.values[state]], outputs=[after]))
            body.inputs.append(before)
            body.outputs.append(after)
            empty.append(builder.op("SequenceEmpty", dtype=int(builder.dtype(state))))
        count = len(self.states) + len(states)
        return builder.ops("Loop", [*self.node.inputs, *empty], count, body=body)[len(self.states) :]


def _extends(value: ir.Value | None, start: ir.Value) -> bool:
    """Whether the sequence is `start` with nothing but elements appended."""
    node = value.producer() if value else None
    if value is None or value is start or node is None:
        return value is start
    index = node.outputs.index(value)
    if is_op(node, "If"):
        return all(_extends(branch.outputs[index], start) for branch in bodies_of(node))
    if is_op(node, "Loop"):
        loop = Loop.of(node)
        return _extends(loop.updated[index], loop.states[index]) and _extends(loop.initial[index], start)
    return is_op(node, "Identity", "SequenceInsert") and input_at(node, 2) is None and _extends(node.inputs[0], start)
