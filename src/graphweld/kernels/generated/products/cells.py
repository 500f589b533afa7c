"""The code of a recurrence: each task takes a few sequences, in one direction, through all their steps."""

from collections.abc import Callable
from typing import Any, NamedTuple

from graphweld.kernels.generated.formulas.operations import OPERATIONS
from graphweld.kernels.generated.language import F32, I32, I64, Code, Pointer, Term
from graphweld.kernels.generated.products.tiles import TILE_ROWS, WORD, Tile
from graphweld.kernels.generated.products.weights import Panels
from graphweld.kernels.memory import CACHE_LINE


class Cell(NamedTuple):
    kind: str
    activations: tuple[str, ...]
    clip: float | None
    has_peepholes: bool
    resets_last: bool  # a GRU's `linear_before_reset`
    is_coupled: bool  # an LSTM's `input_forget`


class Recurrence(NamedTuple):
    """Followed by four tile routines, and by a `Matrix` for the gates and one for a GRU's candidate.

    All tensors are dense. An optional one that is not there is 0.
    """

    steps: Any
    batch: Any
    size: Any
    directions: Any
    is_reversed: Any  # of the first direction
    block_rows: Any
    blocks: Any
    projected: Any  # steps, batch, directions, gates: the input's share of the gates, with the biases
    lengths: Any
    first_hidden: Any  # this and the next three: directions, batch, size
    first_cell: Any
    last_hidden: Any
    last_cell: Any
    outputs: Any  # steps, batch, directions, size
    extras: Any  # directions, 3 * size: an LSTM's peepholes, or a GRU's recurrent biases
    pitch: Any  # of a row of states in the scratch. A row of sums has four times as much


class Matrix(NamedTuple):
    values: Any
    direction_stride: Any
    panels: Any
    narrow: Any
    wide: Any


GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


def scratch_bytes(pitch: int) -> int:
    return CACHE_LINE + TILE_ROWS * pitch * 8


def recur(code: Code, cell: Cell) -> None:
    arguments, task, scratch = code.parameters(3)
    job, routines, lanes = (
        code.read(Recurrence, arguments),
        Pointer.at(arguments, I64) + len(Recurrence._fields),
        code.lanes,
    )
    gate_weights, candidate_weights = (
        code.read(Matrix, (routines + 4 + at * len(Matrix._fields)).address) for at in (0, 1)
    )
    direction, block = divmod(task, job.blocks)
    first, size = block * job.block_rows, job.size
    rows = (job.batch - first).at_most(job.block_rows)
    hidden, memory, recalled, sums = (scratch + CACHE_LINE + at * TILE_ROWS * job.pitch for at in range(4))
    zeros, extras = code.zeros(4), Pointer.at(job.extras, F32) + direction * 3 * size

    def state(start: Term, row: Term, scale: int = 1) -> Pointer:
        return Pointer.at(start + row * job.pitch * scale, F32)

    def end_state(start: Term, row: Term) -> Pointer:
        return Pointer.at(start, F32) + (direction * job.batch + first + row) * size

    def length_of(row: Term) -> Term:
        length = code.variable(job.steps)
        with code.when(job.lengths.differs(0)):
            length.set(Pointer.at(job.lengths, I32)[first + row].to(I64))
        return length.get()

    def multiply(left: Term, matrix: Matrix, out: Term, out_pitch: Term) -> None:
        for panel in code.range(matrix.panels):
            column, vectors = Panels(*matrix[2:]).at(code, panel)
            right = matrix.values + direction * matrix.direction_stride + column * size * WORD
            tile = Tile(rows, left, job.pitch, right, size, zeros, 0, out + column * WORD, out_pitch, 0, right, 0)
            code.call(routines[vectors - 1], *tile)

    for row in code.range(rows):
        with code.when((length_of(row) < 0) | (length_of(row) > job.steps)):
            code.leave(1)
        for at, mask in code.vectors(size):
            for given, start in ((job.first_hidden, hidden), (job.first_cell, memory)):
                (state(start, row) + at).store(code.vector(0.0))
                with code.when(given.differs(0) & (length_of(row) > 0)):
                    (state(start, row) + at).store((end_state(given, row) + at).load(lanes, mask))

    for step in code.range(job.steps):
        time = (direction + job.is_reversed).equals(0).select(step, job.steps - 1 - step)

        def each_vector(body: Callable[..., Term | None], time: Term = time) -> None:
            """`body` gives the new hidden state, or None in a pass that only prepares for it."""
            for row in code.range(rows):
                place, is_live = (time * job.batch + first + row) * job.directions + direction, time < length_of(row)
                for at in code.range(0, size, lanes):
                    mask = code.lanes_below(size - at)
                    inputs = Pointer.at(job.projected, F32) + (place * GATES[cell.kind] * size + at)
                    vectors = _Vectors(code, cell, size, mask, is_live, inputs, state(sums, row, 4) + at, extras + at)
                    new = body(vectors, state(hidden, row) + at, state(memory, row) + at, state(recalled, row) + at)
                    if new is not None:
                        vectors.update(state(hidden, row) + at, new)
                        (Pointer.at(job.outputs, F32) + (place * size + at)).store(is_live.select(new, 0.0), mask)

        multiply(hidden, gate_weights, sums, job.pitch * 4)
        if cell.kind == "GRU":
            if not cell.resets_last:
                each_vector(_Vectors.reset)
            multiply(hidden if cell.resets_last else memory, candidate_weights, recalled, job.pitch)
        each_vector(getattr(_Vectors, cell.kind.lower()))

    for row in code.range(rows):
        for at, mask in code.vectors(size):
            for wanted, start in ((job.last_hidden, hidden), (job.last_cell, memory)):
                (end_state(wanted, row) + at).store((state(start, row) + at).load(lanes), mask)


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
