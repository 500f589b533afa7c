"""The layers that oneDNN can run, and how each words its sizes for it."""

import math
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from graphweld.kernels.kernel import Declined, input_at
from graphweld.kernels.nodes import Node
from graphweld.kernels.products.layer import Layer
from graphweld.kernels.store import Store
from graphweld.kernels.tensors import Shape, channels_last
from graphweld.operators.windows import Window, resolve_transposed_window, resolve_window

_OPERATIONS = {"Conv": "convolution", "ConvTranspose": "deconvolution", "Gemm": "matmul", "MatMul": "matmul"}
# Where the model leaves sizes open: the rows of a dense layer, and the values and the widest side of an image.
_USUAL_ROWS, _USUAL_VALUES, _USUAL_SIDES = 128, 200_000, {1: 4096, 2: 224, 3: 32}

# This many products of 255 by 128 fit 31 bits, with room for a zero point's share.
_DEEPEST_INTEGERS = 1 << 15


class Geometry(NamedTuple):
    """oneDNN's view of the source and the result, and the result's shape in the model."""

    source: Shape
    result: Shape
    window: tuple[Shape, ...]
    output: Shape


class WeightedLayer(Layer):
    """A convolution, transposed or not, or a dense layer, with constant weights. A dense layer has no `kernel`."""

    def __init__(self, node: Node) -> None:
        super().__init__(node, _OPERATIONS)
        self.operation, self.groups = _OPERATIONS[self.anchor.op.type], self.attributes.get("group", 1)
        array = self.weights.stored.constant
        if array is None or not array.size or array.ndim not in ((2,) if self.operation == "matmul" else (3, 4, 5)):
            raise Declined(f"{self.weights.stored.name} is not a constant matrix, or filters of one to three axes")
        if self.groups < 1 or array.shape[0] % self.groups:
            raise Declined(f"{self.weights.stored.name} does not divide into {self.groups} groups")
        if self.attributes.get("transA"):
            raise Declined(f"{self.anchor.name} transposes its input")
        first, second, self.kernel = array.shape[0], array.shape[1] * self.groups, array.shape[2:]
        self._filters_first = self.operation == "convolution" or bool(self.attributes.get("transB"))
        self.filters, self.channels = (first, second) if self._filters_first else (second, first)
        self.depth = self.channels // self.groups * math.prod(self.kernel)
        self.order = channels_last(array.ndim)
        bias = input_at(self.anchor, 2)
        if self.kernel and bias is not None and bias.constant is not None and bias.constant.shape != (self.filters,):
            raise Declined(f"{bias.name} does not have one value for each filter")

    @property
    def weights_shape(self) -> Shape:
        if not self.kernel:
            return self.channels, self.filters
        shape = self.filters // self.groups, self.channels // self.groups, *self.kernel
        return shape if self.groups == 1 else (self.groups, *shape)

    @property
    def weights_key(self) -> Hashable:
        """Equal for layers that can share packed weights. Those of int8 come with sums that correct for the input."""
        return self.weights, "onednn", self.weights_shape, self._filters_first, self.data.dtype, self.has_zero_point

    @property
    def has_zero_point(self) -> bool:
        zero = self.data.zero_point
        return zero is not None and (zero.constant is None or bool(zero.constant.any()))

    def source_type(self, store: Store) -> str:
        """What oneDNN is to multiply. Raises `Declined` if it cannot."""
        if self.data.scale is None and self.weights.scale is None:
            rounds = self.microkernel(store, self.depth, self.filters).rounds_to_bfloat16
            name = "bfloat16" if rounds else "float32"
        elif self.data.scale is None or self.weights.scale is None or self.depth > _DEEPEST_INTEGERS:
            raise Declined("only one factor is in 8 bits, or the sums are too long for 32")
        else:
            self.weights.require_constant(0 if self._filters_first else 1)
            scale = self.data.scale.constant
            if scale is not None and scale.size != 1:
                raise Declined(f"{self.data.scale.name} is not a single number")
            weights, name = self.weights.read(), self.data.dtype.name
            if weights.dtype != np.int8 and not -128 <= weights.min() <= weights.max() <= 127:
                raise Declined(f"{self.weights.stored.name}, less its zero point, does not fit int8")
        if name != "float32" and self.operation == "deconvolution":
            raise Declined("a transposed convolution is taken only in float32")
        return name

    def read_weights(self) -> np.ndarray:
        """With the axes of `weights_shape`."""
        array = self.weights.read()
        if not self.kernel:
            return array.T if self._filters_first else array
        grouped = array.reshape(self.groups, -1, *array.shape[1:])
        grouped = grouped if self._filters_first else grouped.swapaxes(1, 2)
        return grouped if self.groups > 1 else grouped[0]

    def usual_input(self) -> Shape:
        """The shape that the model gives the input, with likely sizes for the axes that it leaves open."""
        known, rank = self.data.stored.shape, len(self.kernel)
        if not rank:
            *outer, _ = known or (None, None)
            last_open = max((axis for axis, size in enumerate(outer) if not isinstance(size, int)), default=-1)
            rows = _USUAL_ROWS if all(size == 1 or not isinstance(size, int) for size in outer) else 1
            usual = [*(rows if axis == last_open else 1 for axis in range(len(outer))), self.channels]
        else:
            side = round((_USUAL_VALUES / max(self.channels, self.filters)) ** (1 / rank))
            side = _USUAL_SIDES[rank] if self.channels <= 4 else min(max(side, 7), _USUAL_SIDES[rank])
            dilations = self.attributes.get("dilations") or (1,)
            usual = [1, self.channels, *(max(side, size * max(dilations)) for size in self.kernel)]
        if known is None or len(known) != len(usual):
            return tuple(usual)
        return tuple(
            size if isinstance(size, int) and size else guess for size, guess in zip(known, usual, strict=True)
        )

    def geometry(self, shape: Shape) -> Geometry:
        if not self.kernel:
            if shape[-1:] != (self.channels,) or (self.anchor.op.type == "Gemm" and len(shape) != 2):
                raise ValueError("the operands do not fit")
            rows = math.prod(shape[:-1])
            return Geometry((rows, self.channels), (rows, self.filters), (), (*shape[:-1], self.filters))
        if len(shape) != len(self.order) or shape[1] != self.channels:
            raise ValueError("the input does not fit the weights")
        resolve = resolve_window if self.operation == "convolution" else resolve_transposed_window
        window = resolve(self.attributes, shape[2:], self.kernel)
        _require_ordinary(window, shape[2:])
        gaps, result = tuple(step - 1 for step in window.dilations), (shape[0], self.filters, *window.output_shape)
        return Geometry(shape, result, (window.strides, gaps, window.pads_begin, window.pads_end), result)

    def multiply_adds(self, geometry: Geometry) -> int:
        if self.operation == "deconvolution":
            return math.prod(geometry.source) * self.filters // self.groups * math.prod(self.kernel)
        return math.prod(geometry.result) * self.depth


def _require_ordinary(window: Window, sizes: Shape) -> None:
    """oneDNN's kernels count on each window meeting the image, and on sizes that fit 32 bits."""
    axes = zip(sizes, window.kernel, window.strides, window.dilations, window.pads_begin, window.pads_end, strict=True)
    for size, taps, stride, dilation, *pads in axes:
        if not 0 <= min(pads) <= max(pads) <= (taps - 1) * dilation or dilation > size or stride > 64:
            raise Declined("the window is an unusual one")
