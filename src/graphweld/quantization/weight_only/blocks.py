"""Rounds a matrix to blocks of small integers, each with a scale that a short search finds."""

from concurrent.futures import Executor
from typing import NamedTuple

import numpy as np

# What is tried as the code of a block's largest weight, as an offset from the lowest code.
_OFFSETS = {4: (0.0, -1.0, -0.7, -0.35, 0.35, 0.7, 1.0), 8: (0.0, -1.0, -2.0, -3.0)}
# float16 keeps at least five bits of a scale between these.
_SMALLEST_HALF, _LARGEST_HALF = 2.0**-19, 65504.0
_AT_ONCE = 1 << 16  # weights, which then stay in the cache


class Blocks(NamedTuple):
    """As MatMulNBits takes them. `error` is the norm of the change, over the norm of the matrix."""

    codes: np.ndarray  # [rows, blocks, bytes]
    scales: np.ndarray  # [rows, blocks]
    error: float


def round_to_blocks(matrix: np.ndarray, bits: int, size: int, importance: np.ndarray | None, pool: Executor) -> Blocks:
    """Blocks lie along the rows. `importance` weighs each column's squared error."""
    rows, depth = matrix.shape
    padding, count = -depth % size, -(-depth // size)
    step = max(1, _AT_ONCE // depth)
    columns = np.pad(np.ones(depth, np.float32) if importance is None else importance, (0, padding))
    emphasis = np.ascontiguousarray(np.tile(columns, min(step, rows)).reshape(-1, size).T)
    codes, scales = np.empty((rows, count, size * bits // 8), np.uint8), np.empty((rows, count), matrix.dtype)

    def round_rows(start: int) -> tuple[float, float]:
        part = np.pad(matrix[start : start + step].astype(np.float32), ((0, 0), (0, padding)))
        # With a block in each column, sums over blocks are sums of whole rows.
        weights = np.ascontiguousarray(part.reshape(-1, size).T)
        with np.errstate(all="ignore"):
            found = _best_scales(weights, emphasis[:, : weights.shape[1]], bits).astype(matrix.dtype)
            levels = _levels(weights, found.astype(np.float32), bits)
        unsigned = (levels + (1 << bits - 1)).astype(np.uint8)
        packed = unsigned if bits == 8 else unsigned[::2] | unsigned[1::2] << 4
        codes[start : start + step] = packed.T.reshape(len(part), count, -1)
        scales[start : start + step] = found.reshape(len(part), count)
        return _energy(levels * found - weights), _energy(weights)

    lost, whole = np.sum(list(pool.map(round_rows, range(0, rows, step))), 0)
    return Blocks(codes, scales, float(np.sqrt(lost / whole)) if whole else 0.0)


def _energy(array: np.ndarray) -> float:
    return float(np.einsum("ij,ij->", array, array, dtype=np.float64))


def _levels(weights: np.ndarray, scales: np.ndarray, bits: int) -> np.ndarray:
    levels = weights / np.where(scales == 0, np.float32(np.inf), scales)
    return np.clip(np.rint(levels, out=levels), -(1 << bits - 1), (1 << bits - 1) - 1, out=levels)


def _best_scales(weights: np.ndarray, emphasis: np.ndarray, bits: int) -> np.ndarray:
    """There is one more code below zero than above, so a scale takes the sign that puts the largest weight there."""
    low, high = weights.min(0), weights.max(0)
    peaks = np.where(-low > high, low, high)
    relative = weights / np.where(peaks == 0, 1, peaks)  # so that no square overflows
    # Large weights matter more than their share: plain squared error, which clips them, raises the perplexity.
    squares = np.square(relative)
    emphasis = emphasis * (squares + squares.mean(0))
    best, least = np.zeros_like(peaks), np.full_like(peaks, np.inf)
    for offset in _OFFSETS[bits]:
        levels = _levels(relative, np.full(1, -1 / ((1 << bits - 1) + offset), np.float32), bits)
        weighted = levels * emphasis
        fitted = np.einsum("ij,ij->j", weighted, relative) / np.einsum("ij,ij->j", weighted, levels)
        scales = _in_half(fitted * peaks)
        levels *= scales / peaks
        levels -= relative
        errors = np.einsum("ij,ij,ij->j", levels, levels, emphasis)
        better = errors < least
        best, least = np.where(better, scales, best), np.where(better, errors, least)
    return best


def _in_half(scales: np.ndarray) -> np.ndarray:
    """Kernels store scales in 16 bits if that holds them exactly."""
    fits = (np.abs(scales) >= _SMALLEST_HALF) & (np.abs(scales) <= _LARGEST_HALF)
    return np.where(fits, scales.astype(np.float16), scales)
