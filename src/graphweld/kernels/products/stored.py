"""Reads weights that the model stores in fewer bits than it computes with, without widening them."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from graphweld.kernels.kernel import Declined, input_at, required
from graphweld.kernels.nodes import Node, Value
from graphweld.kernels.products.panels import Weights
from graphweld.kernels.products.weights import float_microkernel, pack_block_weights, pack_weights
from graphweld.kernels.store import Store
from graphweld.operators.axes import normalize_axis
from graphweld.operators.block_matrix import BlockMatrix
from graphweld.operators.microsoft.block_quantized import StoredMatrix, bnb4_matrix, nbits_matrix, table_matrix
from graphweld.system.pages import release

_CODES = ("int2", "uint2", "int4", "uint4", "int8", "uint8")


class Stored(NamedTuple):
    """`matrix` is in blocks, or an array of floats with the axes depth and column. `values` are its constants."""

    matrix: StoredMatrix | np.ndarray
    values: Sequence[Value | None]

    def pack(self, store: Store, reader: Node, *, in_8_bits: bool = False, exactly: bool = False) -> Weights:
        """With `exactly`, floats are stored as they are, whatever the session's precision."""
        matrix = self.matrix
        if 0 in (matrix.shape if isinstance(matrix, np.ndarray) else matrix[:2]):
            raise Declined("the weights are empty")
        if isinstance(matrix, np.ndarray):
            wanted, stack = None if exactly else float_microkernel(store, *matrix.shape), matrix[None]
            weights = pack_weights(store, reader, stack.shape, stack.view, wanted, may_narrow=True, is_view=True)
        else:
            weights = pack_block_weights(store, reader, *matrix, in_8_bits)
        for array in _arrays(self.values):
            if array is not None:
                release(array)
        return weights


def stored_in_operator(node: Node) -> Stored:
    """The weights of MatMulNBits, MatMulBnb4 or GatherBlockQuantized."""
    if node.op.type == "GatherBlockQuantized":
        values = [required(input_at(node, 0)), required(input_at(node, 2)), input_at(node, 3)]
        matrix = table_matrix(node.op, *_arrays(values))
        if matrix is None:
            raise Declined("the table is not a matrix whose rows are gathered and are cut into blocks")
        return Stored(matrix, values)
    values = [required(input_at(node, 1)), required(input_at(node, 2)), *node.inputs[3:5]]
    if not node.op.attributes.get("transB", 1):
        raise Declined("without transB, the blocks do not lie along the sums")
    return Stored((nbits_matrix if node.op.type == "MatMulNBits" else bnb4_matrix)(node.op, *_arrays(values)), values)


def stored_behind(value: Value, producers: Mapping[Value | None, Node], transposed: bool) -> Stored:
    """A matrix that is a constant or is dequantized, and then perhaps widened and transposed."""
    while (node := producers.get(value)) is not None and node.op.type != "DequantizeLinear":
        if node.op.type == "Transpose":
            transposed ^= tuple(node.op.attributes.get("perm") or (1, 0)) == (1, 0)
        elif node.op.type != "Cast" or value.dtype != np.float32:
            raise Declined(f"{value.name} is computed inside the group")
        value = required(node.inputs[0])
    values = [value] if node is None else [required(node.inputs[0]), required(input_at(node, 1)), input_at(node, 2)]
    matrix, *parameters = _arrays(values)
    if matrix.ndim != 2 or matrix.dtype.name not in (("bfloat16", "float16", "float32") if node is None else _CODES):
        raise Declined(f"{value.name} is not a matrix of floats or of integers of at most 8 bits")
    if node is None:
        return Stored(matrix.T if transposed else matrix, values)
    return Stored(_dequantized(node, matrix, *parameters, depth_axis=int(transposed)), values)


def _dequantized(
    node: Node, codes: np.ndarray, scales: np.ndarray, zeros: np.ndarray | None, *, depth_axis: int
) -> StoredMatrix:
    axis, size = normalize_axis(node.op.attributes.get("axis", 1), 2), node.op.attributes.get("block_size", 0)
    depth, columns = codes.shape[depth_axis], codes.shape[1 - depth_axis]
    if zeros is not None and (zeros.size, zeros.dtype) != (scales.size, codes.dtype):
        raise Declined(f"the zero points of {node.name} do not fit its scales and codes")

    def by_column(array: np.ndarray) -> np.ndarray:
        return array if depth_axis else array.T

    if scales.size == 1 or (size == 0 and axis != depth_axis and scales.shape == (columns,)):
        size, scales = max(depth, 1), np.broadcast_to(scales.reshape(-1, 1), (columns, 1))
        zeros = None if zeros is None else np.broadcast_to(zeros.reshape(-1, 1), (columns, 1))
    elif size > 0 and axis == depth_axis and by_column(scales).shape == (columns, -(-depth // size)):
        scales, zeros = by_column(scales), None if zeros is None else by_column(zeros.reshape(scales.shape))
    else:
        raise Declined(f"the scales of {node.name} are not for blocks along the sums, or for whole columns")
    return StoredMatrix(depth, columns, lambda: BlockMatrix.of_integers(by_column(codes), size, scales, zeros))


def _arrays(values: Sequence[Value | None]) -> list:
    for value in filter(None, values):
        if value.constant is None:
            raise Declined(f"{value.name} is not a constant")
    return [value and value.constant for value in values]
