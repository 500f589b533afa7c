"""Operators that resize or warp images."""

import functools

import numpy as np

from graphweld.formats.mxnet.attributes import Attributes
from graphweld.formats.mxnet.operators.table import translates
from graphweld.formats.mxnet.tensor import Tensor
from graphweld.formats.mxnet.translation import Translation
from graphweld.operators.sizes import Dim, product

_PARITY_MODES = ("to_even_down", "to_even_up", "to_odd_down", "to_odd_up")
_NEAREST = {"mode": "nearest", "coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}


@translates("UpSampling")
def upsampling(translation: Translation, attributes: Attributes, x: Tensor, *others: Tensor) -> Tensor:
    scale = attributes.positive("scale")
    for tensor in (x, *others):
        tensor.expect_rank(4)
    if attributes.choice("sample_type", ("nearest", "bilinear")) == "bilinear":
        (weight,), kernel = others, 2 * scale - scale % 2
        weight.expect_shape(x.shape[1], 1, kernel, kernel)
        groups = weight.shape[0] if isinstance(weight.shape[0], int) else attributes.positive("num_filter")
        window = {"kernel_shape": [kernel] * 2, "strides": [scale] * 2, "pads": [scale // 2] * 4}
        return x.apply("ConvTranspose", weight.cast(x.dtype), group=groups, **window)
    sizes = [product([size, scale]) for size in x.shape[2:]]
    scales = translation.constant([1, 1, scale, scale], np.float32)
    grown = [x.apply("Resize", None, scales, shape=[*x.shape[:2], *sizes], **_NEAREST)]
    for other in others:
        shape = [*other.shape[:2], *sizes]
        grown.append(other.apply("Resize", None, None, shape, shape=shape, **_NEAREST))
    if attributes.choice("multi_input_mode", ("concat", "sum"), "concat") == "sum":
        return functools.reduce(Tensor.__add__, grown)
    return translation.concat(grown, 1)


def _scaled(translation: Translation, size: Dim, scale: float) -> Dim:
    """Truncated, and in float32 like MXNet, which matters when the product is nearly whole."""
    if isinstance(size, int):
        return int(np.float32(size) * np.float32(scale))
    if scale.is_integer():
        return product([size, int(scale)])
    return translation.size_from(translation.size_tensor(size).cast(np.float32) * scale)


def _resized(translation: Translation, attributes: Attributes, mode: str, size: Dim, name: str) -> Dim:
    scale = f"scale_{name}"
    if mode == "size":
        return (
            _scaled(translation, size, attributes.number(scale))
            if scale in attributes
            else attributes.positive(name, 1)
        )
    odd = translation.compute("Mod", size, 2)
    if mode == "odd_scale":
        return translation.compute(
            "Add", _scaled(translation, translation.compute("Sub", size, odd), attributes.number(scale)), odd
        )
    change = odd if "even" in mode else translation.compute("Sub", 1, odd)
    return translation.compute("Add" if mode.endswith("up") else "Sub", size, change)


@translates("_contrib_BilinearResize2D")
def bilinear_resize(translation: Translation, attributes: Attributes, x: Tensor, like: Tensor | None = None) -> Tensor:
    for tensor in (x, like or x):
        tensor.expect_rank(4)
    mode = attributes.choice("mode", ("size", "odd_scale", "like", *_PARITY_MODES), "size")
    if mode != "like":
        sizes = [
            _resized(translation, attributes, mode, x.shape[2], "height"),
            _resized(translation, attributes, mode, x.shape[3], "width"),
        ]
    elif like is None:
        raise ValueError("mode=like needs a second input")
    else:
        sizes = list(like.shape[2:])
    shape = [*x.shape[:2], *sizes]
    corners = "align_corners" if attributes.flag("align_corners", True) else "half_pixel"
    return x.apply("Resize", None, None, shape, shape=shape, mode="linear", coordinate_transformation_mode=corners)


@translates("BilinearSampler")
def bilinear_sampler(translation: Translation, attributes: Attributes, x: Tensor, grid: Tensor) -> Tensor:
    x.expect_rank(4)
    grid.expect_shape(x.shape[0], 2, None, None)
    return x.apply("GridSample", grid.move_axis(1, -1), align_corners=1)


def _pixel_grid(translation: Translation, height: Dim, width: Dim, dtype: np.dtype) -> tuple[Tensor, Tensor]:
    """Each pixel's x and y, of shape (2, height, width), and the factor that takes them to the range 0 to 2."""
    planes = [translation.arange(width, dtype), translation.arange(height, dtype).unsqueeze(1)]
    last = translation.concat([translation.size_tensor(width), translation.size_tensor(height)], 0).cast(dtype) - 1
    return translation.concat([plane.expand([1, height, width]) for plane in planes], 0), translation.op(
        "Div", 2, last
    ).unsqueeze(1, 2)


@translates("GridGenerator")
def grid_generator(translation: Translation, attributes: Attributes, x: Tensor) -> Tensor:
    if attributes.choice("transform_type", ("affine", "warp")) == "warp":
        x.expect_shape(None, 2, None, None)
        pixels, factor = _pixel_grid(translation, x.shape[2], x.shape[3], x.dtype)
        return (x + pixels) * factor - 1
    x.expect_shape(None, 6)
    height, width = attributes.integers("target_shape")
    pixels, factor = _pixel_grid(translation, height, width, x.dtype)
    points = translation.concat([pixels * factor - 1, translation.full([1, height, width], 1, x.dtype)], 0).as_matrix()
    return x.reshape([x.shape[0], 2, 3]).apply("MatMul", points).reshape([x.shape[0], 2, height, width])


@translates("SpatialTransformer")
def spatial_transformer(translation: Translation, attributes: Attributes, x: Tensor, transform: Tensor) -> Tensor:
    return bilinear_sampler(translation, attributes, x, grid_generator(translation, attributes, transform))
