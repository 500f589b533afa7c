"""Plans a product: how to cut it into tasks, and what each needs in its scratch."""

from collections.abc import Sequence

import numpy as np

from graphweld.kernels.choice import Choice
from graphweld.kernels.formulas.emit import finish_tile
from graphweld.kernels.formulas.expression import Expression
from graphweld.kernels.kernel import Call, Word, task_count
from graphweld.kernels.memory import CACHE_LINE, divide_up, even_step, round_up
from graphweld.kernels.movement.copy import copy_matrix
from graphweld.kernels.products.gemm import Batch, Product, multiply
from graphweld.kernels.products.pairing import padded_depth
from graphweld.kernels.products.rows import Rows, Taps, pack_rows
from graphweld.kernels.products.tiles import INT8, PAIRED, PLAIN, TILE_ROWS, WORD, tile_routines
from graphweld.kernels.products.weights import Panels, Weights
from graphweld.kernels.store import Store
from graphweld.kernels.tensors import Tensor

_ONE_BATCH = Tensor.of_constant(np.zeros(len(Batch._fields), np.int64))
# A chunk of one panel and the next, which is being prefetched, leave most of a 1 MB cache to the rows.
_CHUNK_WORDS = 576
# Weights up to this size stay in a core's own cache, so blocks of rows can be small enough to stay in the one below.
_CACHED_WEIGHTS = 300 << 10
_SMALL_BLOCK_BYTES = 32 << 10
_BLOCK_BYTES = 200 << 10
# With fewer rows than this in a block, reading the weights from memory cannot keep up.
_LEAST_ROWS = 28
_ENOUGH_ROWS = 72


def odd_pitch(size: int) -> int:
    """An odd number of cache lines, so that rows do not compete for the same sets."""
    return round_up(size, CACHE_LINE) | CACHE_LINE


def split_product(
    threads: int, batches: int, rows: int, row_bytes: int, panels: int, weight_bytes: int, cycles: float, how: Choice
) -> tuple[int, int]:
    """The rows in a block, and how many tasks share the panels of each block.

    Threads get rows of their own wherever there are enough, so that what one layer writes the next finds in its cache.
    """
    wanted = task_count(threads, cycles, batches * rows * panels)
    if weight_bytes <= _CACHED_WEIGHTS:
        most = max(_SMALL_BLOCK_BYTES // row_bytes, 2 * TILE_ROWS)
        blocks = max(divide_up(rows, most), min(divide_up(wanted, batches), rows // (2 * TILE_ROWS)))
    else:
        blocks = divide_up(rows, max(_BLOCK_BYTES // row_bytes, _ENOUGH_ROWS))
    shares = min(threads, wanted, max(rows // _LEAST_ROWS, 1))
    blocks = round_up(blocks, shares) if batches == 1 else blocks
    block_rows = divide_up(rows, how.blocks(blocks))
    if blocks > 4 * threads:
        block_rows = round_up(block_rows, TILE_ROWS)
    blocks = batches * divide_up(rows, block_rows)
    parts = min(divide_up(wanted, blocks), panels)
    return block_rows, panels if parts > 1 and wanted >= 4 * threads and panels < 4 * parts else parts


class Multiplier:
    """Multiplies by packed `weights` or, without them, by a float32 matrix that is known only at run time."""

    def __init__(
        self, store: Store, weights: Weights | None, dtype: np.dtype, epilogue: Expression, taps: Taps | None = None
    ) -> None:
        self.arithmetic = arithmetic = PLAIN if weights is None else weights.arithmetic
        self._machine, self._threads, self._weights = store.machine, store.threads, weights
        self._choice = store.choice
        is_signed, is_shifted = arithmetic == INT8 and dtype == np.int8, weights is not None and weights.shifted
        self._multiply = store.routine(multiply, arithmetic, is_signed, is_shifted)
        self._tiles = tile_routines(store, PLAIN) * 2 if weights is None else weights.tile_routines(store)
        self._finish = store.routine(finish_tile, epilogue)
        self._copy = 0 if weights else store.routine(copy_matrix, WORD)
        whole_words = weights is not None and weights.depth % 4 == 0
        in_place = (arithmetic, dtype) == (PLAIN, np.float32) or (
            (arithmetic, dtype) == (INT8, np.uint8) and whole_words
        )
        self._pack = 0 if in_place and not taps else store.routine(pack_rows, arithmetic, dtype.name, taps)
        if weights is not None:
            self._right, self._starts = Tensor.of_constant(weights.values), Tensor.of_constant(weights.starts)
        self._scales = 0 if weights is None or weights.row_scales is None else Tensor.of_constant(weights.row_scales)

    def call(
        self,
        left: Tensor,
        pitch: int,
        rows: int,
        table: Sequence[Word],
        output: Tensor,
        *,
        zero_point: Word = 0,
        windows: Sequence[int] = (),
        right: Tensor | None = None,
        batches: Tensor = _ONE_BATCH,
    ) -> Call:
        """The terms of a row of `left` lie side by side. `batches` has a row of `Batch` for each matrix."""
        arithmetic, lanes = self.arithmetic, self._machine.lanes
        if right is None:
            assert self._weights is not None
            depth, columns, panels = self._weights.depth, self._weights.columns, self._weights.panels
            right_side: tuple[Word, ...] = self._right, self._starts, 0, 0, 0
        else:
            depth, columns = right.shape[-2:]
            panels = Panels.covering(columns, lanes, arithmetic.widest(self._machine))
            right_side = right, 0, self._copy, *right.strides[-2:]
        words, batch_count = arithmetic.words(depth), batches.size // len(Batch._fields)
        chunk_words = round_up(even_step(words, _CHUNK_WORDS), arithmetic.words_per_step)
        packed_pitch = odd_pitch(WORD * (padded_depth(words + 2, lanes) if arithmetic == PAIRED else words + lanes))
        cycles = batch_count * arithmetic.cycles(self._machine, max(rows, 3), depth + 8, columns)
        weight_bytes = words * panels.vectors * lanes * WORD if right is None else 1 << 30
        block_rows, parts = split_product(
            self._threads, batch_count, rows, words * WORD, panels.number, weight_bytes, cycles, self._choice
        )
        blocks, panel_pitch = divide_up(rows, block_rows), 4 * lanes * WORD
        sums_at = CACHE_LINE + round_up(8 * block_rows, CACHE_LINE)
        chunk_at = sums_at + panel_pitch * (block_rows if chunk_words < words else TILE_ROWS)
        spare_at = chunk_at + (0 if right is None else chunk_words * panel_pitch)
        packed_at = spare_at + (round_up(WORD * depth, CACHE_LINE) + CACHE_LINE if windows else 0)
        table_at = 8 * (len(Product._fields) + len(self._tiles) + len(Rows._fields) + len(windows))
        job = (
            *(batches, rows, block_rows, blocks, parts, columns, *panels, words, chunk_words, self._pack, packed_pitch),
            *(*right_side, self._finish, table_at, sums_at, chunk_at, spare_at, packed_at),
        )
        arguments = [*job, *self._tiles, left, pitch, depth, self._scales, zero_point, *windows, *table]
        scratch = packed_at + (block_rows * packed_pitch if self._pack else 0)
        return Call(self._multiply, arguments, [output], batch_count * blocks * parts, cycles, scratch)
