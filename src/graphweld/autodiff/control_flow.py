"""The gradients of If, Loop and Scan. Each is control flow again, whose body computes the forward body anew."""

from collections.abc import Callable, Iterable, Mapping, Sequence, Set

import numpy as np
import onnx_ir as ir

from graphweld.autodiff.bodies import body_of
from graphweld.autodiff.loops import Loop, Stack
from graphweld.autodiff.varying import is_float
from graphweld.graph.annotations import typed_like
from graphweld.graph.building import Builder
from graphweld.graph.copying import Copier
from graphweld.graph.dependence import is_pure
from graphweld.graph.plain import opset_of
from graphweld.graph.queries import bodies_of, captured_values, constant_of, describe, input_at, is_op
from graphweld.operators.gradients import NoGradient
from graphweld.operators.terms import Term

Seeds = Iterable[tuple[ir.Value, Term]]
# From nodes and the gradients of some of their results, to the gradients of the sources.
Backpropagate = Callable[[Builder, Sequence[ir.Node], Seeds, Sequence[ir.Value]], list[Term]]

_END = np.iinfo(np.int64).max


class ControlFlow:
    """`varying` also has the values within the node's bodies."""

    def __init__(self, builder: Builder, node: ir.Node, varying: Set[ir.Value], backpropagate: Backpropagate) -> None:
        self._builder, self._node, self._varying, self._backpropagate = builder, node, varying, backpropagate
        self._captured = captured_values(node)
        self._shared = [value for value in self._captured if value in varying]

    def gradients(self, arrived: Sequence[Term | None]) -> list[tuple[ir.Value, Term]]:
        """From the gradient of each output, to those of the inputs and captured values."""
        for body in bodies_of(self._node):
            for inner in body.all_nodes():
                inner.version = opset_of(inner)  # for its copy, which is in no graph at first
                if not bodies_of(inner) and not is_pure(inner) and not _never_drops(inner):
                    raise NoGradient(f"{describe(inner)} in its body may give other numbers on the way back")
            for value in (*body.inputs, *body.outputs, *self._shared):
                if value in self._varying and not is_float(value):
                    raise NoGradient(f"{value.name!r} is not a float tensor")
        return self._through_if(arrived) if self._node.op_type == "If" else self._through_loop(arrived)

    def _through_if(self, arrived: Sequence[Term | None]) -> list[tuple[ir.Value, Term]]:
        branches = {}
        for name in ("then_branch", "else_branch"):
            inner, branch = Builder(self._node), self._node.attributes[name].as_graph()
            seeds = [(value, seed.value) for value, seed in zip(branch.outputs, arrived, strict=True) if seed]
            results = self._replay(inner, branch, {}, seeds, self._shared)
            branches[name] = body_of(inner, f"{self._node.name}/grad/{name}", [], results)
        outputs = self._builder.ops("If", self._node.inputs, len(self._shared), name=None, **branches)
        return self._paired(self._shared, outputs)

    def _through_loop(self, arrived: Sequence[Term | None]) -> list[tuple[ir.Value, Term]]:
        """A Loop from the last trip to the first carries the states' gradients, and sums the captured values'."""
        loop, outer, inner = Loop.of(self._node), self._builder, Builder(self._node)
        trips, recalls = loop.count_trips(outer), loop.record_states(outer)
        step, going = (
            ir.Value(type=ir.TensorType(kind), shape=ir.Shape([])) for kind in (ir.DataType.INT64, ir.DataType.BOOL)
        )
        trip = inner.term((trips - 1).value) - inner.term(step)

        def row_of(stack: Stack, like: ir.Value) -> ir.Value:
            return typed_like(
                inner.op("Gather", stack.value, step if stack.is_reversed else trip, axis=stack.axis), like
            )

        bound = {state: recall(trip) for state, recall in zip(loop.states, recalls, strict=True)}
        bound |= {item: row_of(stack, item) for item, stack in zip(loop.items, loop.sequences, strict=True)}
        for control, value in zip(loop.controls, (trip.value, going), strict=False):
            bound[control] = inner.unsqueeze(value, range(len(control.shape or ())))

        moving = [index for index, state in enumerate(loop.states) if state in self._varying]
        scanned = [index for index, item in enumerate(loop.items) if item in self._varying]
        carried = [typed_like(ir.Value(), loop.updated[index]) for index in moving]
        sums = [typed_like(ir.Value(), value) for value in self._shared]
        seeds = [(loop.updated[index], value) for index, value in zip(moving, carried, strict=True)]
        for row, stack, seed in zip(loop.rows, loop.stacks, arrived[len(loop.states) :], strict=False):
            if seed is not None:
                seeds.append((row, row_of(stack._replace(value=seed.value), row)))
        sources = [*(loop.states[index] for index in moving), *self._shared, *(loop.items[index] for index in scanned)]
        results = self._replay(inner, loop.body, bound, seeds, sources)
        for index, total in enumerate(sums, len(moving)):
            results[index] = typed_like(inner.op("Add", total, results[index]), total)
        body = body_of(inner, f"{self._node.name}/grad", [step, going, *carried, *sums], [going, *results])

        lasts = [arrived[index] or outer.term(self._node.outputs[index]).full(0) for index in moving]
        zeros = [outer.term(value).full(0) for value in self._shared]
        outputs = outer.ops("Loop", [trips, np.array(True), *lasts, *zeros], len(results), body=body)
        count, sequences = len(lasts) + len(zeros), [loop.sequences[index] for index in scanned]
        restacked = [self._restacked(rows, stack) for rows, stack in zip(outputs[count:], sequences, strict=True)]
        targets = [*(loop.initial[index] for index in moving), *self._shared, *(stack.value for stack in sequences)]
        return self._paired(targets, [*outputs[:count], *restacked])

    def _replay(
        self,
        inner: Builder,
        body: ir.Graph,
        bound: Mapping[ir.Value, ir.Value],
        seeds: Sequence[tuple[ir.Value, ir.Value]],
        sources: Sequence[ir.Value],
    ) -> list[ir.Value]:
        """Copy the body with these values for its inputs, and add its gradients."""
        copier = Copier({**{value: value for value in self._captured}, **bound})
        nodes = copier.copy_nodes(body)
        inner.nodes += nodes
        copied = [(copy, inner.term(seed)) for value, seed in seeds if (copy := copier.copy_value(value))]
        gradients = self._backpropagate(inner, nodes, copied, [bound.get(value, value) for value in sources])
        pairs = zip(gradients, sources, strict=True)
        return [typed_like(gradient.apply("Identity").value, source) for gradient, source in pairs]

    def _restacked(self, rows: ir.Value, like: Stack) -> ir.Value:
        """Rows that were stacked from the last trip to the first, in the order and shape of a sequence."""
        stacked, sequence = self._builder.term(rows), self._builder.term(like.value)
        if not like.is_reversed:
            stacked = stacked.apply("Slice", [-1], [-_END], [0], [-1])
        order = list(range(1, sequence.rank))
        order.insert(like.axis % sequence.rank, 0)
        return stacked.transpose(*order).reshape(sequence.shape()).value

    def _paired(self, values: Sequence[ir.Value], gradients: Sequence[ir.Value]) -> list[tuple[ir.Value, Term]]:
        pairs = zip(values, gradients, strict=True)
        return [(value, self._builder.term(typed_like(gradient, value))) for value, gradient in pairs]


def _never_drops(node: ir.Node) -> bool:
    training = input_at(node, 2)
    return is_op(node, "Dropout") and (
        training is None or ((flag := constant_of(training)) is not None and not flag.any())
    )
