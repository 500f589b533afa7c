"""Reads a group that has one product or convolution, the anchor, and element-wise operators around it."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from graphweld.kernels.formulas.builder import EIGHT_BITS, FLOAT, FormulaBuilder
from graphweld.kernels.formulas.expression import REDUCTIONS
from graphweld.kernels.formulas.formula import Formula
from graphweld.kernels.formulas.translate import translate
from graphweld.kernels.kernel import Declined, NotApplicable, Planner, input_at, operators_of, require_float32, required
from graphweld.kernels.microkernels.microkernel import Microkernel
from graphweld.kernels.microkernels.table import float32_microkernel
from graphweld.kernels.nodes import Node, Value
from graphweld.kernels.products.weights import float_microkernel, integer_microkernel
from graphweld.kernels.store import Store
from graphweld.kernels.tensors import Tensor
from graphweld.system.pages import release

_ZERO = Tensor.of_constant(np.zeros(1, np.uint8))
_BIAS_POSITIONS = {"MatMulBnb4": 3, "MatMulNBits": 5}


@dataclass(frozen=True)
class Factor:
    """An input of the anchor. With a `scale` it is stored in 8 bits, and the group dequantizes it."""

    stored: Value
    scale: Value | None = None
    zero_point: Value | None = None
    axis: int = 1

    @property
    def dtype(self) -> np.dtype:
        return self.stored.dtype or FLOAT

    def zero_tensor(self, planner: Planner) -> Tensor:
        """The zero point of a factor that has one for the whole tensor."""
        for value in (self.scale, self.zero_point):
            if value is not None and planner.tensor(value).size != 1:
                raise Declined(f"{value.name} is not a single number")
        return _ZERO if self.zero_point is None else planner.tensor(self.zero_point)

    def read(self) -> np.ndarray:
        """The constant's values. For 8 bits the zero point is taken off, and the scale is left to the epilogue."""
        array, zero = self.stored.constant, None if self.zero_point is None else self.zero_point.constant
        assert array is not None
        if zero is None or not zero.any():
            return array
        return array - zero.astype(np.int16).reshape(-1, *[1] * (array.ndim - 1 - self.axis % array.ndim))

    def let_go(self) -> None:
        if self.stored.constant is not None:
            release(self.stored.constant)

    def require_constant(self, channel_axis: int) -> None:
        array = self.stored.constant
        if array is None or not array.size:
            raise Declined(f"{self.stored.name} is {'not a constant' if array is None else 'empty'}")
        for value in filter(None, (self.scale, self.zero_point)):
            if value.constant is None:
                raise Declined(f"{value.name} is not a constant")
            per_channel = self.axis % array.ndim == channel_axis and value.constant.shape == (
                array.shape[channel_axis],
            )
            if value.constant.size != 1 and not per_channel:
                raise Declined(f"{value.name} is neither one number nor one for each output channel")


class Layer:
    """`reads_weights` is false where the kernel reads them itself, in a form that is no `Factor`."""

    def __init__(self, node: Node, op_types: Collection[str], reads_weights: bool = True) -> None:
        operators = operators_of(node)
        anchors = [item for item in operators if item.op.name in op_types]
        if len(anchors) != 1:
            if not anchors:
                raise NotApplicable(f"the group has no {' or '.join(op_types)}")
            raise Declined(f"the group has {len(anchors)} products")
        if len(node.outputs) != 1:
            raise Declined("the group has more than one output")
        self.anchor, self.attributes, self._output = anchors[0], anchors[0].op.attributes, node.outputs[0]
        self.producers = {value: item for item in operators for value in item.outputs}
        data, weights = (required(input_at(self.anchor, at)) for at in (0, 1))
        self.data = _factor(data, self.producers)
        self.weights = _factor(weights, self.producers) if reads_weights else Factor(weights)
        self._bias_value = input_at(self.anchor, _BIAS_POSITIONS.get(self.anchor.op.type, 2))
        # The nodes that dequantize the factors are translated only if something else reads them.
        read, others = {self._output, self._bias_value}, []
        for item in reversed(operators):
            if item is not self.anchor and not read.isdisjoint(filter(None, item.outputs)):
                read.update(item.inputs)
                others.append(item)
        at = operators.index(self.anchor)
        self._before, self._after = (
            [item for item in part if item in others] for part in (operators[:at], operators[at:])
        )

    def microkernel(self, store: Store, depth: int, columns: int) -> Microkernel:
        if self.data.scale is None:
            return float_microkernel(store, depth, columns)
        return float32_microkernel(store.machine) if self.weights.scale is None else integer_microkernel(store, depth)

    def epilogue(
        self, trailing_axes: int = 0, column_scales: np.ndarray | None = None, is_transposed: bool = False
    ) -> Formula:
        """Everything that follows the bare product. The channels of the result have `trailing_axes` after them."""
        builder, spread = FormulaBuilder(-2 if is_transposed else -1 - trailing_axes), (-1, *[1] * trailing_axes)
        translate(builder, self._before)
        factor = np.float64(self.attributes.get("alpha", 1.0)) * (1.0 if column_scales is None else column_scales)
        result = builder.add("source")
        for scale in filter(None, (self.data.scale, self.weights.scale)):
            if scale.constant is None:
                result = builder.add("Mul", result, builder.read(scale, FLOAT))
            else:
                factor = factor * scale.constant.ravel()
        bias = self._bias(builder, spread)
        if np.any(factor != 1):
            scales = builder.constant(np.asarray(factor, np.float32).reshape(spread if np.size(factor) > 1 else ()))
            result = builder.add("Mul", result, scales) if bias is None else builder.add("MulAdd", result, scales, bias)
        elif bias is not None:
            result = builder.add("Add", result, bias)
        builder.define(self.anchor.outputs[0], result)
        translate(builder, self._after)
        formula = builder.finish([self._output])
        if formula.expression.positions(*REDUCTIONS):
            raise Declined("a reduction cannot follow a product in one group")
        return formula

    def _bias(self, builder: FormulaBuilder, spread: tuple[int, ...]) -> int | None:
        bias, beta = self._bias_value, self.attributes.get("beta", 1.0)
        if bias is None or beta == 0:
            return None
        if len(spread) == 1:
            position = builder.read(bias, FLOAT)
            return position if beta == 1 else builder.add("Mul", position, builder.scalar(beta))
        array = builder.constant_of(bias)
        if array is None or array.ndim != 1 or array.dtype != FLOAT:
            raise Declined(f"the bias {bias.name} is not a constant vector of float32")
        return builder.constant(array.reshape(spread))


def _factor(value: Value, producers: dict[Value | None, Node]) -> Factor:
    require_float32(value)
    producer = producers.get(value)
    if producer is None:
        return Factor(value)
    if producer.op.type != "DequantizeLinear" or any(item in producers for item in producer.inputs):
        raise Declined(f"{value.name} is computed inside the group")
    stored, scale, zero_point = required(producer.inputs[0]), required(input_at(producer, 1)), input_at(producer, 2)
    if stored.dtype is None or stored.dtype not in EIGHT_BITS or producer.op.attributes.get("block_size"):
        raise Declined(f"{stored.name} is not stored in 8 bits with a scale for each tensor or channel")
    if zero_point is not None and zero_point.dtype != stored.dtype:
        raise Declined(f"{zero_point.name} is not of the type of {stored.name}")
    require_float32(scale)
    return Factor(stored, scale, zero_point, producer.op.attributes.get("axis", 1))
