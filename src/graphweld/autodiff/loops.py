"""One view of Loop and Scan, and the record of its states that a loop must keep for the way back."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import onnx_ir as ir

from graphweld.errors import GraphweldError
from graphweld.graph.annotations import sizes_of, typed_like
from graphweld.graph.building import Builder
from graphweld.graph.copying import Copier, copy_type
from graphweld.graph.queries import captured_values, describe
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

    def record_states(self, builder: Builder) -> list[Recall]:
        """How to recall each state as it entered a trip."""
        changing = [
            state
            for state, first in zip(self.states, self.initial, strict=True)
            if self.controls
            and (sizes_of(state) != sizes_of(first) or state.shape is None or None in (sizes_of(state) or ()))
        ]
        listed = dict(zip(changing, self._list(builder, changing), strict=True)) if changing else {}

        def recall(state: ir.Value) -> Recall:
            op_type, record = ("SequenceAt", listed[state]) if state in listed else ("Gather", self._stack(state))
            return lambda trip: typed_like(trip.builder.op(op_type, record, trip), state)

        return [recall(state) for state in self.states]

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
