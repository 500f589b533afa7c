"""Compares a microkernel with NumPy before its first use, if no test has run it on its own hardware."""

import dataclasses
import warnings

import numpy as np

from graphweld.errors import GraphweldWarning
from graphweld.kernels.formulas.builder import FormulaBuilder
from graphweld.kernels.kernel import Call, Word
from graphweld.kernels.language.jit import native_function
from graphweld.kernels.machine import Machine
from graphweld.kernels.memory import allocate, divide_up, round_up
from graphweld.kernels.microkernels.activations import GROUP
from graphweld.kernels.microkernels.microkernel import Microkernel
from graphweld.kernels.nodes import Value
from graphweld.kernels.products.multiplier import STREAMED_SIZE, Multiplier
from graphweld.kernels.products.packing import pack_blocks, pack_matrices
from graphweld.kernels.products.panels import weights_of
from graphweld.kernels.store import Arrays, Store
from graphweld.kernels.tensors import Tensor
from graphweld.operators.block_matrix import BlockMatrix

_TOLERANCE = 1e-4
_verdicts: dict[tuple[Machine, Microkernel], bool] = {}


def is_sound(store: Store, kernel: Microkernel) -> bool:
    if not kernel.checks_itself:
        return True
    key = store.machine, kernel
    if key not in _verdicts:
        _verdicts[key] = agrees_with_numpy(dataclasses.replace(store, threads=1, packed={}, code={}), kernel)
        if not _verdicts[key]:
            message = f"the {kernel.name} product for {kernel.instruction_set.name} differs from NumPy on this CPU"
            warnings.warn(f"{message}, so a slower one is used", GraphweldWarning, stacklevel=1)
    return _verdicts[key]


def agrees_with_numpy(store: Store, kernel: Microkernel) -> bool:
    """On tiles of every height, and enough rows to unpack the panel. The operands suffer no rounding in any format."""
    # Seven panels leave a lone row a whole round of streams and a short one.
    random, columns = np.random.default_rng(0), kernel.vectors * store.machine.lanes * 7
    depth = round_up(divide_up(STREAMED_SIZE, columns), 256)  # whole blocks of any size
    arrays, right = _sample_weights(store, kernel, random, depth, columns)
    if arrays is None:
        return False
    left = random.integers(-127, 128, (2 * kernel.rows + 2, depth))
    left[:, :: GROUP // 2], left[1] = 127, 127  # every group gets a scale of 1, and a sum as large as can be
    if kernel.activations.sums_integers:
        left[0] = -128
    left[-1, 1:] = 0  # a paired product falls back
    stored = left.astype(np.int8 if kernel.activations.sums_integers else np.float32)
    builder, result = FormulaBuilder(-1), Value("product")
    builder.define(result, builder.add("source"))
    weights = weights_of(store, depth, columns, (kernel, arrays))
    multiplier = Multiplier(store, weights, stored.dtype, builder.finish([result]).expression)
    expected, zero = (left @ right).astype(np.float32), Tensor.of_constant(np.zeros(1, np.int8))
    allowed = (0 if kernel.activations.sums_integers else _TOLERANCE) * (np.abs(left) @ np.abs(right))
    for rows in (*range(1, kernel.rows + 1), len(left) - 1, len(left)):
        out = np.zeros((rows, columns), np.float32)
        output = Tensor.of_constant(out)
        table: list[Word] = [output, *out.strides]
        _run(multiplier.call(Tensor.of_constant(stored), stored.strides[0], rows, table, output, zero_point=zero))
        out *= 1 if weights.column_scales is None else weights.column_scales
        if not (np.abs(out - expected[:rows]) <= allowed[:rows]).all():
            return False
    return True


def _sample_weights(
    store: Store, kernel: Microkernel, random: "np.random.Generator", depth: int, columns: int
) -> tuple[Arrays | None, np.ndarray]:
    stored = kernel.weights
    if stored.blocks is None:
        whole = random.integers(-128, 128, (1, depth, columns))
        whole[..., :2] = -128, 127
        matrix = whole.astype(np.int8) if kernel.activations.sums_integers else whole.astype(np.float32) / 128
        return pack_matrices(store, kernel, matrix), matrix[0].astype(np.float64)
    codes = random.integers(0, 256, (columns, depth * stored.bits // 8), np.uint8)
    codes[0], codes[1] = 0, 255
    scales, zeros = random.integers(0, 1 << stored.bits, (2, columns, depth // stored.blocks.size)).astype(np.float32)
    blocks = BlockMatrix(
        codes,
        stored.bits,
        depth,
        stored.blocks.size,
        scales,
        zeros if stored.blocks.zeros else None,
        levels=stored.levels,
    )
    return pack_blocks(store, kernel, blocks), blocks.dequantized().T.astype(np.float64)


def _run(call: Call) -> None:
    words = [word.buffer.offset + word.offset if isinstance(word, Tensor) else word for word in call.words]
    arguments, scratch = np.array(words, np.int64), allocate(call.scratch)
    scratch[:8] = 255
    for task in range(call.tasks):
        native_function(call.function, 3)(arguments.ctypes.data, task, scratch.ctypes.data)
