"""ConvTranspose: every input pixel is multiplied by every tap, and each output pixel adds up those that land on it."""

import math
from collections.abc import Mapping

import numpy as np

from graphweld.kernels.blocks import Walker
from graphweld.kernels.formulas.builder import FLOAT, FormulaBuilder
from graphweld.kernels.formulas.emit import apply_formula
from graphweld.kernels.kernel import Call, Declined, Kernel, Planner
from graphweld.kernels.nodes import Node, Value
from graphweld.kernels.products.convolution import FilterLayer
from graphweld.kernels.products.dense import as_rows
from graphweld.kernels.products.gemm import batch_table
from graphweld.kernels.products.multiplier import Multiplier
from graphweld.kernels.products.tiles import WORD
from graphweld.kernels.products.weights import pack_weights
from graphweld.kernels.spatial.pools import require_modest
from graphweld.kernels.spatial.sampling import SUM, Sampler, Spans
from graphweld.kernels.store import Store
from graphweld.kernels.tensors import Tensor, channels_last
from graphweld.operators.windows import Window, resolve_transposed_window


class _TransposedLayer(FilterLayer):
    def __init__(self, node: Node) -> None:
        super().__init__(node, is_transposed=True)
        self.channels, self.taps, scale = self.stored_shape[0], math.prod(self.kernel), self.weights.scale
        if self.groups > 1 and scale is not None and np.size(scale.constant) > 1:  # type: ignore[arg-type]
            raise Declined(f"the groups share the scales in {scale.name}")


class _Products:
    """Without groups this is one product. With them, there is one for each tap of each group."""

    def __init__(self, layer: _TransposedLayer, store: Store) -> None:
        depth, filters = layer.channels // layer.groups, layer.filters // layer.groups
        count, columns = (1, layer.taps * filters) if layer.groups == 1 else (layer.groups * layer.taps, filters)

        def matrices() -> np.ndarray:
            grouped = layer.weights.read().reshape(layer.groups, depth, filters, layer.taps)
            return grouped.transpose((0, 1, 3, 2) if count == 1 else (0, 3, 1, 2)).reshape(count, depth, columns)

        source = layer.weights, "transposed", layer.groups
        weights = pack_weights(
            store, source, (count, depth, columns), matrices, layer.microkernel(store, depth, columns)
        )
        builder, result = FormulaBuilder(-1), Value("products")
        position = builder.add("source")
        if weights.column_scales is not None:
            position = builder.add("Mul", position, builder.constant(weights.column_scales[0, :columns]))
        builder.define(result, position)
        self._layer, self._formula = layer, builder.finish([result])
        self._multiplier = Multiplier(store, weights, layer.data.dtype, self._formula.expression)
        number = np.arange(count)
        group, tap = divmod(number, layer.taps)
        batches = batch_table(
            left=group * depth * layer.data.dtype.itemsize,
            right=number * weights.values.strides[0],
            starts=number * weights.starts_stride,
            first_column=tap * layer.filters + group * filters,
        )
        self._batches = Tensor.of_constant(batches)

    def call(self, planner: Planner, data: Tensor, pitch: int, rows: int) -> Call:
        layer = self._layer
        table, output = self._formula.epilogue(planner, (rows, layer.taps * layer.filters), (0, 1))
        zero_point = layer.data.zero_tensor(planner)
        return self._multiplier.call(data, pitch, rows, table, output, zero_point=zero_point, batches=self._batches)


class TapProducts:
    """With one channel and one filter in a group, the products are element-wise."""

    def __init__(self, store: Store) -> None:
        builder, result = FormulaBuilder(), Value("products")
        builder.define(result, builder.add("Mul", *(builder.read(Value(name, FLOAT)) for name in ("data", "weights"))))
        self._walker = Walker(store, store.routine(apply_formula, builder.finish([result]).expression))
        self._lanes = store.machine.lanes

    def multiply(self, planner: Planner, weights: Tensor, data: Tensor, pitch: int, rows: int) -> Call:
        """`weights` is dense, with a row for each tap."""
        taps, channels = weights.shape
        output, row = planner.allocate((rows, taps * channels), FLOAT), channels * WORD
        axes = [(rows, (pitch, 0, taps * row)), (taps, (0, row, row)), (channels, (WORD,) * 3)]
        return self._walker.call([data, weights, output], axes, cycles_per_element=4 / self._lanes)


class _DepthwiseProducts(TapProducts):
    def __init__(self, layer: _TransposedLayer, store: Store) -> None:
        def pack() -> dict[str, np.ndarray]:
            return {"values": layer.weights.read().reshape(layer.filters, layer.taps).T.astype(np.float32, order="C")}

        super().__init__(store)
        self._weights = Tensor.of_constant(store.keep((layer.weights, "taps"), pack)["values"])

    def call(self, planner: Planner, data: Tensor, pitch: int, rows: int) -> Call:
        return self.multiply(planner, self._weights, data, pitch, rows)


class TransposedConvolution(Kernel):
    name = "transposed convolution"

    def __init__(self, node: Node, store: Store) -> None:
        self._layer = layer = _TransposedLayer(node)
        is_depthwise = layer.groups == layer.channels == layer.filters and layer.data.scale is None
        self._products = (_DepthwiseProducts if is_depthwise else _Products)(layer, store)
        layer.weights.let_go()
        self._formula = layer.epilogue(len(layer.kernel))
        self._sampler = Sampler(store, SUM, FLOAT, self._formula.expression)

    def plan(self, planner: Planner) -> Mapping[Value, Tensor]:
        layer, data = self._layer, planner.tensor(self._layer.data.stored)
        order, sizes = channels_last(len(layer.kernel) + 2), data.shape[2:]
        if len(data.shape) != len(order) or data.shape[1] != layer.channels:
            raise ValueError("the input does not fit the weights")
        window = resolve_transposed_window(layer.attributes, sizes, layer.kernel)
        require_modest(window)
        table, output = self._formula.epilogue(planner, (data.shape[0], layer.filters, *window.output_shape), order)
        call = self._products.call(planner, *as_rows(planner, data.transposed(order)), data.size // layer.channels)
        planner.call(call)
        products = call.writes[0].reshaped((data.shape[0], *sizes, *layer.kernel, layer.filters))
        assert products is not None
        self._sampler.plan(planner, products, landings(window, products), output, layer.filters, table)
        return {self._formula.outputs[0]: output}


def landings(window: Window, products: Tensor) -> list[Spans]:
    """Which of the products [image, *pixel, *tap, filter] each output adds up."""
    rank, sizes, strides = len(window.kernel), products.shape[1:], products.strides[1:]
    return [_landing(window, axis, sizes[axis], strides[axis], strides[rank + axis]) for axis in range(rank)]


def _landing(window: Window, axis: int, size: int, pixel_stride: int, tap_stride: int) -> Spans:
    """Pixel `i` and tap `k` land on `i * step + k * dilation - pad`. The pairs that share a place are evenly spaced."""
    taps, step, dilation = window.kernel[axis], window.strides[axis], window.dilations[axis]
    more_taps, fewer_pixels = (number // math.gcd(step, dilation) for number in (step, dilation))
    places, candidates = np.arange(window.output_shape[axis]) + window.pads_begin[axis], np.arange(min(more_taps, taps))
    first_taps = np.full(step, taps)
    first_taps[candidates * dilation % step] = candidates
    tap = first_taps[places % step]
    pixel = (places - tap * dilation) // step
    low = np.maximum(-((size - 1 - pixel) // fewer_pixels), 0)
    high = np.minimum(pixel // fewer_pixels, (taps - 1 - tap) // more_taps)
    move = more_taps * tap_stride - fewer_pixels * pixel_stride
    return Spans(pixel * pixel_stride + tap * tap_stride + low * move, np.maximum(high - low + 1, 0), move)
