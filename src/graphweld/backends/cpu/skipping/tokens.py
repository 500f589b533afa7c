"""Which values have one row for each token of a batch, and which nodes compute each such row from that token alone."""

from dataclasses import dataclass
from typing import NamedTuple

import onnx_ir as ir

from graphweld.backends.cpu.common.operands import is_weight, order_of
from graphweld.backends.cpu.common.stored import is_block_product
from graphweld.backends.cpu.skipping.places import Place, Shape, free_axes, row_use
from graphweld.rules import RESHAPES, Dim, Editor, is_op


class Layout(NamedTuple):
    """Where the sequences are, and where the tokens of one sequence."""

    batch: Place
    tokens: Place


@dataclass(frozen=True)
class Tokens:
    """A batch of `batch` sequences of `length` tokens.

    Rows are [batch, length], or [length, batch] if `time_major` as in PyTorch's own attention, or either one flattened.
    """

    editor: Editor
    batch: Dim
    length: Dim

    def shape(self, value: ir.Value | None) -> Shape:
        return (self.editor.fact(value).shape or ()) if value else ()

    def layout(self, value: ir.Value | None, time_major: bool) -> Layout | None:
        """The layout of a value that has one row of a fixed width for each token, in this order."""
        *rows, width = self.shape(value) or (0,)
        outer, inner = (self.length, self.batch) if time_major else (self.batch, self.length)
        if not isinstance(width, int) or width == 0 or rows not in ([outer, inner], [outer * inner]):
            return None
        second = Place(1) if len(rows) == 2 else Place(0, outer)
        return Layout(second, Place(0)) if time_major else Layout(Place(0), second)

    def is_dense(self, node: ir.Node) -> bool:
        use = row_use(self.editor, node)
        weights = [value for index, value in enumerate(node.inputs) if index in use.whole]
        if not use.has_product or not (is_block_product(node) or any(len(self.shape(value)) == 2 for value in weights)):
            return False
        rows = next((value for index, value in enumerate(node.inputs) if index not in use.whole), None)
        return all(map(is_weight, weights)) and any(self.layout(rows, order) for order in (False, True))

    def result_order(self, node: ir.Node, time_major: bool) -> bool | None:
        """Whether the result is time-major, given the order of the operands. None unless the node is token-wise."""
        result = node.outputs[0]
        if is_op(node, "Transpose", *RESHAPES):
            swaps = node.op_type == "Transpose"
            same_rows = (
                order_of(node) == (1, 0, 2) if swaps else self.shape(node.inputs[0])[-1:] == self.shape(result)[-1:]
            )
            fits = self.layout(node.inputs[0], time_major) and self.layout(result, time_major != swaps)
            return time_major != swaps if same_rows and fits else None
        if is_op(node, "Expand", "Gather", "Slice", "Split") or not self.layout(result, time_major):
            return None
        fits_all = all(self._fits(node, index, time_major) for index, value in enumerate(node.inputs) if value)
        return time_major if fits_all else None

    def _fits(self, node: ir.Node, index: int, time_major: bool) -> bool:
        """Whether the operand has a row for each token, which reaches that token's result alone, or one row for all."""
        value = node.inputs[index]
        assert value is not None
        if index in (use := row_use(self.editor, node)).whole:
            return self.is_dense(node) or (is_weight(value) and not use.has_product)
        if self.layout(value, time_major):
            rank, result_rank = len(self.shape(value)), len(self.shape(node.outputs[0]))
            free = free_axes(self.editor, node, index)
            return rank == result_rank and all(free.get(axis) == axis for axis in range(rank - 1))
        shape = self.editor.fact(value).shape
        return shape is not None and all(size == 1 for size in shape[:-1])
