"""Packed weights: a matrix cut into panels of columns, in the format that a microkernel reads."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from graphweld.kernels.language import I64, Code, Term
from graphweld.kernels.memory import divide_up
from graphweld.kernels.microkernels import formats
from graphweld.kernels.microkernels.formats import Blocks
from graphweld.kernels.microkernels.microkernel import Microkernel
from graphweld.kernels.microkernels.table import MICROKERNELS
from graphweld.kernels.movement.copy import copy_matrix
from graphweld.kernels.store import Arrays, Store

_HEADER_FORMATS = (*formats.FLOATS, formats.UINT8)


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

    @property
    def widths(self) -> tuple[int, int]:
        """In vectors."""
        return self.narrow, self.narrow + bool(self.wide)

    def spans(self, lanes: int) -> list[tuple[int, int]]:
        """The first column and the width of each."""
        return [
            ((index * self.narrow + min(index, self.wide)) * lanes, (self.narrow + (index < self.wide)) * lanes)
            for index in range(self.number)
        ]


def panel_at(code: Code, index: Term, narrow: Term, wide: Term) -> tuple[Term, Term]:
    """A panel's first column, and its width in vectors."""
    return (index * narrow + index.at_most(wide)) * code.lanes, (index < wide).to(I64) + narrow


def panel_of(code: Code, column: Term, narrow: Term, wide: Term) -> Term:
    """The index of the panel that holds a column."""
    vector, in_wide = column // code.lanes, wide * (narrow + 1)
    return (vector < in_wide).select(vector // (narrow + 1), wide + (vector - in_wide) // narrow)


@dataclass(frozen=True)
class Weights:
    """A stack of matrices. The first axis of `values`, `starts` and `column_scales` runs over the stack.

    `starts` holds a word for each column: what its sum starts from or, for bytes, the sum of its weights. Bytes that do
    not fit a signed one are stored less a number for each column, and these numbers follow the sums in `starts`.
    Paired weights are stored divided by `row_scales` and `column_scales`.
    With an `order`, the terms of a column are those of the input at these positions, where -1 stands for a zero.
    """

    kernel: Microkernel
    depth: int
    columns: int
    panels: Panels
    values: np.ndarray
    starts: np.ndarray | None = None
    row_scales: np.ndarray | None = None
    column_scales: np.ndarray | None = None
    least_spread: np.ndarray | None = None
    order: np.ndarray | None = None

    @property
    def is_shifted(self) -> bool:
        return self.starts is not None and self.starts.shape[1] > self._padded_columns

    @property
    def starts_stride(self) -> int:
        return 0 if self.starts is None else self.starts.strides[0]

    @property
    def packed_depth(self) -> int:
        return self.depth if self.order is None else len(self.order)

    @property
    def _padded_columns(self) -> int:
        return self.values[0].nbytes // self.kernel.column_bytes(self.packed_depth)


Packed = tuple[Microkernel, Arrays]


def keep_weights(store: Store, source: Hashable, depth: int, columns: int, pack: Callable[[], Packed]) -> Weights:
    """Pack once for each `source`. The microkernel depends on the values, so a compiled file records it."""

    def with_kernel() -> Arrays:
        kernel, arrays = pack()
        return {**arrays, "kernel": _encode(kernel)}

    arrays = dict(store.keep(source, with_kernel))
    return weights_of(store, depth, columns, (_decode(arrays.pop("kernel")), arrays))


def weights_of(store: Store, depth: int, columns: int, packed: Packed) -> Weights:
    kernel, arrays = packed
    return Weights(kernel, depth, columns, Panels.covering(columns, store.machine.lanes, kernel.vectors), **arrays)


def _encode(kernel: Microkernel) -> np.ndarray:
    def row_of(item: Microkernel) -> tuple[str, str, str]:
        return item.instruction_set.name, item.activations.name, item.weights.name

    blocks = kernel.weights.blocks
    layout = (blocks.size, *map(_HEADER_FORMATS.index, filter(None, (blocks.scales, blocks.zeros)))) if blocks else ()
    return np.array([list(map(row_of, MICROKERNELS)).index(row_of(kernel)), *layout], np.int64)


def _decode(numbers: np.ndarray) -> Microkernel:
    row, *layout = numbers.tolist()
    kernel = MICROKERNELS[row]
    if not layout:
        return kernel
    size, scales, *zeros = layout
    blocks = Blocks(size, _HEADER_FORMATS[scales], _HEADER_FORMATS[zeros[0]] if zeros else None)
    return replace(kernel, weights=replace(kernel.weights, blocks=blocks))


def copy_to_panels(store: Store, matrix: np.ndarray, packed: np.ndarray, column_bytes: int, panels: Panels) -> None:
    """Each element of the matrix fills a lane. `packed` is zeroed, and has `column_bytes` for each column."""
    (depth, columns), (row_stride, column_stride), size = matrix.shape, matrix.strides, matrix.itemsize
    source, target = matrix.ctypes.data, packed.ctypes.data
    for first, width in panels.spans(store.machine.lanes):
        reads = source + first * column_stride, row_stride, column_stride
        writes = target + first * column_bytes, width * size, size
        store.run(copy_matrix, (size,), *reads, *writes, depth, min(width, columns - first))
