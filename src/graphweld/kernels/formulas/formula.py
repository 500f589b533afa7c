"""An expression together with the values that it reads and writes."""

import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from graphweld.kernels.formulas.expression import Expression
from graphweld.kernels.kernel import Planner, Word
from graphweld.kernels.nodes import Value
from graphweld.kernels.tensors import Shape, Tensor, broadcast_shapes, merge_axes


def float_word(number: float) -> int:
    """A float32 in the low half of a word."""
    return int(struct.unpack("<I", np.float32(number).tobytes())[0])


@dataclass(frozen=True, eq=False)
class Formula:
    """`ranks` has, for each output, the highest rank among the one-element constants that it reads."""

    expression: Expression
    operands: tuple[Value | Tensor, ...]
    scalars: tuple[int, ...]
    outputs: tuple[Value, ...]
    dtypes: tuple[np.dtype, ...]
    ranks: tuple[int, ...]

    def tensors(self, planner: Planner) -> list[Tensor]:
        return [planner.tensor(operand) if isinstance(operand, Value) else operand for operand in self.operands]

    def shape(self, tensors: Sequence[Tensor], *others: Shape) -> Shape:
        return broadcast_shapes(*others, *(tensor.shape for tensor in tensors), (1,) * max(self.ranks))

    def table(self, pointers: Sequence[tuple[Tensor, int, int]]) -> list[Word]:
        """From each operand and then each output, with its row stride and column stride."""
        return [*(word for pointer in pointers for word in pointer), *self.scalars]

    def epilogue(self, planner: Planner, shape: Shape, order: Sequence[int]) -> tuple[list[Word], Tensor]:
        """Allocate the output of a kernel whose result has `shape`, and make the table for it.

        Columns are the last axis of `order`, and rows run over the others.
        """
        if self.ranks[0] > len(shape):
            raise ValueError("the epilogue adds axes to the result")
        output = planner.allocate_result(self.outputs[0], shape, self.dtypes[0], order)
        flatten = _flattener(planner, shape, order)
        pointers = [flatten(tensor) for tensor in self.tensors(planner)]
        size = output.dtype.itemsize
        pitch = output.strides[order[-2]] if len(shape) > 1 else shape[0] * size
        return self.table([*pointers, (output, pitch, size)]), output


def _flattener(planner: Planner, shape: Shape, order: Sequence[int]) -> Callable[[Tensor], tuple[Tensor, int, int]]:
    def flatten(tensor: Tensor) -> tuple[Tensor, int, int]:
        size, columns, behind = tensor.dtype.itemsize, shape[order[-1]], len(shape) - order[-1]
        if len(tensor.shape) == behind and tensor.shape[0] == tensor.size == columns and tensor.strides[0] == size:
            return tensor, 0, size  # a bias
        full = tensor.broadcast(shape)
        rows = merge_axes([shape[axis] for axis in order[:-1]], [[full.strides[axis] for axis in order[:-1]]])
        step = full.strides[order[-1]] if columns > 1 else size
        repeats = step == 0 and (len(tensor.shape) < behind or tensor.shape[-behind] == 1)
        if len(rows) <= 1 and (step == size or repeats):
            return tensor, rows[0][1][0] if rows else 0, step
        return planner.arranged(full, order), columns * size, size

    return flatten
