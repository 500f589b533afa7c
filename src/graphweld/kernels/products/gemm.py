"""The general product: a task packs a block of rows, multiplies it by some panels, and applies the epilogue."""

from typing import Any, NamedTuple

from graphweld.kernels.language import F32, I8, I32, I64, Code, Pointer, Term, Variable
from graphweld.kernels.memory import CACHE_LINE
from graphweld.kernels.products.rows import Rows
from graphweld.kernels.products.tiles import (
    INT8,
    PAIRED,
    TILE_ROWS,
    WORD,
    Arithmetic,
    Tile,
    prefetch_step,
    tiles_of,
)
from graphweld.kernels.products.weights import Panels


class Product(NamedTuple):
    """Followed by four tile routines, four plain ones for `PAIRED` to fall back on, and then `Rows`."""

    batches: Any  # the address of a `Batch` for each matrix
    rows: Any
    block_rows: Any
    blocks: Any
    parts: Any  # how many tasks share a block's panels
    columns: Any
    panels: Any
    narrow: Any
    wide: Any
    words: Any
    chunk_words: Any
    pack: Any  # 0 if the rows can be read where they are
    packed_pitch: Any
    right: Any
    starts: Any
    copy: Any  # 0 if the right side is in panels already. Else it has these strides, and is copied chunk by chunk
    right_row_stride: Any
    right_column_stride: Any
    finish: Any
    table_at: Any  # this and the rest are offsets: here among the arguments, and then in the scratch
    sums_at: Any
    chunk_at: Any
    spare_at: Any
    packed_at: Any


class Batch(NamedTuple):
    left: Any
    right: Any
    starts: Any
    first_row: Any
    first_column: Any


def multiply(code: Code, arithmetic: Arithmetic, is_signed: bool, is_shifted: bool) -> None:
    task = _Task(code, arithmetic, is_signed, is_shifted)
    job, part = task.job, task.part
    for panel in code.range(part * job.panels // job.parts, (part + 1) * job.panels // job.parts):
        task.multiply_panel(panel)


class _Task:
    """Emits one task. Making it emits the code that finds the task's block of rows and packs them."""

    def __init__(self, code: Code, arithmetic: Arithmetic, is_signed: bool, is_shifted: bool) -> None:
        self.code, self.arithmetic, self.is_signed, self.is_shifted = code, arithmetic, is_signed, is_shifted
        self.arguments, number, self.scratch = code.parameters(3)
        self.job = job = code.read(Product, self.arguments)
        self.routines = Pointer.at(self.arguments, I64) + len(Product._fields)
        rows_record = (self.routines + 8).address
        self.source = source = code.read(Rows, rows_record)
        # The scratch begins with the number of the block that it holds, and whether that block cannot be paired.
        state, self.terms = Pointer.at(self.scratch, I64), self.scratch + CACHE_LINE
        block_number, self.part = divmod(number, job.parts)
        batch_number, block = divmod(block_number, job.blocks)
        self.batch = code.read(Batch, job.batches + batch_number * (8 * len(Batch._fields)))
        self.first = block * job.block_rows
        self.rows = (job.rows - self.first).at_most(job.block_rows)

        is_packed = job.pack.differs(0)
        with code.when(is_packed & state[0].differs(block_number)):
            self._pack_block(rows_record, block_number, state)
        self.left = is_packed.select(
            self.scratch + job.packed_at, source.address + self.batch.left + self.first * source.pitch
        )
        self.left_pitch = is_packed.select(job.packed_pitch, source.pitch)
        self.falls_back = state[1].differs(0) if arithmetic == PAIRED else code.integer(0).differs(0)
        self.tile_count = (self.rows + (TILE_ROWS - 1)) // TILE_ROWS
        self.starts = code.stack(F32, 4 * code.lanes)
        if is_shifted:
            self._sum_rows()

    def multiply_panel(self, panel: Term) -> None:
        """A chunk of the depth at a time, so that the chunk stays in the cache for all the tiles."""
        code, job = self.code, self.job
        column, vectors = Panels(job.panels, job.narrow, job.wide).at(code, panel)
        width = vectors * code.lanes
        columns, pitch = (job.columns - column).at_most(width), width * WORD
        routine = self.routines[self.falls_back.select(3, -1) + vectors]
        self._load_starts(column, width)
        ahead_step = job.copy.equals(0).select(prefetch_step(self.arithmetic, pitch, self.tile_count), 0)
        for word in code.range(0, job.words, job.chunk_words):
            words = (job.words - word).at_most(job.chunk_words)
            chunk = self._find_chunk(column, columns, pitch, word, words)
            is_first, is_last = word.equals(0), word + words >= job.words
            ahead = code.variable(chunk + words * pitch)
            for row, count in tiles_of(code, self.rows):
                sums = self.scratch + job.sums_at + (is_first & is_last).select(0, row * pitch)
                tile = Tile(
                    rows=count,
                    left=self.left + row * self.left_pitch + word * WORD,
                    left_pitch=self.left_pitch,
                    panel=chunk,
                    words=words,
                    start=is_first.select(self.starts.address, sums),
                    start_pitch=is_first.select(0, pitch),
                    out=sums,
                    out_pitch=pitch,
                    terms=0 if self.is_shifted else is_last.select(self.terms + row * 8, 0),
                    ahead=ahead,
                    ahead_step=ahead_step,
                )
                ahead.set(code.call(routine, *tile))
                with code.when(is_last):
                    if self.is_shifted:
                        self._undo_shifts(sums, row, count, column, width)
                    place = self.batch.first_row + self.first + row, count, self.batch.first_column + column, columns
                    code.call(job.finish, self.arguments + job.table_at, sums, pitch, *place)

    def _pack_block(self, rows_record: Term, block_number: Term, state: Pointer) -> None:
        """A block that cannot be paired is packed a second time, unbalanced."""
        code, job, scratch = self.code, self.job, self.scratch
        block = rows_record, self.batch.left, self.first, self.rows
        target = scratch + job.packed_at, job.packed_pitch, self.terms
        state[0], state[1] = block_number, code.call(job.pack, *block, *target, scratch + job.spare_at, 0)
        with code.when(state[1].differs(0)):
            code.call(job.pack, *block, *target, scratch + job.spare_at, 1)

    def _load_starts(self, column: Term, width: Term) -> None:
        """What the sums of each column start from."""
        code, job = self.code, self.job
        for at in code.range(0, width, code.lanes):
            start = code.variable(code.vector(0.0))
            with code.when(job.starts.differs(0) & ~self.falls_back):
                start.set((Pointer.at(job.starts + self.batch.starts, F32) + (column + at)).load(code.lanes))
            (self.starts + at).store(
                _offset_by_zero_point(start.get(), self.source, self.is_signed) if self.arithmetic == INT8 else start
            )

    def _sum_rows(self) -> None:
        code = self.code
        for row in code.range(self.rows):
            terms, total = Pointer.at(self.left + row * self.left_pitch), code.variable(code.vector(0, I32))
            for at, mask in code.vectors(self.source.depth):
                total.set(total + (terms + at).load(code.lanes, mask).to(I32, unsigned=True))
            Pointer.at(self.terms, I32)[row] = total.get().fold(lambda left, right: left + right)

    def _undo_shifts(self, sums: Term, first: Term, count: Term, column: Term, width: Term) -> None:
        """A tile's sums, still integers, each lack their column's shift times the sum of their row."""
        code, job = self.code, self.job
        padded_columns = (job.panels * job.narrow + job.wide) * code.lanes
        shifts = Pointer.at(job.starts + self.batch.starts, I32) + (padded_columns + column)
        for row in code.range(count):
            row_sum = Pointer.at(self.terms, I32)[first + row].splat(code.lanes)
            for at in code.range(0, width, code.lanes):
                place = Pointer.at(sums, I32) + (row * width + at)
                place.of(F32).store((place.load(code.lanes) + (shifts + at).load(code.lanes) * row_sum).to(F32))

    def _find_chunk(self, column: Term, columns: Term, pitch: Term, word: Term, words: Term) -> Variable:
        """The address of a chunk of a panel: among the packed weights, or else of a copy in the scratch."""
        code, job, batch = self.code, self.job, self.batch
        chunk = code.variable(job.right + batch.right + column * job.words * WORD + word * pitch)
        with code.when(job.copy.differs(0)):
            chunk.set(self.scratch + job.chunk_at)
            corner = job.right + batch.right + word * job.right_row_stride + column * job.right_column_stride
            strides = job.right_row_stride, job.right_column_stride
            code.call(job.copy, corner, *strides, chunk, pitch, WORD, words, columns)
        return chunk


def _offset_by_zero_point(weight_sums: Term, source: Rows, is_signed: bool) -> Term:
    """Signed input is moved up by 128 as it is packed, and its zero point with it."""
    zero = (Pointer.at(source.zero_point, I8)[0] ^ (-128 if is_signed else 0)).to(I32, unsigned=True)
    return (weight_sums.reinterpret(I32) * -zero).reinterpret(F32)
