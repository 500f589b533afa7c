"""Convolutions, as matrix products over unfolded patches."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from graphweld.operators.axes import along, integers
from graphweld.operators.covers import Cover, cover_of
from graphweld.operators.dtypes import widened
from graphweld.operators.movement import pad
from graphweld.operators.op import Op
from graphweld.operators.record import Compute, Operator
from graphweld.operators.registry import define
from graphweld.operators.shapes import PartialShape
from graphweld.operators.sizes import Dim, floor_quotient
from graphweld.operators.taps import padded, patches, taps
from graphweld.operators.terms import Count, Term
from graphweld.operators.windows import Sizes, Window, resolve_transposed_window, resolve_window

if TYPE_CHECKING:
    from graphweld.autodiff.backward import Backward
    from graphweld.graph.inference.facts import Call


# How many elements are unfolded at a time, which bounds the memory that a large image needs.
_UNFOLDED_ELEMENTS = 1 << 22


def convolve(attributes: Mapping[str, Any], x: np.ndarray, weights: np.ndarray, bias: Any = None) -> np.ndarray:
    groups = attributes.get("group", 1)
    if x.ndim < 3 or weights.ndim != x.ndim or groups < 1 or x.shape[1] != weights.shape[1] * groups:
        raise _misfit(x, weights, groups)
    if weights.shape[0] % groups:
        raise _misfit(x, weights, groups)
    window = resolve_window(attributes, x.shape[2:], weights.shape[2:])
    result = np.empty((len(x), len(weights), *window.output_shape), x.dtype)
    if not result.size:
        return result
    view, depth = patches(padded(x, window), window), math.prod(weights.shape[1:])
    matrices = weights.reshape(groups, len(weights) // groups, depth)
    rows, row_size = window.output_shape[0], math.prod(window.output_shape[1:])
    band = max(_UNFOLDED_ELEMENTS // max(groups * depth * row_size, 1), 1)
    images = max(band // rows, 1)
    for image in range(0, len(x), images):
        for row in range(0, rows, band):
            target = result[image : image + images, :, row : row + band]
            part = view[(slice(image, image + images), *[slice(None)] * (x.ndim - 1), slice(row, row + band))]
            columns = np.ascontiguousarray(part).reshape(len(target), groups, depth, target.shape[2] * row_size)
            target[...] = np.matmul(matrices, columns).reshape(target.shape)
    return _add_bias(result, bias)


def _misfit(x: np.ndarray, weights: np.ndarray, groups: int) -> ValueError:
    return ValueError(f"weights of shape {weights.shape} in {groups} group(s) do not fit an input of shape {x.shape}")


def _add_bias(result: np.ndarray, bias: np.ndarray | None) -> np.ndarray:
    if bias is not None:
        if bias.shape != result.shape[1:2]:
            raise ValueError(f"the bias has shape {bias.shape}, but there are {result.shape[1]} output channels")
        result += along(bias, 1, result.ndim)
    return result


def _folded(columns: np.ndarray, window: Window, shape: Sizes) -> np.ndarray:
    """Sum (batch, channel, tap, *position) into an image of the spatial `shape`, which the window's pads surround."""
    edges = list(zip(window.pads_begin, window.pads_end, strict=True))
    full = [size + begin + end for size, (begin, end) in zip(shape, edges, strict=True)]
    image = np.zeros((*columns.shape[:2], *full), columns.dtype)
    for tap, index in enumerate(taps(window, columns.shape[3:])):
        image[index] += columns[:, :, tap]
    return pad(image, [(0, 0), (0, 0), *((-begin, -end) for begin, end in edges)])


def _conv(op: Op) -> Compute:
    return widened(lambda *inputs: convolve(op.attributes, *inputs))


def _conv_transpose(op: Op) -> Compute:
    groups = op.attributes.get("group", 1)

    def run(x: np.ndarray, weights: np.ndarray, bias: np.ndarray | None = None) -> np.ndarray:
        if x.ndim < 3 or weights.ndim != x.ndim or groups < 1 or x.shape[1] != len(weights) or len(weights) % groups:
            raise _misfit(x, weights, groups)
        window = resolve_transposed_window(op.attributes, x.shape[2:], weights.shape[2:])
        depth = len(weights) // groups
        matrices = weights.reshape(groups, depth, math.prod(weights.shape[1:])).swapaxes(1, 2)
        columns = np.matmul(matrices, x.reshape(len(x), groups, depth, math.prod(x.shape[2:])))
        columns = columns.reshape(len(x), groups * weights.shape[1], math.prod(window.kernel), *x.shape[2:])
        return _add_bias(_folded(columns, window, window.output_shape), bias)

    return widened(run)


def conv_shape(call: Call) -> PartialShape:
    filters, _, *kernel = call.shape(3 if call.op.type == "QLinearConv" else 1)
    if call.fact(0).shape is None:
        return [None, filters, *[None] * len(kernel)]
    return [call.shape()[0], filters, *window_counts(call, call.attribute("kernel_shape") or kernel)]


def window_counts(call: Call, kernel: list) -> PartialShape:
    sizes = call.shape()[2:]
    if not all(isinstance(size, int) for size in kernel):
        return [None] * len(sizes)
    # A free axis gets a stand-in size, which settles everything but its count.
    window = resolve_window(call.op.attributes, [size if isinstance(size, int) else 2**40 for size in sizes], kernel)
    counts: list[Dim | None] = []
    for axis, size in enumerate(sizes):
        stride, extent = window.strides[axis], (kernel[axis] - 1) * window.dilations[axis] + 1
        if isinstance(size, int):
            counts.append(window.output_shape[axis])
        elif call.attribute("auto_pad", "").startswith("SAME"):
            counts.append(floor_quotient(size + stride - 1, stride))
        elif call.attribute("ceil_mode"):
            counts.append(None)
        else:
            padded = size + window.pads_begin[axis] + window.pads_end[axis]
            counts.append(floor_quotient(padded - extent + stride, stride))
    return counts


def _conv_transpose_shape(call: Call) -> PartialShape:
    (batch, _, *sizes), (_, filters, *kernel) = call.shape(), call.shape(1)
    leading = [batch, filters * call.attribute("group", 1)]
    fixed = [size for size in kernel if isinstance(size, int)]
    if fixed != kernel:
        return [*leading, *[None] * len(sizes)]
    stand_ins = [size if isinstance(size, int) else 2**40 for size in sizes]
    window = resolve_transposed_window(call.op.attributes, stand_ins, fixed)
    if call.attribute("output_shape"):
        return [*leading, *window.output_shape]
    axes = zip(window.output_shape, sizes, stand_ins, window.strides, strict=True)
    return [*leading, *(count + (size - stand_in) * stride for count, size, stand_in, stride in axes)]


def _weight_gradient(covered: Term, small: Term, weights: Term, batch: Count, cover: Cover, groups: int) -> Term:
    """A convolution of the two tensors in which the batch plays the channels, and strides and dilations swap."""
    spatial = range(2, weights.rank)
    if groups > 1 and weights.dims and weights.dims[:2] == (groups, 1):
        # Depthwise, the batch is one more axis of the window, and nothing has to move.
        images, filters = (each.transpose(1, 0, *spatial) for each in (covered, small))
        attributes: dict[str, Any] = {"strides": [1, *cover.dilations], "dilations": [1, *cover.strides]}
        sums = images.apply("Unsqueeze", [0]).apply("Conv", filters.apply("Unsqueeze", [1]), group=groups, **attributes)
        return sums.reshape(weights.shape())
    if groups > 1:
        sizes = covered.apply("Shape", start=2)
        covered = covered.reshape([batch, groups, weights.size(1), sizes])
        images = covered.transpose(2, 1, 0, *(axis + 1 for axis in spatial))
        images = images.reshape([weights.size(1), groups * batch, sizes])
    else:
        images = covered.transpose(1, 0, *spatial)
    filters = small.transpose(1, 0, *spatial)
    swapped = images.apply("Conv", filters, strides=cover.dilations, dilations=cover.strides, group=groups)
    return swapped.transpose(1, 0, *spatial)


def _convolution_gradient(node: Backward) -> list[Term]:
    (x, y, gradient), weights, groups = node.first(), node.inputs[1], node.get("group", 1)
    kernel = weights.sizes()[2:]
    if node.op.type == "Conv":
        cover = cover_of(node, x, y, kernel)
        covered, small = cover.entered(x), gradient
        to_input = cover.spread(gradient, weights, groups)
    else:
        cover = cover_of(node, y, x, kernel)
        covered, small = cover.entered(gradient), x
        to_input = covered.apply("Conv", weights, group=groups, **cover.attributes)
    to_weights = _weight_gradient(covered, small, weights, x.size(0), cover, groups)
    return [to_input, to_weights, gradient.sum([0, *range(2, weights.rank)], keep=False)]


define(
    Operator("Conv", bind=_conv, shape=conv_shape, backward=_convolution_gradient),
    Operator("ConvTranspose", bind=_conv_transpose, shape=_conv_transpose_shape, backward=_convolution_gradient),
)


def _columns_to_image(op: Op) -> Compute:
    def run(x: np.ndarray, image_shape: np.ndarray, block_shape: np.ndarray) -> np.ndarray:
        shape = tuple(integers(image_shape))
        window = resolve_window(op.attributes, shape, integers(block_shape))
        block = math.prod(window.kernel)
        if x.ndim != 3 or x.shape[1] % block or x.shape[2] != math.prod(window.output_shape):
            raise ValueError(f"columns of shape {x.shape} are not the {window.kernel} blocks of an image of {shape}")
        return _folded(x.reshape(len(x), x.shape[1] // block, block, *window.output_shape), window, shape)

    return run


def _columns_gradient(node: Backward) -> list[Term]:
    """Each tap of a block is picked by a filter with a single 1."""
    (x, _, gradient), block = node.first(), node.inputs[2]
    count = block.apply("ReduceProd", keepdims=0)
    positions = block.integers(0).apply("Range", count, 1)
    picks = positions.apply("Unsqueeze", [1]).equals(positions).cast(gradient.dtype)
    planes = gradient.reshape([gradient.size(0) * gradient.size(1), 1, node.inputs[1]])
    return [planes.apply("Conv", picks.reshape([-1, 1, block]), **node.op.attributes).reshape(x.shape())]


define(Operator("Col2Im", bind=_columns_to_image, controls=(1, 2), backward=_columns_gradient))
