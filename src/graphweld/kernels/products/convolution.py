"""Convolutions in one to three dimensions, as products of windows and weights. Activations are channels-last."""

import math
from collections.abc import Mapping

import numpy as np

from graphweld.kernels.kernel import Declined, Kernel, Planner, input_at
from graphweld.kernels.nodes import Node, Value
from graphweld.kernels.products.dense import as_rows
from graphweld.kernels.products.gemm import batch_table
from graphweld.kernels.products.layer import Layer
from graphweld.kernels.products.multiplier import Multiplier
from graphweld.kernels.products.rows import Taps, WindowAxis
from graphweld.kernels.products.weights import pack_weights
from graphweld.kernels.store import Store
from graphweld.kernels.tensors import Tensor, channels_last
from graphweld.operators.windows import Window, resolve_window

_UNIT_AXIS = WindowAxis(size=1, stride=0, outputs=1, step=1, pad=0, dilation=1)


class FilterLayer(Layer):
    """A Conv or a ConvTranspose with constant weights, of the shape `stored_shape`."""

    def __init__(self, node: Node, is_transposed: bool) -> None:
        super().__init__(node, ("ConvTranspose" if is_transposed else "Conv",))
        self.weights.require_constant(int(is_transposed))
        assert self.weights.stored.constant is not None
        shape, self.groups = self.weights.stored.constant.shape, self.attributes.get("group", 1)
        if not 3 <= len(shape) <= 5 or self.groups < 1 or shape[0] % self.groups:
            raise Declined(f"the weights have the shape {shape}, in {self.groups} groups")
        self.stored_shape, self.kernel = shape, shape[2:]
        self.filters = shape[1] * self.groups if is_transposed else shape[0]
        bias = input_at(self.anchor, 2)
        if bias is not None and bias.constant is not None and bias.constant.shape != (self.filters,):
            raise Declined(f"the bias {bias.name} does not have one value for each filter")


class ConvLayer(FilterLayer):
    """A Conv with constant weights, and what every kernel for it has to check."""

    def __init__(self, node: Node) -> None:
        super().__init__(node, is_transposed=False)
        self.group_channels = self.stored_shape[1]
        self.order = channels_last(len(self.stored_shape))

    def is_unit(self, attribute: str) -> bool:
        return set(self.attributes.get(attribute, ())) <= {1}

    def input(self, planner: Planner) -> tuple[Tensor, Window]:
        """The input, with the channels of each pixel side by side."""
        data = planner.tensor(self.data.stored)
        if len(data.shape) != len(self.order) or data.shape[1] != self.groups * self.group_channels:
            raise ValueError("the input does not fit the weights")
        window = resolve_window(self.attributes, data.shape[2:], self.kernel)
        if max(data.size, *window.pads_begin, *window.pads_end, *window.dilations) * data.shape[1] >= 1 << 40:
            raise Declined("the window is too large")
        is_dense = data.shape[1] == 1 or data.strides[1] == data.dtype.itemsize
        return data if is_dense else planner.arranged(data, self.order), window


class Convolution(Kernel):
    def __init__(self, node: Node, store: Store) -> None:
        self._layer = layer = ConvLayer(node)
        groups, columns = layer.groups, layer.filters // layer.groups
        depth = layer.group_channels * math.prod(layer.kernel)
        weights = pack_weights(
            store,
            (layer.weights, groups),
            (groups, depth, columns),
            lambda: layer.weights.read().transpose(layer.order).reshape(groups, columns, depth).transpose(0, 2, 1),
            layer.microkernel(store, depth, columns),
            may_narrow=True,
        )
        layer.weights.let_go()
        scales = None if weights.column_scales is None else weights.column_scales[0, :columns]
        self._formula = layer.epilogue(len(layer.kernel), scales)
        is_pointwise = (
            set(layer.kernel) == {1} and layer.is_unit("strides") and not any(layer.attributes.get("pads", ()))
        )
        counts, pixels = (1,) * (3 - len(layer.kernel)) + layer.kernel, 1
        if groups == 1 and tuple(layer.attributes.get("dilations") or (1,))[-1] == 1:
            counts, pixels = (*counts[:2], 1), counts[2]
        self._taps = None if is_pointwise else Taps(counts, pixels, layer.group_channels)
        self._multiplier = Multiplier(store, weights, layer.data.dtype, self._formula.expression, self._taps)
        group = np.arange(groups)
        batches = batch_table(
            left=group * layer.group_channels * layer.data.dtype.itemsize,
            right=group * weights.values.strides[0],
            starts=group * weights.starts_stride,
            first_column=group * columns,
        )
        self._batches = Tensor.of_constant(batches)
        self.name = f"convolution {weights.kernel.name}"

    def plan(self, planner: Planner) -> Mapping[Value, Tensor]:
        layer = self._layer
        data, window = layer.input(planner)
        table, output = self._formula.epilogue(
            planner, (data.shape[0], layer.filters, *window.output_shape), layer.order
        )
        if self._taps is None:
            (data, pitch), windows = as_rows(planner, data.transposed(layer.order)), []
        else:
            if self._taps.pixels > 1 and data.strides[-1] != layer.group_channels * data.dtype.itemsize:
                data = planner.arranged(data, layer.order)
                # A run of pixels steps by this stride, which means nothing yet if the width is 1.
                strides = (*data.strides[:-1], layer.group_channels * data.dtype.itemsize)
                data = Tensor(data.buffer, data.dtype, data.shape, strides, data.offset)
            pitch, windows = data.strides[0], window_axes(data, window)
        rows, zero_point = output.size // layer.filters, layer.data.zero_tensor(planner)
        planner.call(
            self._multiplier.call(
                data, pitch, rows, table, output, zero_point=zero_point, windows=windows, batches=self._batches
            )
        )
        return {self._formula.outputs[0]: output}


def window_axes(data: Tensor, window: Window) -> list[int]:
    fields = data.shape[2:], data.strides[2:], window.output_shape, window.strides, window.pads_begin, window.dilations
    axes = [_UNIT_AXIS] * (3 - len(window.kernel)) + [
        WindowAxis(size=size, stride=stride, outputs=outputs, step=step, pad=pad, dilation=dilation)
        for size, stride, outputs, step, pad, dilation in zip(*fields, strict=True)
    ]
    return [word for axis in axes for word in axis.words()]
