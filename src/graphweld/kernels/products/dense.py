"""MatMul and Gemm, with any element-wise epilogue."""

import math
from collections.abc import Mapping

import numpy as np

from graphweld.kernels.kernel import Declined, Kernel, NotApplicable, Planner
from graphweld.kernels.nodes import Node, Value
from graphweld.kernels.products.gemm import batch_table
from graphweld.kernels.products.layer import Layer
from graphweld.kernels.products.multiplier import Multiplier, odd_pitch
from graphweld.kernels.products.panels import Weights
from graphweld.kernels.products.stored import stored_behind, stored_in_operator
from graphweld.kernels.products.transposed import TransposedProduct
from graphweld.kernels.products.weights import pack_weights
from graphweld.kernels.store import Store
from graphweld.kernels.tensors import Shape, Tensor, broadcast_shapes, merge_axes

_ANCHORS = ("Gemm", "MatMul")
BLOCK_PRODUCTS = ("com.microsoft::MatMulBnb4", "com.microsoft::MatMulNBits")
# The `accuracy_level` that allows 8-bit activations.
INT8_LEVEL = 4


def _operand(layer: Layer, planner: Planner, value: Value, transposed_by: str) -> Tensor:
    tensor = planner.tensor(value)
    if not tensor.shape or (layer.anchor.op.type == "Gemm" and len(tensor.shape) != 2):
        raise Declined(f"{value.name} has rank {len(tensor.shape)}")
    return tensor.swapped() if layer.attributes.get(transposed_by) else tensor


def as_rows(planner: Planner, tensor: Tensor) -> tuple[Tensor, int]:
    """The tensor as evenly spaced, dense rows, and their pitch."""
    rows = merge_axes(tensor.shape[:-1], [tensor.strides[:-1]])
    if len(rows) > 1 or not tensor.has_dense_rows():
        return planner.arranged(tensor), tensor.shape[-1] * tensor.dtype.itemsize
    return tensor, rows[0][1][0] if rows else 0


def _as_spaced_rows(planner: Planner, tensor: Tensor) -> tuple[Tensor, int]:
    """Like `as_rows`. A transposed matrix is copied anyway, so its rows can be kept from competing for cache sets."""
    depth, size = tensor.shape[-1], tensor.dtype.itemsize
    if len(tensor.shape) != 2 or tensor.has_dense_rows() or type(depth) is not int:
        return as_rows(planner, tensor)
    pitch = odd_pitch(depth * size)
    rows = planner.allocate((tensor.shape[0], pitch // size), tensor.dtype).narrowed(1, 0, depth)
    planner.copy(tensor, rows)
    return rows, pitch


class Dense(Kernel):
    """The weights are one constant matrix."""

    def __init__(self, node: Node, store: Store) -> None:
        self._layer, weights = self._read(node, store)
        self._depth, self._columns = weights.depth, weights.columns
        scales = None if weights.column_scales is None else weights.column_scales[0, : weights.columns]
        self._formula = self._layer.epilogue(0, scales)
        self._multiplier = Multiplier(store, weights, self._layer.data.dtype, self._formula.expression)
        self.name = f"dense {weights.kernel.name}"

    def _read(self, node: Node, store: Store) -> tuple[Layer, Weights]:
        layer = Layer(node, _ANCHORS)
        array, transposed = layer.weights.stored.constant, bool(layer.attributes.get("transB"))
        if array is None or array.ndim != 2:
            raise NotApplicable(f"{layer.weights.stored.name} is not a constant matrix")
        layer.weights.require_constant(0 if transposed else 1)
        depth, columns = array.shape[::-1] if transposed else array.shape
        weights = pack_weights(
            store,
            (layer.weights, transposed),
            (1, depth, columns),
            lambda: (layer.weights.read().T if transposed else layer.weights.read())[None],
            layer.microkernel(store, depth, columns),
            may_narrow=True,
            is_view=layer.weights.zero_point is None,
        )
        layer.weights.let_go()
        return layer, weights

    def plan(self, planner: Planner) -> Mapping[Value, Tensor]:
        left = _operand(self._layer, planner, self._layer.data.stored, "transA")
        if left.shape[-1] != self._depth:
            raise ValueError("the operands do not fit")
        shape = (*left.shape[:-1], self._columns)
        table, output = self._formula.epilogue(planner, shape, range(len(shape)))
        zero_point = self._layer.data.zero_tensor(planner)
        rows = math.prod(shape[:-1])
        planner.call(self._multiplier.call(*as_rows(planner, left), rows, table, output, zero_point=zero_point))
        return {self._formula.outputs[0]: output}


class PackedDense(Dense):
    """The weights are stored in blocks or in 16 bits, and are never widened as a whole."""

    def _read(self, node: Node, store: Store) -> tuple[Layer, Weights]:
        layer = Layer(node, (*_ANCHORS, *BLOCK_PRODUCTS), reads_weights=False)
        if layer.data.scale:
            raise Declined("the input of a product with packed weights is quantized")
        if layer.anchor.op.name in BLOCK_PRODUCTS:
            stored = stored_in_operator(layer.anchor)
        else:
            stored = stored_behind(layer.weights.stored, layer.producers, bool(layer.attributes.get("transB")))
        return layer, stored.pack(store, node, in_8_bits=layer.attributes.get("accuracy_level") == INT8_LEVEL)


class BatchedProduct(Kernel):
    """Both sides may be computed, and may be stacks of matrices."""

    name = "matmul f32"

    def __init__(self, node: Node, store: Store) -> None:
        self._layer = layer = Layer(node, _ANCHORS)
        if layer.data.scale or layer.weights.scale:
            raise Declined("a quantized product needs one constant matrix of weights, with a scale for each column")
        self._formula = layer.epilogue()
        self._multiplier = Multiplier(store, None, layer.data.dtype, self._formula.expression)
        self._transposed = TransposedProduct(layer, store) if TransposedProduct.may_pay(layer) else None

    def plan(self, planner: Planner) -> Mapping[Value, Tensor]:
        left = _operand(self._layer, planner, self._layer.data.stored, "transA")
        right = _operand(self._layer, planner, self._layer.weights.stored, "transB")
        rows, columns = left.shape[-2:-1], right.shape[-1:]
        if len(right.shape) == 1:
            if self._formula.operands:
                raise Declined("the right side is a vector")
            right, columns = right.view((*right.shape, 1), (*right.strides, right.dtype.itemsize)), ()
        if left.shape[-1] != right.shape[-2] or not left.size or not right.size or (not rows and len(right.shape) > 2):
            raise ValueError("the operands do not fit, or a vector meets a stack of matrices")
        stack = broadcast_shapes(left.shape[:-2], right.shape[:-2])
        shape = (*stack, *rows, right.shape[-1])
        if self._transposed and self._transposed.pays(left, right):
            return self._transposed.plan(planner, left, right)
        table, output = self._formula.epilogue(planner, shape, range(len(shape)))
        if math.prod(right.shape[:-2]) == 1:
            count = math.prod(shape[:-1])
            packed = self._multiplier.pack_right(planner, right, count)
            call = self._multiplier.call(
                *_as_spaced_rows(planner, left), count, table, output, right=right, packed=packed
            )
        else:
            left = left if left.has_dense_rows() else planner.arranged(left)
            first_rows = np.arange(math.prod(stack)) * rows[0]
            batches = batch_table(left=_offsets(left, stack), right=_offsets(right, stack), first_row=first_rows)
            call = self._multiplier.call(
                left, left.strides[-2], rows[0], table, output, right=right, batches=planner.constant(batches)
            )
        planner.call(call)
        return {self._formula.outputs[0]: output if columns else output.view(shape[:-1], output.strides[:-1])}


def _offsets(tensor: Tensor, stack: Shape) -> np.ndarray:
    strides = tensor.broadcast((*stack, *tensor.shape[-2:])).strides[:-2]
    return np.array(strides, np.int64) @ np.indices(stack).reshape(len(stack), -1)
