"""Convolutions: plain, transposed and deformable."""

from dataclasses import dataclass

import numpy as np

from graphweld.formats.mxnet.attributes import Attributes
from graphweld.formats.mxnet.operators.table import translates
from graphweld.formats.mxnet.tensor import Tensor
from graphweld.formats.mxnet.translation import Translation
from graphweld.operators.sizes import product

_LAYOUTS = ("NCW", "NCHW", "NCDHW", "NWC", "NHWC", "NDHWC")


@dataclass(frozen=True)
class Window:
    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    pad: tuple[int, ...]

    @classmethod
    def read(cls, attributes: Attributes) -> "Window":
        kernel = attributes.integers("kernel")
        defaults = (("stride", 1), ("dilate", 1), ("pad", 0))
        window = cls(kernel, *(per_axis(attributes, name, default, len(kernel)) for name, default in defaults))
        if min(window.kernel + window.stride + window.dilation) < 1 or min(window.pad) < 0:
            raise ValueError("kernel, stride and dilate must be positive, and pad must not be negative")
        return window

    @property
    def extent(self) -> list[int]:
        return [(size - 1) * dilation + 1 for size, dilation in zip(self.kernel, self.dilation, strict=True)]


def per_axis(attributes: Attributes, name: str, default: int, count: int) -> tuple[int, ...]:
    sizes = attributes.integers(name, (default,))
    if len(sizes) != count and len(set(sizes)) != 1:  # old versions wrote two-axis defaults whatever the kernel
        raise ValueError(f"{name} has {len(sizes)} entries, and the kernel {count}")
    return sizes if len(sizes) == count else sizes[:1] * count


def is_channels_last(attributes: Attributes) -> bool:
    return attributes.choice("layout", _LAYOUTS, "NCHW").endswith("C")


def _bias(x: Tensor, bias: Tensor | None, filters: int) -> Tensor | None:
    if bias is not None:
        bias.expect_shape(filters)
    return None if bias is None else bias.cast(x.dtype)


@translates("Convolution", "Convolution_v1", "_npx_convolution")
def convolution(
    translation: Translation, attributes: Attributes, x: Tensor, weight: Tensor, bias: Tensor | None = None
) -> Tensor:
    window, filters, groups = (
        Window.read(attributes),
        attributes.positive("num_filter"),
        attributes.positive("num_group", 1),
    )
    for tensor in (x, weight):
        tensor.expect_rank(len(window.kernel) + 2)
    if is_channels_last(attributes):
        x, weight = x.move_axis(-1, 1), weight.move_axis(-1, 1)
    channels = translation.quotient(x.shape[1], groups, x) if isinstance(x.shape[1], int) else None
    weight.expect_shape(filters, channels, *window.kernel)
    result = x.apply(
        "Conv",
        weight.cast(x.dtype),
        _bias(x, bias, filters),
        kernel_shape=window.kernel,
        strides=window.stride,
        dilations=window.dilation,
        pads=window.pad * 2,
        group=groups,
    )
    result.shape = (result.shape[0], filters, *result.shape[2:])
    return result.move_axis(1, -1) if is_channels_last(attributes) else result


@translates("Deconvolution", "_npx_deconvolution")
def deconvolution(
    translation: Translation, attributes: Attributes, x: Tensor, weight: Tensor, bias: Tensor | None = None
) -> Tensor:
    window, filters, groups = (
        Window.read(attributes),
        attributes.positive("num_filter"),
        attributes.positive("num_group", 1),
    )
    count = len(window.kernel)
    for tensor in (x, weight):
        tensor.expect_rank(count + 2)
    if is_channels_last(attributes):
        x, weight = x.move_axis(-1, 1), weight.move_axis(-1, 1)
    weight.expect_shape(x.shape[1], filters // groups, *window.kernel)
    target = per_axis(attributes, "target_shape", 0, count)
    padding = {} if any(target) else {"pads": window.pad * 2, "output_padding": per_axis(attributes, "adj", 0, count)}
    result = x.apply(
        "ConvTranspose",
        weight.cast(x.dtype),
        _bias(x, bias, filters),
        kernel_shape=window.kernel,
        strides=window.stride,
        dilations=window.dilation,
        group=groups,
        **padding,
    )
    if any(target):  # the padding depends on the input's size; the odd row comes off the front
        for axis, size in enumerate(target, 2):
            excess = translation.compute("Sub", result.shape[axis], size)
            result = result.take(axis, size, translation.compute("Div", translation.compute("Add", excess, 1), 2))
    return result.move_axis(1, -1) if is_channels_last(attributes) else result


def _deformable(
    translation: Translation,
    attributes: Attributes,
    x: Tensor,
    offsets: Tensor,
    mask: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
) -> Tensor:
    """Sample the input at every tap, then convolve 1x1. ONNX's DeformConv differs at the border, and is rare."""
    window, filters = Window.read(attributes), attributes.positive("num_filter")
    fields, taps = attributes.positive("num_deformable_group", 1), product(window.kernel)
    x.expect_rank(4)
    weight.expect_shape(filters, None, *window.kernel)
    offsets.expect_shape(None, product([fields, taps, 2]), None, None)
    batch, _, height, width = x.shape
    channels = product([weight.shape[1], attributes.positive("num_group", 1)])
    images, (rows, columns) = product([batch, fields]), offsets.shape[2:]
    shifts = offsets.reshape([images, taps, 2, rows, columns]).split(2, 2)

    grid, inside = list[Tensor](), list[Tensor]()
    for axis, size in enumerate((height, width)):
        tap = np.indices(window.kernel)[axis].reshape(-1, 1, 1, 1) * window.dilation[axis] - window.pad[axis]
        anchor = (translation.arange(offsets.shape[2 + axis], x.dtype) * window.stride[axis]).unsqueeze(1 - axis)
        place, limit = (
            shifts[axis] + (anchor + translation.constant(tap, x.dtype)),
            translation.size_scalar(size, x.dtype),
        )
        inside.append((place >= 0) & (place < limit))
        grid.insert(0, ((place * 2 + 1) / limit - 1).reshape([images, product([taps, rows]), columns, 1]))
    planes = x.reshape([images, translation.quotient(channels, fields, x), height, width])
    samples = planes.apply("GridSample", translation.concat(grid, -1), padding_mode="zeros" if mask else "border")
    gain = mask or (inside[0] & inside[1]).cast(x.dtype)
    samples = samples * gain.reshape([images, 1, product([taps, rows]), columns])

    samples = samples.reshape([batch, product([channels, taps]), rows, columns])
    weight = weight.cast(x.dtype).reshape([filters, None, 1, 1])
    return samples.apply(
        "Conv", weight, _bias(x, bias, filters), kernel_shape=(1, 1), group=attributes.integer("num_group", 1)
    )


@translates("_contrib_DeformableConvolution", "DeformableConvolution", "_npx_deformable_convolution")
def deformable_convolution(
    translation: Translation,
    attributes: Attributes,
    x: Tensor,
    offsets: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
) -> Tensor:
    return _deformable(translation, attributes, x, offsets, None, weight, bias)


@translates(
    "_contrib_ModulatedDeformableConvolution", "ModulatedDeformableConvolution", "_npx_modulated_deformable_convolution"
)
def modulated_deformable_convolution(
    translation: Translation,
    attributes: Attributes,
    x: Tensor,
    offsets: Tensor,
    mask: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
) -> Tensor:
    mask.expect_rank(4)
    return _deformable(translation, attributes, x, offsets, mask, weight, bias)
