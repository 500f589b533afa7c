"""Lays out a matrix of weights for a given microkernel."""

import math

import numpy as np

from graphweld.kernels.language import F32, I16, I32, Code, Pointer
from graphweld.kernels.memory import allocate, divide_up
from graphweld.kernels.microkernels import formats
from graphweld.kernels.microkernels.formats import WeightFormat
from graphweld.kernels.microkernels.microkernel import Microkernel
from graphweld.kernels.products.pairing import balance_weights
from graphweld.kernels.products.panels import Panels, copy_to_panels
from graphweld.kernels.products.tiles import WORD
from graphweld.kernels.store import Arrays, Store
from graphweld.operators.block_matrix import BlockMatrix

# This many products of 255 by 255 fit 31 bits.
_DEEPEST_NINE_BITS = 1 << 15


def pack_matrices(store: Store, kernel: Microkernel, matrices: np.ndarray) -> Arrays | None:
    """`matrices` has the axes matrix, depth and column. None means that the values do not suit the microkernel."""
    count, depth, columns = matrices.shape
    is_nine_bits = kernel.activations.sums_integers and not -128 <= matrices.min() <= matrices.max() <= 127
    if (is_nine_bits and depth > _DEEPEST_NINE_BITS) or (kernel.is_paired and count > 1):
        return None
    lanes, words = store.machine.lanes, kernel.words(depth)
    panels = Panels.covering(columns, lanes, kernel.vectors)
    shape, arrays = (count, words * panels.vectors * lanes), {}
    if kernel.weights.dtype == "int8":
        matrices, arrays["starts"] = _fit_bytes(matrices, panels.vectors * lanes, is_nine_bits)
    narrows = kernel.weights.narrow is not None
    values = allocate(math.prod(shape) * WORD).view(np.float32).reshape(shape) if narrows else store.zeros(shape, "f4")
    for matrix, packed in zip(matrices, values, strict=True):
        copy_to_panels(store, _as_words(matrix, kernel.weights), packed, words * WORD, panels)
    balanced = balance_weights(store, values, words, panels.spans(lanes)) if kernel.is_paired else {}
    is_fit = balanced is not None
    if narrows:
        wide, values = values, store.zeros(shape, np.uint16)
        is_fit = is_fit and not store.run(narrow_values, (kernel.weights,), wide, values, wide.size)
    if not is_fit:
        store.give_back(values)
        return None
    return {"values": values, **arrays, **(balanced or {})}


def _fit_bytes(matrices: np.ndarray, width: int, shifts_needed: bool) -> tuple[np.ndarray, np.ndarray]:
    """The matrices within signed bytes, and `Weights.starts`."""
    count, _, columns = matrices.shape
    starts = np.zeros((count, 2 * width if shifts_needed else width), np.int32)
    starts[:, :columns] = matrices.sum(1, dtype=np.int32)
    if not shifts_needed:
        return matrices, starts
    shifts = matrices.min(1, keepdims=True).astype(np.int16) + 128
    starts[:, width : width + columns] = shifts[:, 0]
    return matrices - shifts, starts


def _as_words(matrix: np.ndarray, weights: WeightFormat) -> np.ndarray:
    step = weights.terms_per_lane * weights.adjacent_words
    if step == 1:
        return np.asarray(matrix, np.float32)
    import ml_dtypes  # noqa: F401 (NumPy learns the name "bfloat16" from it)

    depth, columns = matrix.shape
    narrow = np.zeros((divide_up(depth, step), columns, step), weights.dtype)
    for term in range(step):
        narrow[: len(range(term, depth, step)), :, term] = matrix[term::step]
    return narrow.view(f"u{WORD * weights.adjacent_words}")[..., 0]


def narrow_values(code: Code, weights: WeightFormat) -> None:
    """Returns 1 unless the format holds every value exactly."""
    source, target, count = code.parameters(3)
    assert weights.narrow is not None and weights.widen is not None
    for at, mask in code.vectors(count):
        value = (Pointer.at(source, F32) + at).load(code.lanes, mask)
        narrow = weights.narrow(code, value)
        with code.when(weights.widen(code, narrow).reinterpret(I32).differs(value.reinterpret(I32)).any()):
            code.leave(1)
        (Pointer.at(target, I16) + at).store(narrow, mask)


def narrowed(store: Store, values: np.ndarray, weights: WeightFormat) -> np.ndarray | None:
    """The values as the format stores them, if it holds them exactly."""
    if weights.narrow is None:
        with np.errstate(invalid="ignore"):
            stored = values.astype(weights.dtype)
        return stored if weights == formats.FLOAT32 or np.array_equal(stored, values) else None
    wide, stored = np.ascontiguousarray(values, np.float32), np.empty(values.shape, np.uint16)
    return None if store.run(narrow_values, (weights,), wide, stored, wide.size) else stored


def pack_blocks(store: Store, kernel: Microkernel, matrix: BlockMatrix) -> Arrays:
    """The matrix has whole blocks of the microkernel's size."""
    lanes, blocks = store.machine.lanes, kernel.weights.blocks
    assert blocks is not None
    columns, count = matrix.scales.shape
    panels = Panels.covering(columns, lanes, kernel.vectors)
    values = store.zeros((1, panels.vectors * lanes * count * kernel.bytes_per_step), np.uint8)
    # Each part has the axes column, block and lane.
    parts = [narrowed(store, matrix.scales, blocks.scales)]
    if blocks.zeros and matrix.zeros is not None:
        parts.append(narrowed(store, matrix.zeros, blocks.zeros))
    parts.append(np.ascontiguousarray(matrix.codes).view(np.uint32))
    first = 0
    for number, vectors in ((panels.wide, panels.narrow + 1), (panels.number - panels.wide, panels.narrow)):
        width, offset = vectors * lanes, 0
        run = values[0, first * count * kernel.bytes_per_step :][: number * width * count * kernel.bytes_per_step]
        run = run.reshape(number, count, width * kernel.bytes_per_step)
        for part in parts:
            assert part is not None
            source = part[first : first + number * width].reshape(-1, count, part.shape[1] // count)
            size = width * source.shape[2] * source.itemsize
            target = run[..., offset : offset + size].view(part.dtype).reshape(number, count, source.shape[2], width)
            whole, rest = divmod(len(source), width)
            target[:whole] = source[: whole * width].reshape(whole, width, *source.shape[1:]).transpose(0, 2, 3, 1)
            if rest:
                target[whole, ..., :rest] = source[whole * width :].transpose(1, 2, 0)
            offset += size
        first += number * width
    return {"values": values}
