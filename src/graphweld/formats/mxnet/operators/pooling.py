"""Pooling, with MXNet's rules for windows that hang over the edge."""

import math
from collections.abc import Callable, Sequence

import ml_dtypes
import numpy as np

from graphweld.formats.mxnet.attributes import Attributes
from graphweld.formats.mxnet.operators.convolution import Window, is_channels_last
from graphweld.formats.mxnet.operators.reductions import reduce
from graphweld.formats.mxnet.operators.table import translates
from graphweld.formats.mxnet.tensor import Tensor
from graphweld.formats.mxnet.translation import Translation
from graphweld.operators.sizes import Dim


@translates("Pooling", "Pooling_v1", "_npx_pooling")
def pooling(translation: Translation, attributes: Attributes, x: Tensor) -> Tensor:
    kind = attributes.choice("pool_type", ("max", "avg", "sum", "lp"), "max")
    if attributes.flag("global_pool"):
        translation.prefer_rank(x, 2 + len(attributes.integers("kernel", (1, 1))))
        x.axis(2)
    else:
        x.expect_rank(2 + len(attributes.integers("kernel")))
    x = x.move_axis(-1, 1) if is_channels_last(attributes) else x
    result = _globally(attributes, x, kind) if attributes.flag("global_pool") else _in_windows(attributes, x, kind)
    return result.move_axis(1, -1) if is_channels_last(attributes) else result


def _power_sum(attributes: Attributes, x: Tensor, kind: str, add_up: Callable[[Tensor], Tensor]) -> Tensor:
    power = attributes.positive("p_value") if kind == "lp" else 1
    if power == 1:
        return add_up(x)
    total = add_up(x.apply("Pow", power))  # MXNet takes no absolute value first
    return total.apply("Sign") * total.apply("Abs").apply("Pow", 1 / power)


def _globally(attributes: Attributes, x: Tensor, kind: str) -> Tensor:
    if kind in ("max", "avg"):
        return x.apply("GlobalMaxPool" if kind == "max" else "GlobalAveragePool")
    return _power_sum(attributes, x, kind, lambda x: reduce("ReduceSum", x, range(2, x.rank)))


def _padded(x: Tensor, before: Sequence[int], after: Sequence[int], fill: float) -> Tensor:
    return x.apply("Pad", [0, 0, *before, 0, 0, *after], fill) if any(before) or any(after) else x


def _in_windows(attributes: Attributes, x: Tensor, kind: str) -> Tensor:
    window = Window.read(attributes)
    none = [0] * len(window.kernel)
    # Rounding up is rounding down with more room at the end. Unlike ceil_mode, this keeps every last window.
    overhang = {
        "valid": none,
        "full": [stride - 1 for stride in window.stride],
        "same": [size - 1 for size in window.kernel],
    }[attributes.choice("pooling_convention", ("valid", "full", "same"), "valid")]
    end = [pad + extra for pad, extra in zip(window.pad, overhang, strict=True)]

    def is_legal(after: Sequence[int]) -> bool:  # ONNX runtimes refuse a window of nothing but padding
        return all(pad < size for pad, size in zip(after, window.kernel, strict=True))

    def pool(op_type: str, x: Tensor, before: Sequence[int], after: Sequence[int], **rest: int) -> Tensor:
        if not is_legal(after):
            fill = float(ml_dtypes.finfo(x.dtype).min) if op_type == "MaxPool" else 0
            x, before, after = _padded(x, before, after, fill), none, none
        return x.apply(op_type, kernel_shape=window.kernel, strides=window.stride, pads=[*before, *after], **rest)

    def mean_with_zeros(x: Tensor, before: Sequence[int] = window.pad, after: Sequence[int] = end) -> Tensor:
        return pool("AveragePool", x, before, after, count_include_pad=1)

    if kind == "max":
        return pool("MaxPool", x, window.pad, end)
    if kind != "avg":
        return _power_sum(attributes, x, kind, lambda x: mean_with_zeros(x) * math.prod(window.kernel))
    before: Sequence[int] = window.pad
    if attributes.flag("count_include_pad", True) and any(window.pad):
        if not any(overhang):
            return mean_with_zeros(x)
        x, before, end = _padded(x, window.pad, window.pad, 0), none, overhang  # the overhang never counts
    if is_legal(end):
        return pool("AveragePool", x, before, end)
    ones = x.translation.full([1, 1, *x.shape[2:]], 1, x.dtype)
    share = mean_with_zeros(ones, before, end)
    return (share > 0).where(mean_with_zeros(x, before, end) / share, 0)


def _averaging_matrix(translation: Translation, size: Dim, bins: int, dtype: np.dtype) -> Tensor:
    """Of shape (size, bins). Bin i spans floor(i * size / bins) up to ceil((i + 1) * size / bins)."""
    length = translation.size_scalar(size, np.int64)
    scaled, positions = translation.arange(bins) * length, translation.arange(size).unsqueeze(1)
    start, stop = scaled / bins, (scaled + length + (bins - 1)) / bins
    return ((positions >= start) & (positions < stop)).cast(dtype) / (stop - start).cast(dtype)


@translates("_contrib_AdaptiveAvgPooling2D", "_npx_adaptive_avg_pooling2d")
def adaptive_average_pooling(translation: Translation, attributes: Attributes, x: Tensor) -> Tensor:
    x.expect_rank(4)
    sizes = attributes.integers(attributes.first_of("output_size", "kernel"), (1,))
    rows, columns = sizes[0], sizes[-1]
    if min(sizes) < 1:
        raise ValueError(f"output_size {sizes} is not positive")
    if (rows, columns) == (1, 1):
        return x.apply("GlobalAveragePool")
    x = x.apply("MatMul", _averaging_matrix(translation, x.shape[3], columns, x.dtype))
    return _averaging_matrix(translation, x.shape[2], rows, x.dtype).transpose(1, 0).apply("MatMul", x)
