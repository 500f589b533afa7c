"""Chooses the microkernel for a constant right-hand matrix, and packs it once for all shapes."""

import math
from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace

import numpy as np
import xxhash

from graphweld.kernels.microkernels import activations, formats
from graphweld.kernels.microkernels.activations import GROUP
from graphweld.kernels.microkernels.formats import Blocks
from graphweld.kernels.microkernels.microkernel import Microkernel
from graphweld.kernels.microkernels.table import float32_microkernel, microkernels_for
from graphweld.kernels.products.packing import narrowed, pack_blocks, pack_matrices
from graphweld.kernels.products.panels import Packed, Weights, keep_weights
from graphweld.kernels.products.self_check import is_sound
from graphweld.kernels.store import Store
from graphweld.operators.block_matrix import BlockMatrix
from graphweld.system.pages import mapping_of

# Below these sizes, balancing the rows costs about what pairing gains.
_PAIRED_COLUMNS, _PAIRED_DEPTH, _PAIRED_SIZE = 64, 48, 8192
# Fewer weights than this stay in a core's cache, where 16 bits gain nothing.
_NARROWED_SIZE = 1 << 16
# This many products of 255 by 128 fit 31 bits.
_DEEPEST_INTEGERS = (1 << 16) - 1
# The shortest block fills a word with 2-bit codes. The longest leaves a choice of where to cut the depth.
_SHORTEST_BLOCK, _LONGEST_BLOCK = 16, 256
_NARROWEST_FIRST = formats.BFLOAT16, formats.FLOAT16, formats.FLOAT32


def float_microkernel(store: Store, depth: int, columns: int) -> Microkernel:
    machine = store.machine
    rows = microkernels_for(machine, activations.BFLOAT16) if store.precision == "bf16" else ()
    large = columns >= _PAIRED_COLUMNS and depth >= _PAIRED_DEPTH and depth * columns >= _PAIRED_SIZE
    if large and "paired_products" not in store.disabled and not store.choice.plain:
        rows += microkernels_for(machine, activations.BALANCED, formats.FLOAT32)
    return rows[0] if rows else float32_microkernel(machine)


def integer_microkernel(store: Store, depth: int) -> Microkernel:
    """For 8-bit input and weights. Where no row sums them exactly, they are multiplied as float32."""
    kinds = (activations.UINT8, activations.INT8, activations.INT16) if depth <= _DEEPEST_INTEGERS else ()
    rows = (row for kind in kinds for row in microkernels_for(store.machine, kind) if is_sound(store, row))
    return next(rows, float32_microkernel(store.machine))


def pack_weights(
    store: Store,
    source: Hashable,
    shape: tuple[int, int, int],
    read: Callable[[], np.ndarray],
    wanted: Microkernel | None = None,
    *,
    may_narrow: bool = False,
    is_view: bool = False,
) -> Weights:
    """`read` gives an array of `shape`: matrices, depth, columns. Weights that do not suit `wanted` get plain float32.

    With `may_narrow`, floats that 16 bits hold exactly are stored so. Only a `Multiplier` reads those.
    `is_view` says that the array is a view of a constant, so that its place in memory identifies it.
    """
    plain = float32_microkernel(store.machine)
    kernels, may_narrow = dict.fromkeys((wanted or plain, plain)), may_narrow and math.prod(shape) >= _NARROWED_SIZE

    def candidates(matrices: np.ndarray) -> Iterator[Microkernel]:
        yield from (kernel for kernel in kernels if kernel.weights != formats.FLOAT32)
        sample = matrices[0, :: shape[1] // 16 + 1, :: shape[2] // 16 + 1]
        for narrow in _NARROWEST_FIRST[:-1] if may_narrow else ():
            if narrowed(store, sample, narrow) is not None:
                for kernel in kernels:
                    yield from microkernels_for(store.machine, kernel.activations, narrow)[:1]
        yield from (kernel for kernel in kernels if kernel.weights == formats.FLOAT32)

    def pack() -> Packed:
        matrices = read()
        place = matrices.ctypes.data, matrices.shape, matrices.strides[1:], matrices.dtype
        if is_view and (wanted or plain).weights == formats.FLOAT32 and place in store.alike:
            return store.alike[place]
        sound = (kernel for kernel in candidates(matrices) if is_sound(store, kernel))
        kernel, arrays = next((item, arrays) for item in sound if (arrays := pack_matrices(store, item, matrices)))
        if is_view and kernel.activations == activations.FLOAT32:
            store.alike[place] = kernel, arrays
        return kernel, arrays

    return keep_weights(store, (source, wanted, may_narrow), *shape[1:], pack)


def pack_block_weights(
    store: Store, source: Hashable, depth: int, columns: int, read: Callable[[], BlockMatrix], in_8_bits: bool
) -> Weights:
    """`in_8_bits` allows the activations to be rounded to 8 bits."""

    def pack() -> Packed:
        matrix, order = _in_whole_blocks(read())
        scales = next(item for item in _NARROWEST_FIRST if narrowed(store, matrix.scales, item) is not None)
        zeros = None
        if matrix.zeros is not None and (matrix.zeros != 1 << (matrix.bits - 1)).any():
            zeros = formats.FLOAT32 if narrowed(store, matrix.zeros, formats.UINT8) is None else formats.UINT8
        stored = next(item for item in formats.WIDENED if (item.code_bits, item.levels) == (matrix.bits, matrix.levels))
        stored = replace(stored, blocks=Blocks(matrix.block_size, scales, zeros))
        rows = microkernels_for(store.machine, activations.INT8_GROUPS, stored) if in_8_bits else ()
        rows += microkernels_for(store.machine, activations.FLOAT32, stored)
        kernel = next(row for row in rows if is_sound(store, row))
        key = stored, kernel.vectors, *map(_identity, (matrix.codes, matrix.scales, matrix.zeros if zeros else None))
        if key not in store.alike:
            store.alike[key] = kernel, pack_blocks(store, kernel, matrix)
        return kernel, {**store.alike[key][1], **({} if order is None else {"order": order})}

    return keep_weights(store, (source, in_8_bits), depth, columns, pack)


def _identity(array: np.ndarray | None) -> Hashable:
    """An array in a file is known by its place, which saves reading it, and any other by its contents."""
    if array is None:
        return None
    if mapping_of(array) is not None:
        return array.ctypes.data, array.shape, array.strides
    return array.shape, xxhash.xxh3_128_intdigest(np.ascontiguousarray(array).data)


def _in_whole_blocks(matrix: BlockMatrix) -> tuple[BlockMatrix, np.ndarray | None]:
    """The matrix in blocks that microkernels take, and `Weights.order` if that took padding or moving terms."""
    blocks = matrix.block_of_terms()
    counts = np.bincount(blocks)
    sizes = [_LONGEST_BLOCK >> halvings for halvings in range((_LONGEST_BLOCK // _SHORTEST_BLOCK).bit_length())]
    # A block's scale takes about as many bytes as 4 of its terms, and a short group costs time.
    size = min(sizes, key=lambda size: (-(-counts // size)).sum() * (size + (4 if size >= GROUP else 8)))
    pieces = -(-counts // size)
    owners = np.repeat(np.arange(len(counts)), pieces)
    terms = np.argsort(blocks, kind="stable")
    order = np.full(len(owners) * size, -1, np.int32)
    padding = pieces * size - counts
    order[np.arange(matrix.depth) + np.repeat(np.cumsum(padding) - padding, counts)] = terms
    stays = np.array_equal(order[: matrix.depth], np.arange(matrix.depth))
    if stays and matrix.codes.shape[1] * 8 >= len(order) * matrix.bits:
        codes = matrix.codes[:, : len(order) * matrix.bits // 8]
    else:
        codes = matrix.select_terms(order)
    spread = slice(None) if np.array_equal(owners, np.arange(matrix.scales.shape[1])) else owners
    zeros = None if matrix.zeros is None else matrix.zeros[:, spread]
    whole = BlockMatrix(codes, matrix.bits, len(order), size, matrix.scales[:, spread], zeros, levels=matrix.levels)
    return whole, None if stays and len(order) == matrix.depth else order
