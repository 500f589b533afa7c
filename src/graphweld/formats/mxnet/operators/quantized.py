"""MXNet's int8 operators, as float operators between DequantizeLinear and QuantizeLinear.

A quantized tensor travels as three: integers, minimum and maximum. Where MXNet has an int32 sum that awaits
requantizing, the first of the three is its float value.
"""

import functools
import math
from collections.abc import Sequence

import numpy as np

from graphweld.formats.mxnet.attributes import Attributes
from graphweld.formats.mxnet.operators.table import find_translator, translates
from graphweld.formats.mxnet.tensor import Tensor
from graphweld.formats.mxnet.translation import Translation

# How many steps span the largest magnitude in MXNet's oneDNN kernels, which have no zero point.
_STEPS = {np.dtype(np.int8): 127.5, np.dtype(np.uint8): 255.5}
_REQUANTIZE_STEPS = 127.0
_SMALLEST_RANGE = 1e-30  # keeps the scale of an all-zero tensor usable
_LARGEST_BIAS = 2**30  # in steps of the int32 sums


def _magnitude(*bounds: Tensor) -> Tensor:
    """The largest absolute value, as a scalar. It is a constant if the bounds are, as int8 kernels need."""
    translation, arrays = bounds[0].translation, [bound.array for bound in bounds]
    if all(array is not None for array in arrays):
        return translation.constant(
            max(_SMALLEST_RANGE, *(np.abs(np.asarray(array)).max() for array in arrays)), np.float32
        )
    return translation.op("Max", *(bound.reshape([]).apply("Abs") for bound in bounds), _SMALLEST_RANGE)


def _times(x: Tensor, factor: float) -> Tensor:
    return x * factor if x.array is None else x.translation.constant(x.array * np.float32(factor))


def _symmetric(magnitude: Tensor) -> list[Tensor]:
    return [_times(magnitude, -1).reshape([1]), magnitude.reshape([1])]


def _range_of(attributes: Attributes, x: Tensor) -> list[Tensor]:
    """As calibrated, or else as measured on each run."""
    translation = x.translation
    if "min_calib_range" in attributes and "max_calib_range" in attributes:
        return [
            translation.constant([attributes.number(name)], np.float32)
            for name in ("min_calib_range", "max_calib_range")
        ]
    if x.array is not None:
        return [translation.constant([bound], np.float32) for bound in (x.array.min(), x.array.max())]
    return [x.apply(op_type, keepdims=0).reshape([1]) for op_type in ("ReduceMin", "ReduceMax")]


def _quantize(x: Tensor, bounds: Sequence[Tensor], dtype: np.dtype, steps: float | None = None) -> list[Tensor]:
    magnitude = _magnitude(*bounds)
    step = _times(magnitude, 1 / (steps or _STEPS[dtype]))
    integers = x.cast(np.float32).apply("QuantizeLinear", step, x.translation.constant(0, dtype))
    return [integers, *(bounds if dtype == np.uint8 else _symmetric(magnitude))]


def _dequantize(x: Tensor, low: Tensor, high: Tensor) -> Tensor:
    if x.is_float:
        return x
    if x.dtype not in _STEPS:
        raise ValueError(f"a quantized tensor is int8 or uint8, not {x.dtype}")
    return x.apply("DequantizeLinear", _times(_magnitude(low, high), 1 / _STEPS[x.dtype]), 0)


def dequantize_operands(operands: Sequence[Tensor], ranges: Sequence[Tensor]) -> list[Tensor]:
    """`ranges` holds a minimum and a maximum for each integer operand, in order."""
    pending = list(ranges)
    if len(pending) < 2 * sum(operand.dtype in _STEPS for operand in operands):
        raise ValueError("a quantized operand comes without its range")
    return [_dequantize(x, pending.pop(0), pending.pop(0)) if x.dtype in _STEPS else x for x in operands]


def quantize_weights(
    data: Tensor, name: str | None, weights: np.ndarray, bias: np.ndarray, per_channel: bool
) -> tuple[Tensor, Tensor]:
    """Float weights as dequantized int8, and the bias rounded to the step of the int32 sums."""
    translation, rows = data.translation, weights.reshape(len(weights), -1)
    magnitudes = np.abs(rows).max(axis=1) if per_channel else np.abs(rows).max()
    # The largest weight lands on a tie, so this multiplies in float32 exactly as MXNet does.
    gains = np.float32(_STEPS[np.dtype(np.int8)]) / np.maximum(magnitudes, np.float32(_SMALLEST_RANGE))
    match data.made_by("DequantizeLinear"):
        case [_, Tensor(array=np.ndarray() as data_step), _]:
            limits = np.float32(_LARGEST_BIAS) * data_step / np.abs(bias)
            gains = np.minimum(gains, limits if per_channel else limits.min())
            sum_steps = data_step / gains.astype(np.float64)
            bias = np.rint(bias / sum_steps) * sum_steps
    integers = np.rint(rows * gains.reshape(-1, 1)).clip(-128, 127).astype(np.int8).reshape(weights.shape)
    scale, zero = translation.constant(1 / gains, np.float32), translation.constant(np.zeros(gains.shape, np.int8))
    weight = translation.constant(integers, name=f"{name}_int8").apply("DequantizeLinear", scale, zero, axis=0)
    return weight, translation.constant(bias, np.float32)


def finish(attributes: Attributes, result: Tensor, unsigned: bool, factor: Tensor | None = None) -> list[Tensor]:
    """The outputs of an operator that computes in int32, and may have its requantizing fused in.

    `factor` is the quantized data of a layer that multiplies it by int8 weights.
    """
    if attributes.flag("enable_float_output") or "enabled_float_output" in attributes:
        return [result]
    if "min_calib_range" not in attributes:
        if factor is not None:  # MXNet works out the range of the sums from whole numbers of steps
            result = result * math.prod(
                steps / int(steps) for steps in (_STEPS[factor.dtype], _STEPS[np.dtype(np.int8)])
            )
        return [result, *_range_of(attributes, result)]
    return _quantize(result, _range_of(attributes, result), np.dtype(np.uint8 if unsigned else np.int8))


@translates("_contrib_quantize", "_npx_contrib_quantize")
def quantize(translation: Translation, attributes: Attributes, x: Tensor, low: Tensor, high: Tensor) -> list[Tensor]:
    return _quantize(x, [low, high], np.dtype(attributes.choice("out_type", ("int8", "uint8"), "uint8")))


@translates("_contrib_quantize_v2", "_npx_contrib_quantize_v2")
def quantize_v2(translation: Translation, attributes: Attributes, x: Tensor) -> list[Tensor]:
    if x.dtype in _STEPS:  # already quantized by the caller
        whole = (0, 255) if x.dtype == np.uint8 else (-127, 127)
        return [
            x,
            *(
                _range_of(attributes, x)
                if "min_calib_range" in attributes
                else (translation.constant([n], np.float32) for n in whole)
            ),
        ]
    kind = attributes.choice("out_type", ("int8", "uint8", "auto"), "int8")
    if kind == "auto":
        kind = "uint8" if attributes.number("min_calib_range", -1.0) >= 0 else "int8"
    return _quantize(x, _range_of(attributes, x), np.dtype(kind))


@translates("_contrib_dequantize", "_npx_contrib_dequantize")
def dequantize(translation: Translation, attributes: Attributes, x: Tensor, low: Tensor, high: Tensor) -> Tensor:
    return _dequantize(x, low, high)


@translates("_contrib_requantize", "_npx_requantize")
def requantize(translation: Translation, attributes: Attributes, x: Tensor, low: Tensor, high: Tensor) -> list[Tensor]:
    x = _dequantize(x, low, high)
    kind = attributes.choice("out_type", ("int8", "uint8", "auto"), "int8")
    if kind == "uint8" or (kind == "auto" and attributes.number("min_calib_range", -1.0) >= 0):
        return _quantize(x, _range_of(attributes, x), np.dtype(np.uint8), 2 * _REQUANTIZE_STEPS + 1)
    return _quantize(x, _range_of(attributes, x), np.dtype(np.int8), _REQUANTIZE_STEPS)


def _in_float(name: str, translation: Translation, attributes: Attributes, operands: Sequence[Tensor]) -> Tensor:
    translate = find_translator(name)
    assert translate is not None
    result = translate(translation, attributes, *operands)
    return result if isinstance(result, Tensor) else result[0]


def _with_sums(name: str, translation: Translation, attributes: Attributes, *operands: Tensor) -> list[Tensor]:
    count = len(operands) // 3
    result = _in_float(name, translation, attributes, dequantize_operands(operands[:count], operands[count:]))
    unsigned = "add" in name and all(x.dtype == np.uint8 for x in operands[:count])
    return finish(attributes, result, unsigned, operands[0] if name in ("Convolution", "FullyConnected") else None)


def _in_same_range(
    name: str, translation: Translation, attributes: Attributes, x: Tensor, low: Tensor, high: Tensor
) -> list[Tensor]:
    result = _in_float(name, translation, attributes, [_dequantize(x, low, high)])
    return [result if x.is_float else _quantize(result, [low, high], x.dtype)[0], low, high]


def _moved(name: str, translation: Translation, attributes: Attributes, *operands: Tensor) -> list[Tensor]:
    return [_in_float(name, translation, attributes, operands[:-2]), *operands[-2:]]


def _normalized(name: str, translation: Translation, attributes: Attributes, *operands: Tensor) -> list[Tensor]:
    """MXNet's kernel takes only int8, so it first rounds uint8 data to that. It does not read `fix_gamma`.

    It folds the statistics into the weights, and oneDNN then normalizes again, by a variance of 1 plus epsilon.
    """
    x, *weights, low, high = operands
    if x.dtype == np.uint8:
        x = _quantize(_dequantize(x, low, high), [low, high], np.dtype(np.int8))[0]
    attributes = attributes.with_text("fix_gamma", "False")
    shrunk = [_times(bound, (1 + attributes.number("eps", 1e-3)) ** -0.5) for bound in (low, high)]
    result = _in_float(name, translation, attributes, [_dequantize(x, *shrunk), *weights])
    bounds = _range_of(attributes, result)
    return [_quantize(result, bounds, np.dtype(np.int8))[0], *bounds]


for _suffix, _wrapper, _name in (
    ("conv", _with_sums, "Convolution"),
    ("fully_connected", _with_sums, "FullyConnected"),
    ("elemwise_add", _with_sums, "elemwise_add"),
    ("elemwise_mul", _with_sums, "elemwise_mul"),
    ("npi_add", _with_sums, "_npi_add"),
    ("pooling", _in_same_range, "Pooling"),
    ("act", _in_same_range, "Activation"),
    ("flatten", _moved, "Flatten"),
    ("embedding", _moved, "Embedding"),
    ("reshape", _moved, "Reshape"),
    ("transpose", _moved, "transpose"),
    ("batch_norm", _normalized, "BatchNorm"),
    ("batch_norm_relu", _normalized, "_contrib_BatchNormWithReLU"),
):
    translates(f"_contrib_quantized_{_suffix}")(functools.partial(_wrapper, _name))
translates("_npx_quantized_reshape")(functools.partial(_moved, "_npx_reshape"))
translates("_npx_quantized_transpose")(functools.partial(_moved, "transpose"))


@translates("_contrib_quantized_concat")
def quantized_concat(translation: Translation, attributes: Attributes, *operands: Tensor) -> list[Tensor]:
    count = len(operands) // 3
    parts, ranges = operands[:count], operands[count:]
    joined = _in_float("Concat", translation, attributes, dequantize_operands(parts, ranges))
    dtype = np.dtype(np.uint8 if all(part.dtype == np.uint8 for part in parts) else np.int8)
    low, high = _symmetric(_magnitude(*ranges))
    return _quantize(joined, [translation.constant([0], np.float32) if dtype == np.uint8 else low, high], dtype)
