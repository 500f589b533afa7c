"""A convolution whose weights or bias are known only at run time, as in a tracker or a gradient."""

import math
from collections.abc import Mapping

import numpy as np

from graphweld.kernels.formulas.builder import FLOAT, FormulaBuilder
from graphweld.kernels.kernel import Declined, Kernel, NotApplicable, Planner, input_at, require_float32, required
from graphweld.kernels.nodes import Node, Value
from graphweld.kernels.products.convolution import window_axes
from graphweld.kernels.products.gemm import batch_table
from graphweld.kernels.products.multiplier import Multiplier
from graphweld.kernels.products.rows import Taps
from graphweld.kernels.products.tiles import WORD
from graphweld.kernels.spatial.pools import require_modest
from graphweld.kernels.spatial.sampling import with_dense_channels
from graphweld.kernels.store import Store
from graphweld.kernels.tensors import Tensor, channels_last
from graphweld.operators.windows import resolve_window


class ComputedWeights(Kernel):
    name = "convolution f32, run-time weights"

    def __init__(self, node: Node, store: Store) -> None:
        self._data, self._weights = required(input_at(node, 0)), required(input_at(node, 1))
        self._bias, self._output, self._attributes = input_at(node, 2), required(node.outputs[0]), node.op.attributes
        if all(value is None or value.constant is not None for value in node.inputs[1:]):
            raise NotApplicable("its weights and bias are constants")
        require_float32(*node.inputs)
        sizes = (self._weights.shape or ())[1:]
        self._sizes = tuple(size for size in sizes if isinstance(size, int) and size > 0)
        if self._sizes != sizes or not 2 <= len(sizes) <= 4:
            raise Declined(f"the shape of {self._weights.name} is not fixed, or has too many axes")
        builder = FormulaBuilder()
        result = builder.add("source")
        builder.define(
            self._output, builder.add("Add", result, builder.read(Value("", FLOAT))) if self._bias else result
        )
        taps = Taps((1, 1, *self._sizes[1:])[-3:], 1, self._sizes[0])
        self._multiplier = Multiplier(store, None, FLOAT, builder.finish([self._output]).expression, taps)

    def plan(self, planner: Planner) -> Mapping[Value, Tensor]:
        data, weights = planner.tensor(self._data), planner.tensor(self._weights)
        groups, order, channels = self._attributes.get("group", 1), channels_last(len(self._sizes) + 1), self._sizes[0]
        if weights.shape[1:] != self._sizes or len(data.shape) != len(order) or data.shape[1] != groups * channels:
            raise ValueError("the input does not fit the weights")
        filters, depth, bias = weights.shape[0], math.prod(self._sizes), self._bias and planner.tensor(self._bias)
        if not filters or filters % groups or (bias and bias.shape != (filters,)):
            raise ValueError("the filters do not fit the groups or the bias")
        window = resolve_window(self._attributes, data.shape[2:], self._sizes[1:])
        require_modest(window)
        data, columns = with_dense_channels(planner, data, order), filters // groups
        right = planner.arranged(weights, order).view((depth, columns), (WORD, depth * WORD))
        output = planner.allocate((data.shape[0], filters, *window.output_shape), FLOAT, order)
        table = [*((planner.arranged(bias), 0, WORD) if bias else ()), output, filters * WORD, WORD]
        group = np.arange(groups)
        batches = batch_table(
            left=group * channels * WORD, right=group * columns * depth * WORD, first_column=group * columns
        )
        planner.call(
            self._multiplier.call(
                data,
                data.strides[0],
                output.size // filters,
                table,
                output,
                windows=window_axes(data, window),
                right=right,
                batches=planner.constant(batches),
            )
        )
        return {self._output: output}
