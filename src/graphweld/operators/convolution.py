"""Convolutions, as matrix products over unfolded patches."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from graphweld.operators.axes import along, integers
from graphweld.operators.dtypes import widened
from graphweld.operators.movement import pad
from graphweld.operators.op import Op
from graphweld.operators.registry import Compute, implements
from graphweld.operators.taps import padded, patches, taps
from graphweld.operators.windows import Sizes, Window, resolve_transposed_window, resolve_window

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


@implements("Conv")
def _conv(op: Op) -> Compute:
    return widened(lambda *inputs: convolve(op.attributes, *inputs))


@implements("ConvTranspose")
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


@implements("Col2Im")
def _columns_to_image(op: Op) -> Compute:
    def run(x: np.ndarray, image_shape: np.ndarray, block_shape: np.ndarray) -> np.ndarray:
        shape = tuple(integers(image_shape))
        window = resolve_window(op.attributes, shape, integers(block_shape))
        block = math.prod(window.kernel)
        if x.ndim != 3 or x.shape[1] % block or x.shape[2] != math.prod(window.output_shape):
            raise ValueError(f"columns of shape {x.shape} are not the {window.kernel} blocks of an image of {shape}")
        return _folded(x.reshape(len(x), x.shape[1] // block, block, *window.output_shape), window, shape)

    return run
