"""The general product: a task packs a block of rows, multiplies it by some panels, and applies the epilogue."""

from typing import Any, NamedTuple

from graphweld.kernels.generated.language import F32, I8, I32, I64, Code, Pointer, Term
from graphweld.kernels.generated.products.rows import Rows
from graphweld.kernels.generated.products.tiles import (
    INT8,
    PAIRED,
    TILE_ROWS,
    WORD,
    Arithmetic,
    Tile,
    prefetch_step,
    tiles_of,
)
from graphweld.kernels.generated.products.weights import Panels
from graphweld.kernels.memory import CACHE_LINE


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


def multiply(code: Code, arithmetic: Arithmetic, is_signed: bool) -> None:
    arguments, task, scratch = code.parameters(3)
    job, routines = code.read(Product, arguments), Pointer.at(arguments, I64) + len(Product._fields)
    rows_record = (routines + 8).address
    source, state, terms = code.read(Rows, rows_record), Pointer.at(scratch, I64), scratch + CACHE_LINE
    block_number, part = divmod(task, job.parts)
    batch_number, block = divmod(block_number, job.blocks)
    batch = code.read(Batch, job.batches + batch_number * (8 * len(Batch._fields)))
    first = block * job.block_rows
    rows = (job.rows - first).at_most(job.block_rows)

    is_packed = job.pack.differs(0)
    with code.when(is_packed & state[0].differs(block_number)):
        packing = rows_record, batch.left, first, rows, scratch + job.packed_at, job.packed_pitch, terms
        state[0], state[1] = block_number, code.call(job.pack, *packing, scratch + job.spare_at, 0)
        with code.when(state[1].differs(0)):
            code.call(job.pack, *packing, scratch + job.spare_at, 1)
    left = is_packed.select(scratch + job.packed_at, source.address + batch.left + first * source.pitch)
    left_pitch = is_packed.select(job.packed_pitch, source.pitch)
    falls_back = state[1].differs(0) if arithmetic == PAIRED else code.integer(0).differs(0)
    tile_count, starts = (rows + (TILE_ROWS - 1)) // TILE_ROWS, code.stack(F32, 4 * code.lanes)

    for panel in code.range(part * job.panels // job.parts, (part + 1) * job.panels // job.parts):
        column, vectors = Panels(job.panels, job.narrow, job.wide).at(code, panel)
        width = vectors * code.lanes
        columns, pitch = (job.columns - column).at_most(width), width * WORD
        routine = routines[falls_back.select(3, -1) + vectors]
        for at in code.range(0, width, code.lanes):
            start = code.variable(code.vector(0.0))
            with code.when(job.starts.differs(0) & ~falls_back):
                start.set((Pointer.at(job.starts + batch.starts, F32) + (column + at)).load(code.lanes))
            (starts + at).store(_offset_by_zero_point(start.get(), source, is_signed) if arithmetic == INT8 else start)
        ahead_step = job.copy.equals(0).select(prefetch_step(arithmetic, pitch, tile_count), 0)
        for word in code.range(0, job.words, job.chunk_words):
            words = (job.words - word).at_most(job.chunk_words)
            chunk = code.variable(job.right + batch.right + column * job.words * WORD + word * pitch)
            with code.when(job.copy.differs(0)):
                chunk.set(scratch + job.chunk_at)
                corner = job.right + batch.right + word * job.right_row_stride + column * job.right_column_stride
                strides = job.right_row_stride, job.right_column_stride
                code.call(job.copy, corner, *strides, chunk, pitch, WORD, words, columns)
            is_first, is_last = word.equals(0), word + words >= job.words
            ahead = code.variable(chunk + words * pitch)
            for row, count in tiles_of(code, rows):
                sums = scratch + job.sums_at + (is_first & is_last).select(0, row * pitch)
                tile = Tile(
                    count,
                    left + row * left_pitch + word * WORD,
                    left_pitch,
                    chunk,
                    words,
                    is_first.select(starts.address, sums),
                    is_first.select(0, pitch),
                    sums,
                    pitch,
                    is_last.select(terms + row * 8, 0),
                    ahead,
                    ahead_step,
                )
                ahead.set(code.call(routine, *tile))
                with code.when(is_last):
                    place = batch.first_row + first + row, count, batch.first_column + column, columns
                    code.call(job.finish, arguments + job.table_at, sums, pitch, *place)


def _offset_by_zero_point(weight_sums: Term, source: Rows, is_signed: bool) -> Term:
    """Signed input is moved up by 128 as it is packed, and its zero point with it."""
    zero = (Pointer.at(source.zero_point, I8)[0] ^ (-128 if is_signed else 0)).to(I32, unsigned=True)
    return (weight_sums.reinterpret(I32) * -zero).reinterpret(F32)
