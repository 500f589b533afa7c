"""The gradients of If, Loop and Scan. Each is control flow again, whose body recomputes most of the forward one."""

from collections.abc import Callable, Iterable, Sequence, Set

import numpy as np
import onnx_ir as ir

from graphweld.autodiff.bodies import body_of, draws_numbers, loop_controls, prune
from graphweld.autodiff.hoisting import lay_out_weights, total_from_stacks
from graphweld.autodiff.loops import Loop, Stack
from graphweld.autodiff.sequences import filled, summed
from graphweld.autodiff.varying import holds_floats
from graphweld.graph.annotations import sizes_of, typed_like
from graphweld.graph.building import Builder
from graphweld.graph.copying import Copier
from graphweld.graph.plain import opset_of
from graphweld.graph.queries import bodies_of, captured_values, describe, is_op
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
                if draws_numbers(inner) and (self._node.op_type == "If" or inner.graph is not body):
                    raise NoGradient(f"{describe(inner)} in its body may give other numbers on the way back")
            for value in (*body.inputs, *body.outputs, *self._shared):
                if value in self._varying and not holds_floats(value):
                    raise NoGradient(f"{value.name!r} is not a float tensor")
        return self._through_if(arrived) if self._node.op_type == "If" else self._through_loop(arrived)

    def _through_if(self, arrived: Sequence[Term | None]) -> list[tuple[ir.Value, Term]]:
        branches = {}
        for name in ("then_branch", "else_branch"):
            inner, branch = Builder(self._node), self._node.attributes[name].as_graph()
            seeds = [(value, seed.value) for value, seed in zip(branch.outputs, arrived, strict=True) if seed]
            results = self._replay(inner, branch, self._copier(), seeds, self._shared)
            prune(inner, results)
            branches[name] = body_of(inner, f"{self._node.name}/grad/{name}", [], results)
        outputs = self._builder.ops("If", self._node.inputs, len(self._shared), name=None, **branches)
        return self._paired(self._shared, outputs)

    def _through_loop(self, arrived: Sequence[Term | None]) -> list[tuple[ir.Value, Term]]:
        """A Loop from the last trip to the first carries the states' gradients, and sums the captured values'."""
        loop, outer, inner, copier = Loop.of(self._node), self._builder, Builder(self._node), self._copier()
        trips, kept, (step, going) = loop.count_trips(outer), _worth_keeping(loop), loop_controls()
        # These nodes come first in the body, but what they must recall is known last.
        opening = Builder(self._node)
        trip = opening.term((trips - 1).value) - opening.term(step)

        def row_of(stack: Stack, like: ir.Value) -> ir.Value:
            index = step if stack.is_reversed else trip
            return typed_like(opening.op("Gather", stack.value, index, axis=stack.axis), like)

        copier.values |= {item: row_of(stack, item) for item, stack in zip(loop.items, loop.sequences, strict=True)}
        for control, value in zip(loop.controls, (trip.value, going), strict=False):
            copier.values[control] = opening.unsqueeze(value, range(len(control.shape or ())))

        moving = [index for index, state in enumerate(loop.states) if state in self._varying]
        scanned = [index for index, item in enumerate(loop.items) if item in self._varying]
        carried = [typed_like(ir.Value(), loop.updated[index]) for index in moving]
        seeds = [(loop.updated[index], value) for index, value in zip(moving, carried, strict=True)]
        for row, stack, seed in zip(loop.rows, loop.stacks, arrived[len(loop.states) :], strict=False):
            if seed is not None:
                seeds.append((row, row_of(stack._replace(value=seed.value), row)))
        sources = [*(loop.states[index] for index in moving), *(loop.items[index] for index in scanned)]
        gradients = self._replay(inner, loop.body, copier, seeds, [*sources, *self._shared])
        results, items = gradients[: len(moving)], gradients[len(moving) : len(sources)]
        rows = list(dict.fromkeys(items))

        hoisted, sums = {}, {}
        for value, gradient in zip(self._shared, gradients[len(sources) :], strict=True):
            operands: list[ir.Value] = []
            if total := total_from_stacks(gradient, loop.can_stack, operands):
                hoisted[value] = total
                rows += [operand for operand in dict.fromkeys(operands) if operand not in rows]
            else:
                sums[value] = typed_like(ir.Value(), value)
                results.append(typed_like(summed(map(inner.term, (sums[value], gradient))).value, value))
        # Through Identity nodes, the outputs follow when a value is replaced.
        ends = [typed_like(inner.op("Identity", value), value) for value in (*results, *rows)]
        copies = {copy: value for value in (*loop.states, *kept) if (copy := copier.values.get(value))}
        lay_out_weights(inner, outer, self._captured, copies)
        needed = prune(inner, ends, copies)
        copies = {copy: value for copy, value in copies.items() if copy in needed}
        for copy, recall in zip(copies, loop.record(outer, list(copies.values())), strict=True):
            copy.replace_all_uses_with(recall(trip))
        inner.nodes[:0] = opening.nodes
        body = body_of(inner, f"{self._node.name}/grad", [step, going, *carried, *sums.values()], [going, *ends])

        lasts = [arrived[index] or filled(outer.term(self._node.outputs[index]), 0) for index in moving]
        zeros = [filled(outer.term(value), 0) for value in sums]
        outputs = outer.ops("Loop", [trips, np.array(True), *lasts, *zeros], len(ends), body=body)
        stacks = dict(zip(rows, map(outer.term, outputs[len(results) :]), strict=True))
        found = list(zip([*(loop.initial[index] for index in moving), *sums], outputs, strict=False))
        for index, row in zip(scanned, items, strict=True):
            found.append((loop.sequences[index].value, self._restacked(stacks[row], loop.sequences[index])))
        found += [(value, total(stacks.__getitem__).value) for value, total in hoisted.items()]
        return self._paired(*zip(*found, strict=True))

    def _copier(self) -> Copier:
        return Copier({value: value for value in self._captured})

    def _replay(
        self,
        inner: Builder,
        body: ir.Graph,
        copier: Copier,
        seeds: Sequence[tuple[ir.Value, ir.Value]],
        sources: Sequence[ir.Value],
    ) -> list[ir.Value]:
        """Copy the body, and add its gradients."""
        nodes = copier.copy_nodes(body)
        inner.nodes += nodes
        copied = [(copy, inner.term(seed)) for value, seed in seeds if (copy := copier.copy_value(value))]
        gradients = self._backpropagate(inner, nodes, copied, [copier.copy_value(value) or value for value in sources])
        pairs = zip(gradients, sources, strict=True)
        return [_typed(gradient, source) for gradient, source in pairs]

    def _restacked(self, stacked: Term, like: Stack) -> ir.Value:
        """Rows that were stacked from the last trip to the first, in the order and shape of a sequence."""
        sequence = self._builder.term(like.value)
        if not like.is_reversed:
            stacked = stacked.apply("Slice", [-1], [-_END], [0], [-1])
        order = list(range(1, sequence.rank))
        order.insert(like.axis % sequence.rank, 0)
        return stacked.transpose(*order).reshape(sequence.shape()).value

    def _paired(self, values: Sequence[ir.Value], gradients: Sequence[ir.Value]) -> list[tuple[ir.Value, Term]]:
        pairs = zip(values, gradients, strict=True)
        return [(value, self._builder.term(typed_like(gradient, value))) for value, gradient in pairs]


def _typed(gradient: Term, source: ir.Value) -> ir.Value:
    """A gradient that needs no new annotation stays itself, so that it is stacked only once."""
    is_known = gradient.value.type == source.type and sizes_of(gradient.value) == sizes_of(source)
    return gradient.value if is_known else typed_like(gradient.apply("Identity").value, source)


def _worth_keeping(loop: Loop) -> list[ir.Value]:
    """What costs more to compute again than to store, and what would come out differently."""
    kept: list[ir.Value] = []
    for node in loop.body:
        if draws_numbers(node):
            if is_op(node, "Dropout"):
                expose_mask(node)
            if not all(map(loop.can_stack, node.outputs)):
                raise NoGradient(f"{describe(node)} in its body draws random numbers of a shape that may change")
            kept += node.outputs
        elif is_op(node, "MatMul", "Gemm", "Conv", "ConvTranspose") and loop.can_stack(node.outputs[0]):
            kept += node.outputs
    return kept


def expose_mask(dropout: ir.Node) -> None:
    """The gradient must drop the same elements as the run that it belongs to."""
    dropout.resize_outputs(2)
    result, mask = dropout.outputs
    typed_like(mask, result, ir.DataType.BOOL).name = mask.name or f"{dropout.name}/mask"
