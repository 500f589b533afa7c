"""Packs a constant right-hand matrix into panels, once for all shapes."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from graphweld.kernels.language import I64, Code, Term
from graphweld.kernels.memory import divide_up
from graphweld.kernels.movement.copy import copy_matrix
from graphweld.kernels.products.pairing import balance_weights
from graphweld.kernels.products.tiles import BF16, INT8, PAIRED, PLAIN, WORD, Arithmetic, tile_routines
from graphweld.kernels.store import Arrays, Store

# Below these sizes, balancing the rows costs about what pairing gains.
_PAIRED_COLUMNS, _PAIRED_DEPTH, _PAIRED_SIZE = 64, 48, 8192
# This many products of 255 by 255 fit 31 bits.
_DEEPEST_SHIFTED = 1 << 15


class Panels(NamedTuple):
    """Panels are as even as can be: the first `wide` of them have one vector more than the `narrow` rest."""

    number: int
    narrow: int
    wide: int

    @classmethod
    def covering(cls, columns: int, lanes: int, widest: int) -> "Panels":
        vectors = divide_up(columns, lanes)
        number = divide_up(vectors, widest)
        return cls(number, *divmod(vectors, number))

    @property
    def vectors(self) -> int:
        return self.number * self.narrow + self.wide

    def at(self, code: Code, index: Term) -> tuple[Term, Term]:
        """In a kernel, where the fields are terms: a panel's first column, and its width in vectors."""
        return (index * self.narrow + index.at_most(self.wide)) * code.lanes, (index < self.wide).to(I64) + self.narrow

    def spans(self, lanes: int) -> list[tuple[int, int]]:
        """The first column and the width of each."""
        return [
            ((index * self.narrow + min(index, self.wide)) * lanes, (self.narrow + (index < self.wide)) * lanes)
            for index in range(self.number)
        ]


@dataclass(frozen=True)
class Weights:
    """A stack of matrices. In each array, the first axis runs over the stack.

    `starts` holds a word for each column: what its sum starts from or, for `INT8`, the sum of its weights.
    `INT8` weights that do not fit a signed byte are `shifted`: each column is stored less a number, and these numbers
    follow the sums in `starts`.
    `PAIRED` weights are stored divided by `row_scales` and `column_scales`.
    """

    arithmetic: Arithmetic
    depth: int
    columns: int
    panels: Panels
    values: np.ndarray
    starts: np.ndarray
    row_scales: np.ndarray | None
    column_scales: np.ndarray | None
    shifted: bool

    def tile_routines(self, store: Store) -> list[int]:
        """Four for these weights, and four for `PAIRED` ones to fall back on."""
        widths = self.panels.narrow, self.panels.narrow + bool(self.panels.wide)
        fallback = tile_routines(store, PLAIN, widths if self.arithmetic == PAIRED else ())
        return tile_routines(store, self.arithmetic, widths) + fallback


def float_arithmetic(store: Store, depth: int, columns: int) -> Arithmetic:
    if store.precision == "bf16" and store.machine.has_bf16:
        return BF16
    large = columns >= _PAIRED_COLUMNS and depth >= _PAIRED_DEPTH and depth * columns >= _PAIRED_SIZE
    is_wanted = "paired_products" not in store.disabled and not store.choice.plain
    return PAIRED if large and is_wanted and store.machine.has_spare_adders else PLAIN


def pack_weights(
    store: Store, source: Hashable, shape: tuple[int, int, int], read: Callable[[], np.ndarray], wanted: Arithmetic
) -> Weights:
    """`read` gives an array of `shape`: matrices, depth, columns. Weights that do not suit `wanted` become `PLAIN`."""
    arrays = store.keep((source, wanted), lambda: _pack(store, read(), wanted))
    arithmetic = PLAIN if "plain" in arrays else wanted
    panels = Panels.covering(shape[2], store.machine.lanes, arithmetic.widest(store.machine))
    values = arrays["plain" if "plain" in arrays else "values"]
    starts, scales = arrays["starts"], (arrays.get("rows"), arrays.get("columns"))
    shifted = starts.shape[1] > panels.vectors * store.machine.lanes
    return Weights(arithmetic, *shape[1:], panels, values, starts, *scales, shifted)


def _pack(store: Store, matrices: np.ndarray, arithmetic: Arithmetic) -> Arrays:
    count, depth, columns = matrices.shape
    shifts = None
    if arithmetic == INT8 and not -128 <= matrices.min() <= matrices.max() <= 127:
        if depth > _DEEPEST_SHIFTED:
            return _pack(store, matrices, PLAIN)
        shifts = matrices.min(1, keepdims=True).astype(np.int16) + 128
    lanes, words = store.machine.lanes, arithmetic.words(depth)
    panels = Panels.covering(columns, lanes, arithmetic.widest(store.machine))
    width = panels.vectors * lanes
    values = store.zeros((count, words * width), np.float32)
    starts = np.zeros((count, width if shifts is None else 2 * width), np.float32)
    arrays = {"plain" if arithmetic == PLAIN else "values": values, "starts": starts}
    for matrix, packed in zip(matrices if shifts is None else matrices - shifts, values, strict=True):
        _copy_panels(store, _as_words(matrix, arithmetic), packed, words, panels)
    if arithmetic == INT8:
        starts.view(np.int32)[:, :columns] = matrices.sum(1, dtype=np.int32)
    if shifts is not None:
        starts.view(np.int32)[:, width : width + columns] = shifts[:, 0]
    if arithmetic == PAIRED:
        scales = balance_weights(store, values, starts, words, panels.spans(lanes), depth * columns)
        if scales is None:
            store.give_back(values)
            return _pack(store, matrices, PLAIN)
        arrays["rows"], arrays["columns"] = scales
    return arrays


def _as_words(matrix: np.ndarray, arithmetic: Arithmetic) -> np.ndarray:
    if arithmetic.terms_per_word == 1:
        return np.asarray(matrix, np.float32)
    import ml_dtypes

    depth, columns = matrix.shape
    step = arithmetic.terms_per_word
    narrow = np.zeros((arithmetic.words(depth), columns, step), np.int8 if arithmetic == INT8 else ml_dtypes.bfloat16)
    for term in range(step):
        narrow[: len(range(term, depth, step)), :, term] = matrix[term::step]
    return narrow.view(np.uint32)[..., 0]


def _copy_panels(store: Store, matrix: np.ndarray, packed: np.ndarray, words: int, panels: Panels) -> None:
    (depth, columns), (row_stride, column_stride) = matrix.shape, matrix.strides
    source, target = matrix.ctypes.data, packed.ctypes.data
    for first, width in panels.spans(store.machine.lanes):
        reads = source + first * column_stride, row_stride, column_stride
        writes = target + first * words * WORD, width * WORD, WORD
        store.run(copy_matrix, (WORD,), *reads, *writes, depth, min(width, columns - first))
