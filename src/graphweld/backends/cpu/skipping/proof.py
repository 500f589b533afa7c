"""Proves that no output can see a token that is skipped.

Skipping leaves wrong but finite numbers at the skipped tokens. The proof follows where they are in each value. They may
vanish in three ways, and each says which tokens must not be skipped for that to be so: attention masks them, a product
with a mask zeroes them, or a fixed selection leaves them out.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import onnx_ir as ir

from graphweld.backends.cpu.common.operands import FLOAT, operand, scalar_of
from graphweld.backends.cpu.skipping.masks import Masking, Scores, masking_of
from graphweld.backends.cpu.skipping.places import Place, Shape, free_axes, relocate
from graphweld.backends.cpu.skipping.selections import Selection, selection_of
from graphweld.backends.cpu.skipping.tokens import Layout, Tokens
from graphweld.rules import RESHAPES, SHAPE_READERS, Dim, bodies_of, describe, is_op, producer_of, values_read

_FIRST_AXIS = Place(0)


class UnprovenError(Exception):
    """The message says who could see a skipped token."""


class Gate(NamedTuple):
    """Only the tokens along `axis` at which `value` is not zero get through, or with `inverted` the others."""

    value: ir.Value
    axis: int
    inverted: bool = False


@dataclass
class Proof:
    tokens: Tokens
    # The nodes to run on packed rows, in order, and whether their operands and their results are time-major.
    packed: dict[ir.Node, tuple[bool, bool]] = field(default_factory=dict)
    # The places along which a value is wrong at skipped tokens.
    wrong: dict[ir.Value, frozenset[Place]] = field(default_factory=dict)
    # Where the sequences are in each wrong or blind value, since each skips tokens of its own.
    batches: dict[ir.Value, Place] = field(default_factory=dict)
    # Each way of masking, with the rank of its scores, and the scores that it masks.
    maskings: dict[tuple[Masking, int], list[Scores]] = field(default_factory=dict)
    gates: dict[Gate, None] = field(default_factory=dict)
    selections: list[Selection] = field(default_factory=list)
    # What depends on a packed node, and so cannot help to decide which tokens to keep.
    downstream: set[ir.Value] = field(default_factory=set)
    # Weights of attention, which are zero at every skipped key.
    _blind: set[ir.Value] = field(default_factory=set)

    def visit(self, node: ir.Node) -> None:
        read = values_read(node)
        if self.downstream.isdisjoint(read) and not self.tokens.is_dense(node):
            return
        self.downstream.update(node.outputs)
        if is_op(node, *SHAPE_READERS):
            return
        if bodies_of(node) and not self.wrong.keys().isdisjoint(read):
            raise UnprovenError(f"{describe(node)} may read padded positions")
        removed = self._removed(node)
        operands = [(index, value) for index, value in enumerate(node.inputs) if value in self.batches]
        places = {
            self._move(node, index, place, self.tokens.length)
            for index, value in operands
            for place in self.wrong.get(value, ())
            if (index, place) not in removed
        }
        batches = {self._move_batch(node, index, self.batches[value]) for index, value in operands}
        if not removed and (layout := self._pack(node)):
            places.add(layout.tokens)
            batches.add(_FIRST_AXIS if self.tokens.batch == 1 else layout.batch)
        batch = batches.pop() if len(batches) == 1 else None
        if None in places or (batch is None and (places or (removed and len(operands) > 1))):
            raise UnprovenError(f"{describe(node)} mixes padded positions with the others")
        if batch is not None and self._keeps_zeros(node):
            self._blind.add(node.outputs[0])
        if batch is not None and (places or node.outputs[0] in self._blind):
            self.batches.update(dict.fromkeys(node.outputs, batch))
        if places:
            self.wrong.update(dict.fromkeys(node.outputs, frozenset(filter(None, places))))

    def _pack(self, node: ir.Node) -> Layout | None:
        """Take a dense layer, or a token-wise node that follows a packed one, and return the layout of its result."""
        if not self.tokens.is_dense(node) and not any(
            value and value.producer() in self.packed for value in node.inputs
        ):
            return None
        for time_major in (False, True):
            layouts = {value: self.tokens.layout(value, time_major) for value in node.inputs if value in self.wrong}
            # A shape alone may fit both orders.
            if all(layout and layout.tokens in self.wrong[value] for value, layout in layouts.items()):
                order = self.tokens.result_order(node, time_major)
                if order is not None:
                    self.packed[node] = time_major, order
                    return self.tokens.layout(node.outputs[0], order)
        return None

    def _shape(self, value: ir.Value | None) -> Shape:
        return self.tokens.shape(value)

    def _move_batch(self, node: ir.Node, index: int, place: Place) -> Place | None:
        return _FIRST_AXIS if self.tokens.batch == 1 else self._move(node, index, place, self.tokens.batch)

    def _move(self, node: ir.Node, index: int, place: Place, count: Dim) -> Place | None:
        before, after = self._shape(node.inputs[index]), self._shape(node.outputs[0])
        if is_op(node, *RESHAPES):
            return relocate(place, count, before, after) if index == 0 else None
        axis = free_axes(self.tokens.editor, node, index).get(place.axis)
        if axis is None or before[place.axis : place.axis + 1] != after[axis : axis + 1]:
            return None
        return Place(axis, place.outer)

    def _removed(self, node: ir.Node) -> set[tuple[int, Place]]:
        """The inputs and places whose wrong numbers do not reach the output. Notes what that relies on."""
        if is_op(node, "Softmax"):
            return self._masked(node)
        if is_op(node, "MatMul"):
            return self._weighted(node)
        if is_op(node, "Mul", "Where"):
            return self._gated(node)
        selection = selection_of(node)
        if selection is not None and self._is_wrong_along(node.inputs[0], selection.axis):
            self.selections.append(selection)
            return {(0, Place(selection.axis))}
        return set()

    def _is_wrong_along(self, value: ir.Value | None, axis: int) -> bool:
        """Whether this axis is the tokens and nothing else, and has wrong numbers."""
        return (
            value in self.wrong and Place(axis) in self.wrong[value] and self._shape(value)[axis] == self.tokens.length
        )

    def _masked(self, softmax: ir.Node) -> set[tuple[int, Place]]:
        scores = operand(softmax, 0)
        last = len(self._shape(scores)) - 1
        if not self._is_wrong_along(scores, last) or list(free_axes(self.tokens.editor, softmax, 0)) != list(
            range(last)
        ):
            return set()
        found = masking_of(softmax, self.downstream)
        if found is None or last < 2 or scores.dtype != FLOAT or self.batches[scores] != _FIRST_AXIS:
            raise UnprovenError(f"{describe(softmax)} has no mask that is known to hide padded keys")
        self.maskings.setdefault((found[0], last + 1), []).append(found[1])
        self._blind.add(softmax.outputs[0])
        return {(0, Place(last))}

    def _weighted(self, matmul: ir.Node) -> set[tuple[int, Place]]:
        weights, values = operand(matmul, 0), operand(matmul, 1)
        rank = len(self._shape(values))
        if not self._is_wrong_along(values, rank - 2):
            return set()
        if weights not in self._blind:
            shapes = self._shape(weights), self._shape(values)
            by_sequence = all(len(shape) == 3 and shape[0] == self.tokens.batch for shape in shapes)
            if weights in self.downstream or not by_sequence or self.batches[values] != _FIRST_AXIS:
                return set()
            self.gates[Gate(weights, 2)] = None
        return {(1, Place(rank - 2))}

    def _gated(self, node: ir.Node) -> set[tuple[int, Place]]:
        wrong = [(index, value) for index, value in enumerate(node.inputs) if value in self.wrong]
        if len(wrong) != 1:
            return set()
        ((index, value),) = wrong
        gate = operand(node, 0 if node.op_type == "Where" else 1 - index)
        if gate in self.downstream or not self._is_wrong_along(value, 1) or self.batches[value] != _FIRST_AXIS:
            return set()
        # Masks are widened and cast to float in either order, and neither changes which elements are zero.
        while (source := producer_of(gate, "Expand", "Cast")) and (source.op_type == "Expand" or gate.dtype == FLOAT):
            gate = operand(source, 0)
        rows = (self.tokens.batch, self.tokens.length)
        if self._shape(gate) != (*rows, 1) or any(self._shape(item)[:-1] != rows for item in (value, node.outputs[0])):
            return set()
        self.gates[Gate(gate, 1, inverted=index == 2)] = None
        return {(index, Place(1))}

    def _keeps_zeros(self, node: ir.Node) -> bool:
        blind = [value in self._blind for value in node.inputs]
        if not any(blind) or self._shape(node.outputs[0])[-1:] != (self.tokens.length,):
            return False
        if is_op(node, "Where"):
            return all(blind[index] or scalar_of(node.inputs[index]) == 0 for index in (1, 2))
        return is_op(node, "Cast", "Identity", "Mul", *RESHAPES)
