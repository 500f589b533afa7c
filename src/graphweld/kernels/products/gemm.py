"""The general product: a task packs a block of rows, multiplies it by some panels, and applies the epilogue."""

import numpy as np

from graphweld.kernels.arguments import Arguments, Function, Input, Integer, Table
from graphweld.kernels.language import F32, I32, I64, Code, Pointer, Term, Variable
from graphweld.kernels.memory import CACHE_LINE
from graphweld.kernels.microkernels.microkernel import Microkernel
from graphweld.kernels.products.panels import panel_at
from graphweld.kernels.products.rows import UNBALANCED, RowBlock, Rows
from graphweld.kernels.products.tiles import (
    STREAMS,
    WIDEST_PANEL,
    WORD,
    RowTile,
    Tile,
    prefetch_step,
    streams_of,
    tiles_of,
)

# The kinds of tile routine in `Product.tiles`.
DIRECT, FALLBACK, UNPACKING, UNPACKED, ROW = range(5)


class Product(Arguments):
    batches: Input[np.int64]  # a `Batch` for each matrix
    rows: Integer
    block_rows: Integer
    blocks: Integer
    parts: Integer  # how many tasks share a block's panels
    columns: Integer
    first_panel: Integer
    panels: Integer
    narrow: Integer
    wide: Integer
    length: Integer  # of a row, in words
    chunk_length: Integer
    pack: Function  # 0 if the rows can be read where they are
    packed_pitch: Integer
    right: Input
    starts: Input
    copy: Function  # 0 if the right side is in panels already. Else it has these strides, and is copied chunk by chunk
    right_row_stride: Integer
    right_column_stride: Integer
    finish: Function
    sums_at: Integer  # offsets in the scratch
    chunk_at: Integer
    spare_at: Integer
    packed_at: Integer
    tiles: Table  # for each kind, a routine for each width
    source: Table  # `Rows`
    epilogue: Table


class Batch(Arguments):
    """Where one matrix of a stack lies: three offsets in bytes, and its corner in the result."""

    left: Integer
    right: Integer
    starts: Integer
    first_row: Integer
    first_column: Integer


def batch_table(
    *,
    left: np.ndarray,
    right: np.ndarray | int,
    starts: np.ndarray | int = 0,
    first_row: np.ndarray | int = 0,
    first_column: np.ndarray | int = 0,
) -> np.ndarray:
    return np.stack(np.broadcast_arrays(left, right, starts, first_row, first_column), 1).astype(np.int64)


def multiply(code: Code, kernel: Microkernel, is_moved: bool, is_shifted: bool) -> None:
    task = _Task(code, kernel, is_moved, is_shifted)
    job, first, end = task.job, task.first_panel, task.end_panel
    with code.when(
        task.rows.equals(1) & job.tiles[ROW * WIDEST_PANEL + job.narrow - 1].differs(0) & ~task.falls_back(0)
    ):
        middle = job.wide.at_least(first).at_most(end)
        for is_narrow in code.range(2):
            task.multiply_row(is_narrow.equals(0).select(first, middle), is_narrow.equals(0).select(middle, end))
        code.leave()
    for panel in code.range(first, end):
        task.multiply_panel(panel)


class _Task:
    """Emits one task. Making it emits the code that finds the task's block of rows and packs them."""

    def __init__(self, code: Code, kernel: Microkernel, is_moved: bool, is_shifted: bool) -> None:
        self.code, self.kernel, self.is_moved, self.is_shifted = code, kernel, is_moved, is_shifted
        job, number, scratch = code.task(Product)
        self.job, self.scratch = job, scratch.address
        self.source = source = code.read(Rows, job.source)
        # The scratch begins with the number of the block that it holds. Two terms for each row follow.
        state, self.terms = scratch.of(I64), self.scratch + CACHE_LINE
        block_number, part = divmod(number, job.parts)
        self.first_panel, self.end_panel = (job.first_panel + at * job.panels // job.parts for at in (part, part + 1))
        batch_number, block = divmod(block_number, job.blocks)
        self.batch = code.read(Batch, job.batches + batch_number * Batch.word_count())
        self.first = block * job.block_rows
        self.rows = (job.rows - self.first).at_most(job.block_rows)

        is_packed = job.pack.differs(0)
        with code.when(is_packed & state[0].differs(block_number)):
            state[0] = block_number
            self._pack_block()
        self.left = is_packed.select(
            self.scratch + job.packed_at, source.first.address + self.batch.left + self.first * source.pitch
        )
        self.left_pitch = is_packed.select(job.packed_pitch, source.pitch)
        self.tile_count = (self.rows + (kernel.rows - 1)) // kernel.rows
        self.starts = code.stack(F32, STREAMS * WIDEST_PANEL * code.lanes)
        self.zeros = code.zeros(WIDEST_PANEL) if kernel.is_paired else self.starts
        self.is_unsigned = kernel.activations.as_stored == "uint8"
        if is_shifted:
            self._sum_rows()

    def multiply_panel(self, panel: Term) -> None:
        """A chunk of the depth at a time, so that the chunk stays in the cache for all the tiles."""
        code, job, kernel = self.code, self.job, self.kernel
        column, vectors = panel_at(code, panel, job.narrow, job.wide)
        width = vectors * code.lanes
        columns, pitch = (job.columns - column).at_most(width), width * WORD
        self._load_starts(column, width)
        later = kernel.unpacked or kernel
        step_bytes = width * (kernel.bytes_per_step * later.terms_per_step) // kernel.terms_per_step
        ahead_step = job.copy.equals(0).select(prefetch_step(kernel, step_bytes, self.tile_count), 0)
        for word in code.range(0, job.length, job.chunk_length):
            length = (job.length - word).at_most(job.chunk_length)
            chunk = self._find_chunk(column, columns, width, word, length)
            is_first, is_last = word.equals(0), word + length >= job.length
            ahead, is_unpacked = code.variable(chunk + self._column_bytes(length) * width), code.variable(0)
            for row, count in tiles_of(code, self.rows, kernel.rows):
                sums = self.scratch + job.sums_at + (is_first & is_last).select(0, row * pitch)
                kind = self._kind(row, is_unpacked.differs(0))
                start = kind.equals(FALLBACK).select(self.zeros.address, self.starts.address)
                tile = Tile(
                    rows=count,
                    left=self.left + row * self.left_pitch + word * WORD,
                    left_pitch=self.left_pitch,
                    panel=kind.equals(UNPACKED).select(self.scratch + job.chunk_at, chunk),
                    length=length,
                    start=is_first.select(start, sums),
                    start_pitch=is_first.select(0, pitch),
                    out=sums,
                    out_pitch=pitch,
                    terms=None if self.is_shifted else is_last.select(self.terms + row * 8, 0),
                    ahead=ahead,
                    ahead_step=kind.equals(FALLBACK).select(ahead_step // kernel.unroll, ahead_step),
                )
                routine = job.tiles[kind * WIDEST_PANEL + vectors - 1]
                for unpacks in code.either(kind.equals(UNPACKING)):
                    if unpacks:
                        code.call(routine, *tile.words(), self.scratch + job.chunk_at)
                        is_unpacked.set(1)
                    else:
                        ahead.set(code.call(routine, *tile.words()))
                with code.when(is_last):
                    if self.is_shifted:
                        self._undo_shifts(sums, row, count, column, width)
                    place = self.batch.first_row + self.first + row, count, self.batch.first_column + column, columns
                    code.call(job.finish, job.epilogue, sums, pitch, *place)

    def multiply_row(self, first: Term, end: Term) -> None:
        """A lone row by these panels, which are equally wide. They are cut into a few runs that are read together."""
        code, job = self.code, self.job
        start, vectors = panel_at(code, first, job.narrow, job.wide)
        streams = streams_of(self.kernel)
        width, rounds = vectors * code.lanes, (end - first + (streams - 1)) // streams
        column_bytes, sums = self._column_bytes(job.length), self.scratch + job.sums_at
        for number in code.range(rounds):
            count, column = (end - first - number + rounds - 1) // rounds, start + number * width
            for run in code.range(count):
                self._load_starts(column + run * rounds * width, width, run * width)
            tile = RowTile(
                rows=count,
                left=self.left,
                left_pitch=0,
                panel=job.right + (self.batch.right + column * column_bytes),
                length=job.length,
                start=self.starts,
                start_pitch=width * WORD,
                out=sums,
                out_pitch=width * WORD,
                terms=self.terms,
                ahead=0,
                ahead_step=0,
                panel_pitch=rounds * width * column_bytes,
            )
            code.call(job.tiles[ROW * WIDEST_PANEL + vectors - 1], *tile.words())
            for run in code.range(count):
                at = column + run * rounds * width
                place = (
                    self.batch.first_row + self.first,
                    1,
                    self.batch.first_column + at,
                    (job.columns - at).at_most(width),
                )
                code.call(job.finish, job.epilogue, sums + run * width * WORD, 0, *place)

    def falls_back(self, row: Term | int) -> Term:
        """Whether the tile that starts at this row is multiplied plainly."""
        if not self.kernel.is_paired:
            return self.code.integer(0).differs(0)
        return Pointer.at(self.terms, F32)[row * 2 + 1].equals(UNBALANCED)

    def _kind(self, row: Term, is_unpacked: Term) -> Term:
        """Of the tile that starts at this row. With two whole tiles left, it has the full height."""
        kind = self.code.integer(DIRECT)
        if self.kernel.unpacked is not None:
            kind = is_unpacked.select(UNPACKED, (self.rows - row >= 2 * self.kernel.rows).select(UNPACKING, kind))
        return self.falls_back(row).select(FALLBACK, kind)

    def _column_bytes(self, length: Term) -> Term:
        """Of the weights that meet so many words of a row."""
        return length // self.kernel.words_per_step * self.kernel.bytes_per_step

    def _pack_block(self) -> None:
        """A tile with a row that cannot be paired is packed a second time, unbalanced."""
        code = self.code
        failed = self._pack(code.integer(0), self.rows, unbalanced=False)
        if self.kernel.is_paired:
            with code.when(failed.differs(0)):
                for first, count in tiles_of(code, self.rows, self.kernel.rows):
                    has_bad_row = code.variable(self.falls_back(first))
                    for row in code.range(first + 1, first + count):
                        has_bad_row.set(has_bad_row | self.falls_back(row))
                    with code.when(has_bad_row.get()):
                        self._pack(first, count, unbalanced=True)

    def _pack(self, first: Term, count: Term, unbalanced: bool) -> Term:
        job = self.job
        block = RowBlock(
            source=job.source,
            offset=self.batch.left,
            first=self.first + first,
            count=count,
            target=self.scratch + job.packed_at + first * job.packed_pitch,
            pitch=job.packed_pitch,
            terms=self.terms + first * 8,
            spare=self.scratch + job.spare_at,
            unbalanced=int(unbalanced),
        )
        return self.code.call(job.pack, *block.words())

    def _load_starts(self, column: Term, width: Term, offset: Term | int = 0) -> None:
        """What the sums of each column start from."""
        code, job = self.code, self.job
        for at in code.range(0, width, code.lanes):
            start = code.variable(code.vector(0.0))
            with code.when(job.starts.is_given):
                start.set(((job.starts + self.batch.starts).of(F32) + (column + at)).load(code.lanes))
                if self.kernel.activations.sums_integers:
                    start.set(self._offset_by_zero_point(start.get()))
            (self.starts + (at + offset)).store(start)

    def _sum_rows(self) -> None:
        code = self.code
        for row in code.range(self.rows):
            terms, total = Pointer.at(self.left + row * self.left_pitch), code.variable(code.vector(0, I32))
            for at, mask in code.vectors(self.source.depth):
                total.set(total + (terms + at).load(code.lanes, mask).to(I32, self.is_unsigned))
            Pointer.at(self.terms, I32)[row] = total.get().fold(lambda left, right: left + right)

    def _undo_shifts(self, sums: Term, first: Term, count: Term, column: Term, width: Term) -> None:
        """A tile's sums, still integers, each lack their column's shift times the sum of their row."""
        code, job = self.code, self.job
        padded_columns = (job.panels * job.narrow + job.wide) * code.lanes
        shifts = (job.starts + self.batch.starts).of(I32) + (padded_columns + column)
        for row in code.range(count):
            row_sum = Pointer.at(self.terms, I32)[first + row].splat(code.lanes)
            for at in code.range(0, width, code.lanes):
                place = Pointer.at(sums, I32) + (row * width + at)
                place.of(F32).store((place.load(code.lanes) + (shifts + at).load(code.lanes) * row_sum).to(F32))

    def _find_chunk(self, column: Term, columns: Term, width: Term, word: Term, length: Term) -> Variable:
        """The address of a chunk of a panel: among the packed weights, or else of a copy in the scratch."""
        code, job = self.code, self.job
        matrix = job.right.address + self.batch.right
        chunk = code.variable(matrix + column * self._column_bytes(job.length) + self._column_bytes(word) * width)
        with code.when(job.copy.differs(0)):
            chunk.set(self.scratch + job.chunk_at)
            corner = matrix + word * job.right_row_stride + column * job.right_column_stride
            strides = job.right_row_stride, job.right_column_stride
            code.call(job.copy, corner, *strides, chunk, width * WORD, WORD, length, columns)
        return chunk

    def _offset_by_zero_point(self, weight_sums: Term) -> Term:
        """Input of the other signedness is moved by 128 as it is packed, and its zero point with it."""
        zero = (self.source.zero_point[0] ^ (-128 if self.is_moved else 0)).to(I32, self.is_unsigned)
        return (weight_sums.reinterpret(I32) * -zero).reinterpret(F32)
