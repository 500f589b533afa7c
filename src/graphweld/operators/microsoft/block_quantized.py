"""Products and look-ups on weights that are quantized in blocks."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from graphweld.operators.axes import normalize_axis
from graphweld.operators.block_matrix import FP4_LEVELS, NF4_LEVELS, BlockMatrix, pack_codes, unpack_codes
from graphweld.operators.dtypes import widened
from graphweld.operators.op import Op
from graphweld.operators.record import Compute, Operator
from graphweld.operators.registry import define, required
from graphweld.operators.signatures import Signature

if TYPE_CHECKING:
    from graphweld.graph.inference.facts import Call
    from graphweld.operators.shapes import PartialShape

_BITS = (2, 4, 8)


class StoredMatrix(NamedTuple):
    """Weights whose shapes have been checked. Their values stay untouched until they are read."""

    depth: int
    columns: int
    read: Callable[[], BlockMatrix]


def _sizes(op: Op) -> tuple[int, int, int]:
    depth, columns, block = (required(op, name) for name in ("K", "N", "block_size"))
    if min(depth, columns) < 0 or block < 1:
        raise ValueError(f"K is {depth}, N is {columns} and block_size is {block}, but they must be positive")
    return depth, columns, block


def _check(name: str, array: np.ndarray, *shape: int, dtype: type | None = None) -> None:
    """Older files flatten these arrays, so only the number of elements counts."""
    if array.size != math.prod(shape):
        raise ValueError(f"{name} has shape {list(array.shape)}, but must have shape {list(shape)}")
    if dtype is not None and array.dtype != dtype:
        raise ValueError(f"{name} is {array.dtype}, but must be {np.dtype(dtype)}")


def _floats(array: np.ndarray, *shape: int) -> np.ndarray:
    return np.asarray(array, np.float32).reshape(shape)


def nbits_matrix(op: Op, codes: np.ndarray, scales: np.ndarray, zeros: Any = None, blocks: Any = None) -> StoredMatrix:
    (depth, columns, size), bits = _sizes(op), op.attributes.get("bits", 4)
    if bits not in _BITS or size * bits % 8:
        raise ValueError(f"bits is {bits} and block_size is {size}, but a block must fill bytes with 2, 4 or 8 bits")
    count = -(-depth // size)
    _check("B", codes, columns, count, size * bits // 8, dtype=np.uint8)
    _check("scales", scales, columns, count)
    is_packed = zeros is not None and zeros.dtype == np.uint8
    zero_count = -(-count * bits // 8) if is_packed else count
    if zeros is not None:
        _check("zero_points", zeros, columns, zero_count)
    if blocks is not None:
        if blocks.shape not in ((depth,), (count * size,)) or blocks.dtype.kind != "i":
            raise ValueError(
                f"g_idx has shape {list(blocks.shape)}, but must hold an integer for each of {depth} terms"
            )
        blocks = blocks[:depth]
        if ((blocks < 0) | (blocks >= count)).any():
            raise ValueError(f"g_idx has a value that is not between 0 and {count - 1}")

    def read() -> BlockMatrix:
        points = unpack_codes(zeros.reshape(columns, zero_count), bits)[:, :count] if is_packed else zeros
        points = None if points is None else _floats(points, columns, count)
        packed = codes.reshape(columns, count * size * bits // 8)
        return BlockMatrix(packed, bits, depth, size, _floats(scales, columns, count), points, blocks)

    return StoredMatrix(depth, columns, read)


def _multiply(x: np.ndarray, weights: np.ndarray) -> np.ndarray:
    if x.shape[-1:] != weights.shape[:1]:
        raise ValueError(f"A has shape {list(x.shape)}, but the weights take {len(weights)} terms")
    return x @ weights


def _matmul_nbits(op: Op) -> Compute:
    def run(x: np.ndarray, codes: np.ndarray, scales: np.ndarray, *optional: Any) -> np.ndarray:
        zeros, blocks, bias = (*optional, None, None, None)[:3]
        depth, columns, _ = _sizes(op)
        if bias is not None:
            _check("bias", bias, columns)
        # Empty weights stand for a projection that is left out.
        weights = nbits_matrix(op, codes, scales, zeros, blocks).read().dequantized().T if codes.size else None
        result = _multiply(x, np.zeros((depth, columns), np.float32) if weights is None else weights)
        return result if bias is None else result + bias.ravel()

    return widened(run)


def bnb4_matrix(op: Op, codes: np.ndarray, scales: np.ndarray) -> StoredMatrix:
    """Its blocks run on from one column into the next, and a byte has its first code in the high bits."""
    (depth, columns, size), levels = _sizes(op), (FP4_LEVELS, NF4_LEVELS)[required(op, "quant_type")]
    _check("B", codes, -(-depth * columns // 2), dtype=np.uint8)
    _check("absmax", scales, -(-depth * columns // size))

    def read() -> BlockMatrix:
        swapped, run = (codes >> 4 | codes << 4).ravel(), math.gcd(depth, size)
        if depth % 2:
            swapped = pack_codes(unpack_codes(swapped, 4)[: depth * columns].reshape(columns, depth), 4)
        spread = np.repeat(scales.ravel(), size // run)[: depth * columns // run]
        packed = swapped.reshape(columns, -(-depth // 2))
        return BlockMatrix(packed, 4, depth, run, _floats(spread, columns, depth // run), levels=levels)

    return StoredMatrix(depth, columns, read)


def _matmul_bnb4(op: Op) -> Compute:
    def run(x: np.ndarray, codes: np.ndarray, scales: np.ndarray) -> np.ndarray:
        weights = bnb4_matrix(op, codes, scales).read().dequantized()
        return _multiply(x, weights.T if op.attributes.get("transB", 1) else weights)

    return widened(run)


def _product_shape(call: Call) -> PartialShape:
    return (*call.shape()[:-1], call.attribute("N" if call.attribute("transB", 1) else "K"))


def _table_layout(op: Op, data: np.ndarray, scales: np.ndarray, zeros: Any) -> tuple[int, int, int, int]:
    """The gathered axis, the quantized axis, the size of a block, and how many codes an element of `data` holds."""
    gathered, quantized = (
        normalize_axis(op.attributes.get(name, default), data.ndim)
        for name, default in (("gather_axis", 0), ("quantize_axis", 1))
    )
    size, bits, is_bytes = op.attributes.get("block_size", 128), op.attributes.get("bits", 4), data.dtype == np.uint8
    if data.dtype.name not in ("int4", "uint4", "uint8") or bits not in (_BITS if is_bytes else (4,)) or size < 1:
        raise ValueError(f"data of type {data.dtype} with bits={bits} and block_size={size} is not supported")
    if is_bytes and (gathered, quantized) != (0, data.ndim - 1 or None):
        raise ValueError("uint8 data must be gathered along its first axis and quantized along its last")
    per_element, shape = 8 // bits if is_bytes else 1, list(data.shape)
    shape[quantized] = -(-shape[quantized] * per_element // size)
    if list(scales.shape) != shape:
        raise ValueError(f"scales has shape {list(scales.shape)}, but must have shape {shape}")
    shape[quantized] = -(-shape[quantized] // per_element)
    if zeros is not None and (list(zeros.shape), zeros.dtype) != (shape, data.dtype):
        raise ValueError(f"zero_points is {zeros.dtype} {list(zeros.shape)}, but must be {data.dtype} {shape}")
    return gathered, quantized, size, per_element


def table_matrix(op: Op, data: np.ndarray, scales: np.ndarray, zeros: Any = None) -> StoredMatrix | None:
    """The rows of a table as the columns of a matrix, if it has two axes and its blocks lie along the rows."""
    gathered, quantized, size, per_element = _table_layout(op, data, scales, zeros)
    if (data.ndim, gathered, quantized) != (2, 0, 1):
        return None
    if data.dtype != np.uint8:
        return StoredMatrix(data.shape[1], len(data), lambda: BlockMatrix.of_integers(data, size, scales, zeros))
    bits, depth = 8 // per_element, data.shape[1] * per_element

    def read() -> BlockMatrix:
        points = None if zeros is None else _floats(unpack_codes(zeros, bits)[:, : scales.shape[1]], *scales.shape)
        return BlockMatrix(data, bits, depth, size, _floats(scales, *scales.shape), points)

    return StoredMatrix(depth, len(data), read)


def _gather_block_quantized(op: Op) -> Compute:
    def run(data: np.ndarray, indices: np.ndarray, scales: np.ndarray, zeros: Any = None) -> np.ndarray:
        gathered, quantized, size, per_element = _table_layout(op, data, scales, zeros)
        count, bits = data.shape[gathered], 8 // per_element
        is_inside = (indices >= -count) & (indices < count)
        rows = np.where(is_inside, indices, 0).ravel() % max(count, 1)

        def picked(array: np.ndarray, is_codes: bool, in_blocks: bool) -> np.ndarray:
            array = array.take(rows // size if in_blocks and gathered == quantized else rows, gathered)
            array = unpack_codes(array, bits) if is_codes and per_element > 1 else array
            if in_blocks and gathered != quantized:
                array = array.take(np.arange(data.shape[quantized] * per_element) // size, quantized)
            return array.astype(np.float32)

        default = 2 ** (bits - 1) if data.dtype == np.uint8 else 0
        result = picked(data, True, False) - (default if zeros is None else picked(zeros, True, True))
        result *= picked(scales, False, True)
        result[(slice(None),) * gathered + (~is_inside.ravel(),)] = 0
        shape = (*result.shape[:gathered], *indices.shape, *result.shape[gathered + 1 :])
        return result.reshape(shape).astype(scales.dtype)

    return run


def _gathered_shape(call: Call) -> PartialShape:
    shape, dtype = list(call.shape()), call.fact(0).dtype
    axis = normalize_axis(call.attribute("gather_axis", 0), len(shape))
    if dtype is None or shape[-1] is None:
        return (*shape[:axis], *call.shape(1), *[None] * (len(shape) - axis - 1))
    shape[-1] *= 8 // call.attribute("bits", 4) if dtype.name == "UINT8" else 1
    return (*shape[:axis], *call.shape(1), *shape[axis + 1 :])


define(
    Operator(
        "com.microsoft::MatMulNBits",
        bind=_matmul_nbits,
        shape=_product_shape,
        signature=Signature(6, "K N accuracy_level block_size", {"bits": _BITS, "weight_prepacked": (0,)}),
    ),
    Operator(
        "com.microsoft::MatMulBnb4",
        bind=_matmul_bnb4,
        shape=_product_shape,
        signature=Signature(3, "K N block_size training_mode", {"quant_type": (0, 1), "transB": (0, 1)}),
    ),
    Operator(
        "com.microsoft::GatherBlockQuantized",
        bind=_gather_block_quantized,
        shape=_gathered_shape,
        types=(2,),
        signature=Signature(4, "block_size gather_axis quantize_axis", {"bits": _BITS}),
    ),
)
