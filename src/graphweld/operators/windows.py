"""The geometry of convolution and pooling windows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

Sizes = tuple[int, ...]


@dataclass(frozen=True)
class Window:
    """One entry per spatial axis in every field.

    With `ceil_mode` the last window may reach past `pads_end`, by `overhang`. An average never counts that part.
    For a transposed convolution the pads are cut from the full result, `output_padding` is already taken off
    `pads_end`, and a negative pad adds zeros.
    """

    kernel: Sizes
    strides: Sizes
    dilations: Sizes
    pads_begin: Sizes
    pads_end: Sizes
    output_shape: Sizes
    overhang: Sizes


def resolve_window(attributes: Mapping[str, Any], input_shape: Sequence[int], kernel_shape: Sequence[int]) -> Window:
    """The window of a Conv or a pool over an input of the spatial shape `input_shape`."""
    kernel, strides, dilations, pads, auto_pad = _read(attributes, len(input_shape), kernel_shape)
    axes = []
    for axis, size in enumerate(input_shape):
        stride, extent = strides[axis], (kernel[axis] - 1) * dilations[axis] + 1
        begin, end = pads[axis], pads[axis + len(kernel)]
        if auto_pad.startswith("SAME"):
            count = -(-size // stride)
            begin, end = _share(max((count - 1) * stride + extent - size, 0), auto_pad == "SAME_UPPER")
        else:
            slack = size + begin + end - extent
            count = slack // stride + 1
            # Rounding up adds a window, unless it would start in the padding.
            if attributes.get("ceil_mode", 0):
                count = -(-slack // stride) + 1
                count -= (count - 1) * stride >= size + begin
            if count < 1 and size:
                raise ValueError(f"a window of {extent} does not fit spatial axis {axis}, of size {size + begin + end}")
            count = max(count, 0)
        axes.append((begin, end, count, max((count - 1) * stride + extent - size - begin - end, 0)))
    return Window(kernel, strides, dilations, *zip(*axes, strict=True))


def resolve_transposed_window(
    attributes: Mapping[str, Any], input_shape: Sequence[int], kernel_shape: Sequence[int]
) -> Window:
    """The window of a ConvTranspose: output = (input - 1) * stride + dilated kernel - pads_begin - pads_end."""
    rank = len(input_shape)
    kernel, strides, dilations, pads, auto_pad = _read(attributes, rank, kernel_shape)
    extra = _sizes(attributes, "output_padding", rank, 0)
    wanted = tuple(attributes.get("output_shape", ()))[-rank:]
    if wanted and len(wanted) != rank:
        raise ValueError(f"output_shape has {len(wanted)} sizes for {rank} spatial axes")
    axes = []
    for axis, size in enumerate(input_shape):
        full = (size - 1) * strides[axis] + (kernel[axis] - 1) * dilations[axis] + 1
        padded = full + extra[axis]
        if wanted or auto_pad.startswith("SAME"):
            count = wanted[axis] if wanted else min(size * strides[axis], padded)
            begin, _ = _share(max(padded - count, 0), auto_pad == "SAME_UPPER")
        else:
            begin = pads[axis]
            count = padded - begin - pads[axis + rank]
        if count < 1:
            raise ValueError(f"spatial axis {axis} of the output would have size {count}")
        axes.append((begin, full - begin - count, count, 0))
    return Window(kernel, strides, dilations, *zip(*axes, strict=True))


def _read(attributes: Mapping[str, Any], rank: int, kernel: Sequence[int]) -> tuple[Sizes, Sizes, Sizes, Sizes, str]:
    kernel = tuple(kernel)
    if rank < 1 or len(kernel) != rank or min(kernel) < 1:
        raise ValueError(f"a kernel of shape {kernel} does not fit an input with {rank} spatial axes")
    if tuple(attributes.get("kernel_shape") or kernel) != kernel:
        raise ValueError(f"kernel_shape is {attributes['kernel_shape']}, but the weights have {kernel}")
    auto_pad = attributes.get("auto_pad") or "NOTSET"
    if auto_pad not in ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"):
        raise ValueError(f"auto_pad is {auto_pad!r}, but must be NOTSET, VALID, SAME_UPPER or SAME_LOWER")
    pads = _sizes(attributes if auto_pad == "NOTSET" else {}, "pads", 2 * rank, 0)
    return kernel, _sizes(attributes, "strides", rank, 1), _sizes(attributes, "dilations", rank, 1), pads, auto_pad


def _sizes(attributes: Mapping[str, Any], name: str, count: int, least: int) -> Sizes:
    sizes = tuple(attributes.get(name) or (least,) * count)
    if len(sizes) != count or min(sizes) < least:
        raise ValueError(f"{name} is {sizes}, but must be {count} integers of at least {least}")
    return sizes


def _share(total: int, more_at_end: bool) -> tuple[int, int]:
    half = total // 2
    return (half, total - half) if more_at_end else (total - half, half)
