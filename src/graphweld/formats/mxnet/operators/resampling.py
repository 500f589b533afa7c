"""Operators that resize or warp images."""

import functools

import numpy as np

from graphweld.formats.mxnet.attributes import Attributes
from graphweld.formats.mxnet.builder import Builder
from graphweld.formats.mxnet.operators.table import translates
from graphweld.formats.mxnet.sizes import Size, multiply
from graphweld.formats.mxnet.tensor import Tensor

_PARITY_MODES = ("to_even_down", "to_even_up", "to_odd_down", "to_odd_up")
_NEAREST = {"mode": "nearest", "coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}


@translates("UpSampling")
def upsampling(g: Builder, a: Attributes, x: Tensor, *others: Tensor) -> Tensor:
    scale = a.positive("scale")
    for tensor in (x, *others):
        tensor.expect_rank(4)
    if a.choice("sample_type", ("nearest", "bilinear")) == "bilinear":
        (weight,), kernel = others, 2 * scale - scale % 2
        weight.expect_shape(x.shape[1], 1, kernel, kernel)
        groups = weight.shape[0] if isinstance(weight.shape[0], int) else a.positive("num_filter")
        attributes = {"kernel_shape": [kernel] * 2, "strides": [scale] * 2, "pads": [scale // 2] * 4}
        return x.apply("ConvTranspose", weight.cast(x.dtype), group=groups, **attributes)
    sizes = [multiply([size, scale]) for size in x.shape[2:]]
    scales = g.constant([1, 1, scale, scale], np.float32)
    grown = [x.apply("Resize", None, scales, shape=[*x.shape[:2], *sizes], **_NEAREST)]
    for other in others:
        shape = [*other.shape[:2], *sizes]
        grown.append(other.apply("Resize", None, None, shape, shape=shape, **_NEAREST))
    if a.choice("multi_input_mode", ("concat", "sum"), "concat") == "sum":
        return functools.reduce(Tensor.__add__, grown)
    return g.concat(grown, 1)


def _scaled(g: Builder, size: Size, scale: float) -> Size:
    """Truncated, and in float32 like MXNet, which matters when the product is nearly whole."""
    if isinstance(size, int):
        return int(np.float32(size) * np.float32(scale))
    if scale.is_integer():
        return multiply([size, int(scale)])
    return g.size_from(g.size_tensor(size).cast(np.float32) * scale)


def _resized(g: Builder, a: Attributes, mode: str, size: Size, name: str) -> Size:
    scale = f"scale_{name}"
    if mode == "size":
        return _scaled(g, size, a.number(scale)) if scale in a else a.positive(name, 1)
    odd = g.compute("Mod", size, 2)
    if mode == "odd_scale":
        return g.compute("Add", _scaled(g, g.compute("Sub", size, odd), a.number(scale)), odd)
    change = odd if "even" in mode else g.compute("Sub", 1, odd)
    return g.compute("Add" if mode.endswith("up") else "Sub", size, change)


@translates("_contrib_BilinearResize2D")
def bilinear_resize(g: Builder, a: Attributes, x: Tensor, like: Tensor | None = None) -> Tensor:
    for tensor in (x, like or x):
        tensor.expect_rank(4)
    mode = a.choice("mode", ("size", "odd_scale", "like", *_PARITY_MODES), "size")
    if mode != "like":
        sizes = [_resized(g, a, mode, x.shape[2], "height"), _resized(g, a, mode, x.shape[3], "width")]
    elif like is None:
        raise ValueError("mode=like needs a second input")
    else:
        sizes = list(like.shape[2:])
    shape = [*x.shape[:2], *sizes]
    corners = "align_corners" if a.flag("align_corners", True) else "half_pixel"
    return x.apply("Resize", None, None, shape, shape=shape, mode="linear", coordinate_transformation_mode=corners)


@translates("BilinearSampler")
def bilinear_sampler(g: Builder, a: Attributes, x: Tensor, grid: Tensor) -> Tensor:
    x.expect_rank(4)
    grid.expect_shape(x.shape[0], 2, None, None)
    return x.apply("GridSample", grid.move_axis(1, -1), align_corners=1)


def _pixel_grid(g: Builder, height: Size, width: Size, dtype: np.dtype) -> tuple[Tensor, Tensor]:
    """Each pixel's x and y, of shape (2, height, width), and the factor that takes them to the range 0 to 2."""
    planes = [g.arange(width, dtype), g.arange(height, dtype).unsqueeze(1)]
    last = g.concat([g.size_tensor(width), g.size_tensor(height)], 0).cast(dtype) - 1
    return g.concat([plane.expand([1, height, width]) for plane in planes], 0), g.op("Div", 2, last).unsqueeze(1, 2)


@translates("GridGenerator")
def grid_generator(g: Builder, a: Attributes, x: Tensor) -> Tensor:
    if a.choice("transform_type", ("affine", "warp")) == "warp":
        x.expect_shape(None, 2, None, None)
        pixels, factor = _pixel_grid(g, x.shape[2], x.shape[3], x.dtype)
        return (x + pixels) * factor - 1
    x.expect_shape(None, 6)
    height, width = a.integers("target_shape")
    pixels, factor = _pixel_grid(g, height, width, x.dtype)
    points = g.concat([pixels * factor - 1, g.full([1, height, width], 1, x.dtype)], 0).as_matrix()
    return x.reshape([x.shape[0], 2, 3]).apply("MatMul", points).reshape([x.shape[0], 2, height, width])


@translates("SpatialTransformer")
def spatial_transformer(g: Builder, a: Attributes, x: Tensor, transform: Tensor) -> Tensor:
    return bilinear_sampler(g, a, x, grid_generator(g, a, transform))
