"""Plans a product: how to cut it into tasks, and what each needs in its scratch."""

from collections.abc import Sequence

import numpy as np

from graphweld.kernels.choice import Choice
from graphweld.kernels.formulas.emit import finish_tile
from graphweld.kernels.formulas.expression import Expression
from graphweld.kernels.kernel import Call, Planner, Word, task_count
from graphweld.kernels.lengths import roughly
from graphweld.kernels.memory import CACHE_LINE, divide_up, even_step, round_up
from graphweld.kernels.microkernels import activations
from graphweld.kernels.microkernels.microkernel import Microkernel
from graphweld.kernels.microkernels.table import float32_microkernel, microkernels_for
from graphweld.kernels.movement.copy import copy_matrix
from graphweld.kernels.products.gemm import Batch, Product, multiply
from graphweld.kernels.products.pairing import padded_depth
from graphweld.kernels.products.panels import Panels, Weights
from graphweld.kernels.products.rows import Rows, Taps, pack_rows
from graphweld.kernels.products.tiles import (
    STREAMS,
    TILE_ROWS,
    WIDEST_PANEL,
    WORD,
    multiply_row,
    tile_routines,
    unpack_tile,
)
from graphweld.kernels.store import Store
from graphweld.kernels.tensors import Tensor, dense_strides
from graphweld.system.topology import Caches

_ONE_BATCH = Tensor.of_constant(np.zeros(Batch.word_count(), np.int64))
# Shares of the second-level cache. A chunk of a panel and the next, which is being prefetched, leave most to the rows.
_CHUNK_SHARE, _BLOCK_SHARE = 9 / 64, 25 / 128
# Weights that take no more stay in it, so blocks of rows can be small enough to stay in the first level.
_CACHED_SHARE = 75 / 256
# With fewer rows than this in a block, reading the weights from memory cannot keep up.
_LEAST_ROWS = 28
_ENOUGH_ROWS = 72
_ROWS_TO_PACK = 256
# A lone row gets a routine of its own for this many weights, and tasks that read about this many bytes or more.
STREAMED_SIZE, _STREAMED_TASK = 1 << 16, 256 << 10


def odd_pitch(size: int) -> int:
    """An odd number of cache lines, so that rows do not compete for the same sets."""
    return round_up(size, CACHE_LINE) | CACHE_LINE


def split_product(
    caches: Caches,
    threads: int,
    batches: int,
    rows: int,
    row_bytes: int,
    panels: int,
    weight_bytes: int,
    cycles: float,
    how: Choice,
) -> tuple[int, int]:
    """The rows in a block, and how many tasks share the panels of each block.

    Threads get rows of their own wherever there are enough, so that what one layer writes the next finds in its cache.
    """
    wanted = task_count(threads, cycles, batches * rows * panels)
    if weight_bytes <= _CACHED_SHARE * caches.second:
        most = max(caches.first // row_bytes, 2 * TILE_ROWS)
        blocks = max(divide_up(rows, most), min(divide_up(wanted, batches), rows // (2 * TILE_ROWS)))
    else:
        blocks = divide_up(rows, max(int(_BLOCK_SHARE * caches.second) // row_bytes, _ENOUGH_ROWS))
    shares = min(threads, wanted, max(rows // _LEAST_ROWS, 1))
    blocks = round_up(blocks, shares) if batches == 1 else blocks
    block_rows = divide_up(rows, how.blocks(blocks))
    if blocks > 4 * threads:
        block_rows = round_up(block_rows, TILE_ROWS)
    blocks = batches * divide_up(rows, block_rows)
    parts = min(divide_up(wanted, blocks), panels)
    return block_rows, panels if parts > 1 and wanted >= 4 * threads and panels < 4 * parts else parts


def _tile_table(store: Store, kernel: Microkernel, widths: Sequence[int], streams: bool) -> list[int]:
    """`Product.tiles`. A paired product falls back on a plain one with the same weights."""
    plain = microkernels_for(store.machine, activations.FLOAT32, kernel.weights)[0] if kernel.is_paired else None
    unpacking = widths if kernel.unpacked else ()
    return [
        *tile_routines(store, kernel, widths),
        *tile_routines(store, plain, widths if plain else ()),
        *tile_routines(store, kernel, unpacking, unpack_tile),
        *tile_routines(store, kernel.unpacked, unpacking),
        *tile_routines(store, kernel, widths if streams else (), multiply_row),
    ]


def _constant(array: np.ndarray | None) -> Tensor | None:
    return None if array is None else Tensor.of_constant(array)


class Multiplier:
    """Multiplies by packed `weights` or, without them, by a float32 matrix that is known only at run time."""

    def __init__(
        self, store: Store, weights: Weights | None, dtype: np.dtype, epilogue: Expression, taps: Taps | None = None
    ) -> None:
        self._kernel = kernel = float32_microkernel(store.machine) if weights is None else weights.kernel
        self._machine, self._threads, self._weights = store.machine, store.threads, weights
        self._choice, self._unpacked = store.choice, kernel.unpacked
        word_bytes = float32_microkernel(store.machine).vectors * store.machine.lanes * WORD
        self._longest_chunk = int(_CHUNK_SHARE * store.machine.caches.second) // word_bytes
        is_moved = kernel.weights.dtype == "int8" and dtype.name != kernel.activations.as_stored
        self._multiply = store.routine(multiply, kernel, is_moved, weights is not None and weights.is_shifted)
        is_large = weights is not None and weights.depth * weights.columns >= STREAMED_SIZE and not weights.is_shifted
        self._streams = is_large and taps is None
        widths = weights.panels.widths if weights else range(1, WIDEST_PANEL + 1)
        self._tiles = _tile_table(store, kernel, widths, self._streams)
        self._finish = store.routine(finish_tile, epilogue)
        self._copy = 0 if weights else store.routine(copy_matrix, WORD)
        self._right, self._starts, self._scales, self._least_spread, self._order = (
            _constant(getattr(weights, name, None))
            for name in ("values", "starts", "row_scales", "least_spread", "order")
        )
        self._gathers = taps is not None or self._order is not None
        whole_steps = weights is None or weights.depth % kernel.terms_per_step == 0
        in_place = dtype.name == kernel.activations.as_stored and whole_steps and not self._gathers
        self._pack = 0 if in_place else store.routine(pack_rows, kernel, dtype.name, taps, self._order is not None)

    def pack_right(self, planner: Planner, right: Tensor, rows: int) -> Tensor | None:
        """A run-time matrix in panels, if so many rows meet it that copying it for each block of them costs more."""
        (depth, columns), lanes = right.shape[-2:], self._machine.lanes
        if roughly(rows) < _ROWS_TO_PACK or type(depth) is not int or type(columns) is not int:
            return None
        panels = Panels.covering(columns, lanes, self._kernel.vectors)
        packed = planner.allocate((depth * panels.vectors * lanes,), right.dtype)
        (row_stride, column_stride), first = right.strides[-2:], 0
        for count, vectors in (
            (panels.wide, panels.narrow + 1),
            (panels.number - panels.wide - 1, panels.narrow),
            (1, panels.narrow),
        ):
            width = vectors * lanes
            shape, strides = (
                (count, depth, min(width, columns - first)),
                (width * column_stride, row_stride, column_stride),
            )
            if count:
                target = packed.view(shape, dense_strides((count, depth, width), WORD), first * depth * WORD)
                planner.copy(right.view(shape, strides, first * column_stride), target)
            first += count * width
        return packed

    def call(
        self,
        left: Tensor,
        pitch: int,
        rows: int,
        table: Sequence[Word],
        output: Tensor,
        *,
        zero_point: Tensor | None = None,
        windows: Sequence[int] = (),
        right: Tensor | None = None,
        packed: Tensor | None = None,
        batches: Tensor = _ONE_BATCH,
    ) -> Call:
        """The terms of a row of `left` lie side by side. `batches` has a row of `Batch` for each matrix.

        `packed` is what `pack_right` gave for `right`.
        """
        kernel, lanes = self._kernel, self._machine.lanes
        if right is None:
            assert self._weights is not None
            depth, columns, panels = self._weights.packed_depth, self._weights.columns, self._weights.panels
        else:
            depth, columns = right.shape[-2:]
            panels = Panels.covering(columns, lanes, kernel.vectors)
        words, batch_count = kernel.words(depth), batches.size // Batch.word_count()
        chunk_words = round_up(even_step(words, self._longest_chunk), kernel.words_per_step)
        packed_pitch = odd_pitch(WORD * (padded_depth(words + 2, lanes) if kernel.is_paired else words + lanes))
        cycles = batch_count * kernel.cycles(self._machine, max(rows, 3), depth + 8, columns)
        # Each block of rows copies or unpacks the right side anew, so the blocks must be large.
        is_copied = (right is not None and packed is None) or self._unpacked is not None
        weight_bytes = 1 << 30 if is_copied else words * panels.vectors * lanes * WORD
        block_rows, parts = split_product(
            self._machine.caches,
            self._threads,
            batch_count,
            rows,
            words * WORD,
            panels.number,
            weight_bytes,
            cycles,
            self._choice,
        )
        if rows == 1 and self._streams:
            shares = self._threads * max(kernel.column_bytes(depth) * columns // (self._threads * _STREAMED_TASK), 1)
            parts = min(parts, shares)
        blocks, panel_pitch = divide_up(rows, block_rows), WIDEST_PANEL * lanes * WORD
        sums_at = CACHE_LINE + round_up(8 * block_rows, CACHE_LINE)
        chunk_at = sums_at + panel_pitch * (max(block_rows, STREAMS) if chunk_words < words else TILE_ROWS)
        # An unpacked panel never has more words for a column than a row has.
        spare_at = chunk_at + (chunk_words * panel_pitch if is_copied else 0)
        packed_at = spare_at + (round_up(WORD * depth, CACHE_LINE) + CACHE_LINE if self._gathers else 0)
        source = Rows(
            first=left,
            pitch=pitch,
            depth=depth,
            scales=self._scales,
            least_spread=self._least_spread,
            order=self._order,
            zero_point=zero_point,
            windows=windows,
        )
        job = Product(
            batches=batches,
            rows=rows,
            block_rows=block_rows,
            blocks=blocks,
            parts=parts,
            columns=columns,
            first_panel=0,
            panels=panels.number,
            narrow=panels.narrow,
            wide=panels.wide,
            length=words,
            chunk_length=chunk_words,
            pack=self._pack,
            packed_pitch=packed_pitch,
            right=packed or right or self._right,
            starts=self._starts,
            copy=0 if packed else self._copy,
            right_row_stride=right.strides[-2] if right else 0,
            right_column_stride=right.strides[-1] if right else 0,
            finish=self._finish,
            sums_at=sums_at,
            chunk_at=chunk_at,
            spare_at=spare_at,
            packed_at=packed_at,
            tiles=self._tiles,
            source=source.words(),
            epilogue=table,
        )
        scratch = packed_at + (block_rows * packed_pitch if self._pack else 0)
        tasks = batch_count * blocks * parts
        return job.call(self._multiply, cycles=cycles, tasks=tasks, scratch=scratch, writes=[output])
