"""Proves that no output can see a token that is skipped.

Skipping leaves wrong but finite numbers at the skipped tokens. The proof follows where they are in each value. They may
vanish in three ways, and each says which tokens must not be skipped for that to be so: attention masks them, a product
with a mask zeroes them, or a fixed selection leaves them out.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import onnx_ir as ir

from graphweld.backends.cpu.common.operands import FLOAT, is_weight, operand, producer_of, scalar_of
from graphweld.backends.cpu.skipping.masks import Masking, masking_of
from graphweld.backends.cpu.skipping.places import RESHAPES, Place, free_axes, relocate
from graphweld.backends.cpu.skipping.selections import Selection, selection_of
from graphweld.graph.editing import Editor
from graphweld.graph.inference.facts import Shape
from graphweld.graph.inference.sizes import Dim
from graphweld.graph.queries import bodies_of, describe, is_op, values_read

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
    """Holds for a batch of `batch` sequences of `length` tokens. Every wrong value has the batch outermost."""

    editor: Editor
    batch: Dim
    length: Dim
    # The nodes to run on packed rows, in order.
    packed: dict[ir.Node, None] = field(default_factory=dict)
    wrong: dict[ir.Value, frozenset[Place]] = field(default_factory=dict)
    # Each way of masking, with the rank of its scores.
    maskings: dict[tuple[Masking, int], None] = field(default_factory=dict)
    gates: dict[Gate, None] = field(default_factory=dict)
    selections: list[Selection] = field(default_factory=list)
    # What depends on a packed node, and so cannot help to decide which tokens to keep.
    _downstream: set[ir.Value] = field(default_factory=set)
    # Weights of attention, which are zero at every skipped key.
    _blind: set[ir.Value] = field(default_factory=set)

    def visit(self, node: ir.Node) -> None:
        if self._is_dense(node) or not self._downstream.isdisjoint(values_read(node)):
            places = self._places_after(node)
            self._downstream.update(node.outputs)
            if places:
                self.wrong.update(dict.fromkeys(node.outputs, places))
            if self._keeps_zeros(node):
                self._blind.add(node.outputs[0])

    def token_place(self, value: ir.Value | None) -> Place | None:
        """Where the tokens are, in a value that has one row of a fixed width for each."""
        shape = self._shape(value)
        if shape and isinstance(shape[-1], int) and shape[-1] > 0:
            if shape[:-1] == (self.batch, self.length):
                return Place(1)
            if shape[:-1] == (self.batch * self.length,):
                return Place(0, self.batch)
        return None

    def _shape(self, value: ir.Value | None) -> Shape:
        return (value and self.editor.fact(value).shape) or ()

    def _places_after(self, node: ir.Node) -> frozenset[Place]:
        if bodies_of(node) and not self.wrong.keys().isdisjoint(values_read(node)):
            raise UnprovenError(f"{describe(node)} may read padded positions")
        if is_op(node, "Shape", "Size"):
            return frozenset()
        removed = self._removed(node)
        places = {
            self._carry(node, index, place)
            for index, value in enumerate(node.inputs)
            if value is not None
            for place in self.wrong.get(value, ())
            if (index, place) not in removed
        }
        if not removed and self._can_pack(node) and (tokens := self.token_place(node.outputs[0])):
            self.packed[node] = None
            places.add(tokens)
        return frozenset(places)

    def _carry(self, node: ir.Node, index: int, place: Place) -> Place:
        moved = self._move(node, index, place, self.length)
        if moved is None or not self._keeps_batch(node, index):
            raise UnprovenError(f"{describe(node)} mixes padded positions with the others")
        return moved

    def _keeps_batch(self, node: ir.Node, index: int) -> bool:
        return self.batch == 1 or self._move(node, index, _FIRST_AXIS, self.batch) == _FIRST_AXIS

    def _move(self, node: ir.Node, index: int, place: Place, count: Dim) -> Place | None:
        before, after = self._shape(node.inputs[index]), self._shape(node.outputs[0])
        if is_op(node, *RESHAPES):
            return relocate(place, count, before, after) if index == 0 else None
        axis = free_axes(self.editor, node, index).get(place.axis)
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
        return value in self.wrong and Place(axis) in self.wrong[value] and self._shape(value)[axis] == self.length

    def _masked(self, softmax: ir.Node) -> set[tuple[int, Place]]:
        scores = operand(softmax, 0)
        last = len(self._shape(scores)) - 1
        if not self._is_wrong_along(scores, last) or list(free_axes(self.editor, softmax, 0)) != list(range(last)):
            return set()
        masking = masking_of(softmax, self._downstream)
        if masking is None or last < 2 or self.editor.fact(scores).dtype != FLOAT:
            raise UnprovenError(f"{describe(softmax)} has no mask that is known to hide padded keys")
        self.maskings[masking, last + 1] = None
        self._blind.add(softmax.outputs[0])
        return {(0, Place(last))}

    def _weighted(self, matmul: ir.Node) -> set[tuple[int, Place]]:
        weights, values = operand(matmul, 0), operand(matmul, 1)
        rank = len(self._shape(values))
        if not self._is_wrong_along(values, rank - 2):
            return set()
        if not (len(self._shape(weights)) == rank > 2 and self._shape(weights)[0] == self._shape(values)[0]):
            return set()
        if weights not in self._downstream and rank == 3 and self._shape(weights)[0] == self.batch:
            self.gates[Gate(weights, 2)] = None
        elif weights not in self._blind:
            return set()
        return {(1, Place(rank - 2))}

    def _gated(self, node: ir.Node) -> set[tuple[int, Place]]:
        wrong = [index for index, value in enumerate(node.inputs) if value in self.wrong]
        if len(wrong) != 1 or (node.op_type == "Where" and wrong == [0]):
            return set()
        value, gate = node.inputs[wrong[0]], operand(node, 0 if node.op_type == "Where" else 1 - wrong[0])
        if gate in self._downstream or self.token_place(value) != Place(1) or len(self._shape(node.outputs[0])) != 3:
            return set()
        # Masks are widened and cast to float in either order, and neither changes which elements are zero.
        while (source := producer_of(gate, "Expand", "Cast")) and (source.op_type == "Expand" or gate.dtype == FLOAT):
            gate = operand(source, 0)
        if self._shape(gate) != (self.batch, self.length, 1):
            return set()
        self.gates[Gate(gate, 1, inverted=wrong == [2])] = None
        return {(wrong[0], Place(1))}

    def _keeps_zeros(self, node: ir.Node) -> bool:
        blind = [value in self._blind for value in node.inputs]
        if not any(blind) or self._shape(node.outputs[0]) != self._shape(node.inputs[blind.index(True)]):
            return False
        if is_op(node, "Where"):
            return all(blind[index] or scalar_of(node.inputs[index]) == 0 for index in (1, 2))
        return is_op(node, "Cast", "Identity", "Mul")

    def _is_dense(self, node: ir.Node) -> bool:
        return (
            is_op(node, "Gemm", "MatMul")
            and len(node.inputs) > 1
            and is_weight(node.inputs[1])
            and len(self._shape(node.inputs[1])) == 2
            and self.token_place(node.inputs[0]) is not None
        )

    def _can_pack(self, node: ir.Node) -> bool:
        """Whether the node is a dense layer, or follows a packed one, and computes each token's row from that alone."""
        follows = any(value is not None and value.producer() in self.packed for value in node.inputs)
        if not (follows or self._is_dense(node)) or is_op(node, "Expand", "Gather", "Slice", "Split"):
            return False
        if is_op(node, *RESHAPES):
            return self._shape(node.inputs[0])[-1:] == self._shape(node.outputs[0])[-1:]
        leading = range(len(self._shape(node.outputs[0])) - 1)
        for index, value in enumerate(node.inputs):
            if index == 1 and is_op(node, "Gemm", "MatMul"):
                if not self._is_dense(node):
                    return False
            elif self.token_place(value) is not None:
                rows = range(len(self._shape(value)) - 1)
                free = free_axes(self.editor, node, index)
                if [free.get(axis) for axis in rows] != list(leading[-len(rows) :]):
                    return False
            elif value is not None and not self._is_one_row(value):
                return False
        return True

    def _is_one_row(self, value: ir.Value) -> bool:
        shape = self.editor.fact(value).shape
        return shape is not None and all(size == 1 for size in shape[:-1])
