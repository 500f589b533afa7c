"""Walks tensors of any rank as blocks of rows and columns, and hands each block to a routine."""

import math
from collections.abc import Sequence
from typing import TypeVar

import numpy as np

from graphweld.kernels.arguments import Arguments, Function, Input, Integer, Output, Table
from graphweld.kernels.formulas.emit import WORDS_PER_POINTER
from graphweld.kernels.kernel import Call, Word, task_count
from graphweld.kernels.language import I64, Code, Pointer, Term
from graphweld.kernels.memory import CACHE_LINE, divide_up, round_up
from graphweld.kernels.store import Store
from graphweld.kernels.tensors import Shape, Tensor

# A size, and the stride that each pointer takes along it.
Axis = tuple[int, Shape]
Record = TypeVar("Record", bound=Arguments)
# A multiple of every vector width and of a cache line.
_GRAIN = 64


def batched_table(
    pointers: Sequence[tuple[Word, int, int]], scalars: Sequence[Word], outer: Sequence[Axis]
) -> list[Word]:
    """A table of pointers and scalars, with what `place_table` needs to move it along the outer axes."""
    table = [*(word for pointer in pointers for word in pointer), *scalars]
    axes = [word for size, strides in reversed(outer) for word in (size, *strides)]
    return [len(pointers), len(table), len(outer), *table, *axes]


def place_table(code: Code, batched: Pointer, index: Term, table: Pointer) -> None:
    """Write the table for the block at a flat `index` over the outer axes."""
    pointer_count, word_count, rank = batched[0], batched[1], batched[2]
    for word in code.range(word_count):
        table[word] = batched[word + 3]
    rest = code.variable(index)
    for number in code.range(rank):
        axis = batched + (3 + word_count + number * (pointer_count + 1))
        above, position = divmod(rest.get(), axis[0])
        rest.set(above)
        for pointer in code.range(pointer_count):
            table[pointer * WORDS_PER_POINTER] = table[pointer * WORDS_PER_POINTER] + position * axis[pointer + 1]


class Block(Arguments):
    """The parameters of a routine that a `Walker` calls. Only `apply_formula` as an epilogue has a `source`."""

    table: Input[np.int64]
    source: Input[np.float32]
    pitch: Integer
    first_row: Integer
    rows: Integer
    first_column: Integer
    columns: Integer
    scratch: Output[np.float32]


class Operand(Arguments):
    """A block's table has one for each tensor, and then the scalars."""

    start: Input
    row_stride: Integer
    column_stride: Integer

    def at(self, row: Term, column: Term | int = 0) -> Pointer:
        return self.start + (row * self.row_stride + self.column_stride * column)


def read_table(code: Code, block: Block, tensors: int, scalars: type[Record]) -> tuple[list[Operand], Record]:
    operands = [code.read(Operand, block.table + index * WORDS_PER_POINTER) for index in range(tensors)]
    return operands, code.read(scalars, block.table + tensors * WORDS_PER_POINTER)


class _Walk(Arguments):
    routine: Function
    table_bytes: Integer
    blocks: Integer
    block_step: Integer
    rows: Integer
    row_step: Integer
    row_parts: Integer
    columns: Integer
    column_step: Integer
    column_parts: Integer
    batched: Table


def walk_blocks(code: Code) -> None:
    walk, task, scratch = code.task(_Walk)
    table = (scratch + CACHE_LINE).of(I64)
    rest, column_part = divmod(task, walk.column_parts)
    block_part, row_part = divmod(rest, walk.row_parts)
    first, row, column = block_part * walk.block_step, row_part * walk.row_step, column_part * walk.column_step
    block = Block(
        table=table,
        source=None,
        pitch=0,
        first_row=row,
        rows=(walk.rows - row).at_most(walk.row_step),
        first_column=column,
        columns=(walk.columns - column).at_most(walk.column_step),
        scratch=table.plus_bytes(walk.table_bytes),
    )
    for index in code.range(first, (first + walk.block_step).at_most(walk.blocks)):
        place_table(code, walk.batched, index, table)
        failed = code.call(walk.routine, *block.words())
        with code.when(failed.differs(0)):
            code.leave(failed)


class Walker:
    """`routine` takes a `Block`. The call fails unless it returns 0."""

    def __init__(self, store: Store, routine: int) -> None:
        self._walk, self._routine, self._threads = store.routine(walk_blocks), routine, store.threads

    def call(
        self,
        tensors: Sequence[Tensor],
        axes: Sequence[Axis],
        *,
        outputs: int = 1,
        scalars: Sequence[Word] = (),
        cycles_per_element: float,
        whole_rows: bool = False,
        row_grain: int = 1,
        scratch: int = 0,
    ) -> Call:
        """The last two of `axes` are rows and columns, and the last `outputs` of the tensors are written."""
        single: Axis = (1, tuple([tensor.dtype.itemsize for tensor in tensors]))
        *outer, (rows, row_strides), (columns, column_strides) = [single] * (2 - len(axes)) + list(axes)
        blocks = math.prod([size for size, _ in outer])
        cycles = blocks * (40 + rows * (4 + columns * cycles_per_element))
        wanted = task_count(self._threads, cycles, blocks * rows * columns)
        block_step = divide_up(blocks, wanted)
        wanted = divide_up(wanted, blocks)
        row_step = round_up(divide_up(rows, wanted), row_grain)
        row_parts = divide_up(rows, row_step)
        column_step = columns if whole_rows else round_up(divide_up(columns, divide_up(wanted, row_parts)), _GRAIN)
        column_parts = divide_up(columns, column_step)
        table = batched_table(list(zip(tensors, row_strides, column_strides, strict=True)), scalars, outer)
        table_bytes = round_up(8 * len(table), CACHE_LINE)
        walk = _Walk(
            routine=self._routine,
            table_bytes=table_bytes,
            blocks=blocks,
            block_step=block_step,
            rows=rows,
            row_step=row_step,
            row_parts=row_parts,
            columns=columns,
            column_step=column_step,
            column_parts=column_parts,
            batched=table,
        )
        tasks, scratch = divide_up(blocks, block_step) * row_parts * column_parts, CACHE_LINE + table_bytes + scratch
        return walk.call(self._walk, cycles=cycles, tasks=tasks, scratch=scratch, writes=tensors[-outputs:])
