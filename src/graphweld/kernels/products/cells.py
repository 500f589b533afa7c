"""The code of a recurrence: each task takes a few sequences, in one direction, through all their steps."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from graphweld.kernels.arguments import Arguments, Input, Integer, Output, Table
from graphweld.kernels.formulas.operations import OPERATIONS
from graphweld.kernels.language import F32, I64, Code, Pointer, Term
from graphweld.kernels.memory import CACHE_LINE
from graphweld.kernels.products.panels import panel_at
from graphweld.kernels.products.tiles import TILE_ROWS, WORD, plain_tile


class Cell(NamedTuple):
    kind: str
    activations: tuple[str, ...]
    clip: float | None
    has_peepholes: bool
    resets_last: bool  # a GRU's `linear_before_reset`
    is_coupled: bool  # an LSTM's `input_forget`


class Recurrence(Arguments):
    """All tensors are dense."""

    steps: Integer
    batch: Integer
    size: Integer
    directions: Integer
    is_reversed: Integer  # of the first direction
    block_rows: Integer
    blocks: Integer
    projected: Input[np.float32]  # steps, batch, directions, gates: the input's share of the gates, with the biases
    lengths: Input[np.int32]
    first_hidden: Input[np.float32]  # this and the next three: directions, batch, size
    first_cell: Input[np.float32]
    last_hidden: Output[np.float32]
    last_cell: Output[np.float32]
    outputs: Output[np.float32]  # steps, batch, directions, size
    extras: Input[np.float32]  # directions, 3 * size: an LSTM's peepholes, or a GRU's recurrent biases
    pitch: Integer  # of a row of states in the scratch. A row of sums has four times as much
    tiles: Table  # a routine for each width
    gates: Table  # a `Matrix`
    candidate: Table  # a GRU's second `Matrix`


class Matrix(Arguments):
    values: Input
    direction_stride: Integer
    panels: Integer
    narrow: Integer
    wide: Integer


GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


def scratch_bytes(pitch: int) -> int:
    return CACHE_LINE + TILE_ROWS * pitch * 8


def recur(code: Code, cell: Cell) -> None:
    task = _Task(code, cell)
    task.load_states()
    for step in code.range(task.job.steps):
        task.take_step(step)
    task.store_states()


class _Task:
    """Emits one task. The states and sums of its sequences live in the scratch, a row for each."""

    def __init__(self, code: Code, cell: Cell) -> None:
        self.code, self.cell = code, cell
        job, number, scratch = code.task(Recurrence)
        self.job = job
        self.direction, block = divmod(number, job.blocks)
        self.first = block * job.block_rows
        self.rows = (job.batch - self.first).at_most(job.block_rows)
        self.hidden, self.memory, self.recalled, self.sums = (
            scratch.address + CACHE_LINE + at * TILE_ROWS * job.pitch for at in range(4)
        )
        self.zeros, self.extras = code.zeros(4), job.extras + self.direction * 3 * job.size

    def load_states(self) -> None:
        """Also ends the task with a failure if a sequence's length is out of range."""
        code, job = self.code, self.job
        for row in code.range(self.rows):
            with code.when((self._length_of(row) < 0) | (self._length_of(row) > job.steps)):
                code.leave(1)
            for at, mask in code.vectors(job.size):
                for given, start in ((job.first_hidden, self.hidden), (job.first_cell, self.memory)):
                    (self._state(start, row) + at).store(code.vector(0.0))
                    with code.when(given.is_given & (self._length_of(row) > 0)):
                        (self._state(start, row) + at).store((self._end_state(given, row) + at).load(code.lanes, mask))

    def take_step(self, step: Term) -> None:
        job, cell = self.job, self.cell
        time = (self.direction + job.is_reversed).equals(0).select(step, job.steps - 1 - step)
        self._multiply(self.hidden, job.gates, self.sums, job.pitch * 4)
        if cell.kind == "GRU":
            if not cell.resets_last:
                self._each_vector(_Vectors.reset, time)
            left = self.hidden if cell.resets_last else self.memory
            self._multiply(left, job.candidate, self.recalled, job.pitch)
        self._each_vector(getattr(_Vectors, cell.kind.lower()), time)

    def store_states(self) -> None:
        code, job = self.code, self.job
        for row in code.range(self.rows):
            for at, mask in code.vectors(job.size):
                for wanted, start in ((job.last_hidden, self.hidden), (job.last_cell, self.memory)):
                    (self._end_state(wanted, row) + at).store((self._state(start, row) + at).load(code.lanes), mask)

    def _each_vector(self, body: Callable[..., Term | None], time: Term) -> None:
        """`body` gives the new hidden state, or None in a pass that only prepares for it."""
        code, job, size = self.code, self.job, self.job.size
        for row in code.range(self.rows):
            place = (time * job.batch + self.first + row) * job.directions + self.direction
            is_live = time < self._length_of(row)
            for at in code.range(0, size, code.lanes):
                mask = code.lanes_below(size - at)
                inputs = job.projected + (place * GATES[self.cell.kind] * size + at)
                sums = self._state(self.sums, row, 4) + at
                vectors = _Vectors(code, self.cell, size, mask, is_live, inputs, sums, self.extras + at)
                states = [self._state(start, row) + at for start in (self.hidden, self.memory, self.recalled)]
                new = body(vectors, *states)
                if new is not None:
                    vectors.update(self._state(self.hidden, row) + at, new)
                    (job.outputs + (place * size + at)).store(is_live.select(new, 0.0), mask)

    def _multiply(self, left: Term, record: Pointer, out: Term, out_pitch: Term) -> None:
        code, job, matrix = self.code, self.job, self.code.read(Matrix, record)
        for panel in code.range(matrix.panels):
            column, vectors = panel_at(code, panel, matrix.narrow, matrix.wide)
            right = matrix.values.address + self.direction * matrix.direction_stride + column * job.size * WORD
            target = out + column * WORD
            tile = plain_tile(self.rows, left, job.pitch, right, job.size, self.zeros, target, out_pitch)
            code.call(job.tiles[vectors - 1], *tile)

    def _state(self, start: Term, row: Term, scale: int = 1) -> Pointer:
        return Pointer.at(start + row * self.job.pitch * scale, F32)

    def _end_state(self, start: Pointer, row: Term) -> Pointer:
        """A row of a tensor of first or last states."""
        return start + (self.direction * self.job.batch + self.first + row) * self.job.size

    def _length_of(self, row: Term) -> Term:
        length = self.code.variable(self.job.steps)
        with self.code.when(self.job.lengths.is_given):
            length.set(self.job.lengths[self.first + row].to(I64))
        return length.get()


class _Vectors:
    """The arithmetic of a cell on one vector of its units. Each pass takes the hidden, memory and recalled states."""

    def __init__(
        self,
        code: Code,
        cell: Cell,
        size: Term,
        mask: Term,
        is_live: Term,
        inputs: Pointer,
        sums: Pointer,
        extras: Pointer,
    ) -> None:
        self.code, self.cell, self.size, self.mask, self.is_live = code, cell, size, mask, is_live
        self.inputs, self.sums, self.extras = inputs, sums, extras

    def read(self, start: Pointer, gate: int = 0) -> Term:
        return (start + self.size * gate).load(self.code.lanes, self.mask)

    def update(self, state: Pointer, new: Term) -> None:
        state.store(self.is_live.select(new, self.read(state)))

    def activate(self, which: int, x: Term, clipped: bool = True) -> Term:
        if clipped and self.cell.clip is not None:
            x = x.at_least(-self.cell.clip).at_most(self.cell.clip)
        return OPERATIONS[self.cell.activations[which]](self.code, x)

    def total(self, gate: int) -> Term:
        return self.read(self.inputs, gate) + self.read(self.sums, gate)

    def rnn(self, *_: Pointer) -> Term:
        return self.activate(0, self.total(0))

    def reset(self, hidden: Pointer, memory: Pointer, _: Pointer) -> None:
        memory.store(self.activate(0, self.total(1)) * self.read(hidden))

    def gru(self, hidden: Pointer, _: Pointer, recalled: Pointer) -> Term:
        past = self.read(recalled) + self.read(self.extras, 2)
        if self.cell.resets_last:
            past = past * self.activate(0, self.total(1))
        new = self.activate(1, self.read(self.inputs, 2) + past)
        return new + self.activate(0, self.total(0)) * (self.read(hidden) - new)

    def lstm(self, _: Pointer, memory: Pointer, __: Pointer) -> Term:
        def gate(index: int, seen: Term) -> Term:
            total = self.total(index)
            return self.activate(0, total + self.read(self.extras, index) * seen if self.cell.has_peepholes else total)

        old = self.read(memory)
        admit = gate(0, old)
        new = (1.0 - admit if self.cell.is_coupled else gate(2, old)) * old + admit * self.activate(1, self.total(3))
        self.update(memory, new)
        return gate(1, new) * self.activate(2, new, clipped=False)
