"""How MXNet rounds values, weights and biases to int8, in terms of QuantizeLinear and DequantizeLinear.

A quantized tensor travels as three: integers, minimum and maximum. Where MXNet has an int32 sum that awaits
requantizing, the first of the three is its float value.
"""

import math
from collections.abc import Sequence

import numpy as np

from graphweld.formats.mxnet.attributes import Attributes
from graphweld.formats.mxnet.tensor import Tensor

# How many steps span the largest magnitude in MXNet's oneDNN kernels, which have no zero point.
STEPS = {np.dtype(np.int8): 127.5, np.dtype(np.uint8): 255.5}
_SMALLEST_RANGE = 1e-30  # keeps the scale of an all-zero tensor usable
_LARGEST_BIAS = 2**30  # in steps of the int32 sums


def largest_magnitude(*bounds: Tensor) -> Tensor:
    """The largest absolute value, as a scalar. It is a constant if the bounds are, as int8 kernels need."""
    translation, arrays = bounds[0].translation, [bound.array for bound in bounds]
    if all(array is not None for array in arrays):
        return translation.constant(
            max(_SMALLEST_RANGE, *(np.abs(np.asarray(array)).max() for array in arrays)), np.float32
        )
    return translation.op("Max", *(bound.reshape([]).apply("Abs") for bound in bounds), _SMALLEST_RANGE)


def times(x: Tensor, factor: float) -> Tensor:
    return x * factor if x.array is None else x.translation.constant(x.array * np.float32(factor))


def symmetric(magnitude: Tensor) -> list[Tensor]:
    return [times(magnitude, -1).reshape([1]), magnitude.reshape([1])]


def range_of(attributes: Attributes, x: Tensor) -> list[Tensor]:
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


def to_steps(x: Tensor, bounds: Sequence[Tensor], dtype: np.dtype, steps: float | None = None) -> list[Tensor]:
    magnitude = largest_magnitude(*bounds)
    step = times(magnitude, 1 / (steps or STEPS[dtype]))
    integers = x.cast(np.float32).apply("QuantizeLinear", step, x.translation.constant(0, dtype))
    return [integers, *(bounds if dtype == np.uint8 else symmetric(magnitude))]


def floats_to_steps(x: Tensor, bounds: Sequence[Tensor], dtype: np.dtype) -> list[Tensor]:
    """Where ties are common this multiplies as MXNet does, since dividing by the step rounds them differently.

    Pixels scaled to ±1 all lie on ties, and so does the extreme of a range that was just measured. Elsewhere a plain
    QuantizeLinear fuses better.
    """
    magnitude, steps = largest_magnitude(*bounds), np.float32(STEPS[dtype])
    if magnitude.array is not None and not _is_rescaled_input(x):
        return to_steps(x, bounds, dtype)
    gain = magnitude.like(steps) / magnitude if magnitude.array is None else magnitude.like(steps / magnitude.array)
    integers = (x.cast(np.float32) * gain).apply("QuantizeLinear", *unit_steps(x, dtype))
    return [integers, *(bounds if dtype == np.uint8 else symmetric(magnitude))]


def _is_rescaled_input(x: Tensor) -> bool:
    while operands := x.made_by("Cast", "Transpose", "Reshape", "Add", "Sub", "Mul", "Div", "BatchNormalization"):
        x = operands[0]
    return x.array is None and x.value.producer() is None


def unit_steps(x: Tensor, dtype: np.dtype) -> tuple[Tensor, Tensor]:
    return x.translation.constant(1, np.float32), x.translation.constant(0, dtype)


def from_steps(x: Tensor, low: Tensor, high: Tensor) -> Tensor:
    if x.is_float:
        return x
    if x.dtype not in STEPS:
        raise ValueError(f"a quantized tensor is int8 or uint8, not {x.dtype}")
    return x.apply("DequantizeLinear", times(largest_magnitude(low, high), 1 / STEPS[x.dtype]), _zero_point(x))


def _zero_point(x: Tensor, shape: tuple[int, ...] = ()) -> Tensor:
    """Weights do not share theirs: ONNX Runtime fails to load those that do, under `session.x64quantprecision`."""
    return x.translation.constant(np.zeros(shape, x.dtype), name=None if x.array is None else f"{x.value.name}_zero")


def dequantize_operands(operands: Sequence[Tensor], ranges: Sequence[Tensor]) -> list[Tensor]:
    """`ranges` holds a minimum and a maximum for each integer operand, in order."""
    pending = list(ranges)
    if len(pending) < 2 * sum(operand.dtype in STEPS for operand in operands):
        raise ValueError("a quantized operand comes without its range")
    return [from_steps(x, pending.pop(0), pending.pop(0)) if x.dtype in STEPS else x for x in operands]


def quantize_weights(
    data: Tensor, name: str | None, weights: np.ndarray, bias: np.ndarray, per_channel: bool
) -> tuple[Tensor, Tensor]:
    """Float weights as dequantized int8, and the bias that goes with them."""
    translation, rows = data.translation, weights.reshape(len(weights), -1)
    magnitudes = np.abs(rows).max(axis=1) if per_channel else np.abs(rows).max()
    # The largest weight lands on a tie, so this multiplies in float32 exactly as MXNet does.
    gains = np.float32(STEPS[np.dtype(np.int8)]) / np.maximum(magnitudes, np.float32(_SMALLEST_RANGE))
    match data.made_by("DequantizeLinear"):
        case [_, Tensor(array=np.ndarray() as data_step), _]:
            limits = np.float32(_LARGEST_BIAS) * data_step / np.abs(bias)
            gains = np.minimum(gains, limits if per_channel else limits.min())
    integers = np.rint(rows * gains.reshape(-1, 1)).clip(-128, 127).astype(np.int8).reshape(weights.shape)
    stored, scale = translation.constant(integers, name=f"{name}_int8"), translation.constant(1 / gains, np.float32)
    weight = stored.apply("DequantizeLinear", scale, _zero_point(stored, gains.shape), axis=0)
    return weight, whole_bias(data, weight, translation.constant(bias, np.float32))


def whole_bias(data: Tensor, weight: Tensor, bias: Tensor, truncates: bool = False) -> Tensor:
    """The bias as a whole number of steps of the int32 sums, to which MXNet adds it."""
    data_operands, weight_operands = data.made_by("DequantizeLinear"), weight.made_by("DequantizeLinear")
    if not data_operands or not weight_operands:
        return bias
    data_step, weight_step = data_operands[1], weight_operands[1]
    match bias.made_by("DequantizeLinear"):
        case [Tensor(array=np.ndarray() as integers), Tensor(array=np.ndarray() as bias_step), _]:
            bias = bias.translation.constant(integers * bias_step, np.float32)
    if bias.array is None or data_step.array is None or weight_step.array is None:
        step = data_step * weight_step
        count = bias / step
        return (count.apply("Sign") * count.apply("Abs").apply("Floor") if truncates else count.apply("Round")) * step
    steps = np.maximum(data_step.array.astype(np.float64) * weight_step.array, np.finfo(np.float64).tiny)
    return bias.translation.constant((np.trunc if truncates else np.rint)(bias.array / steps) * steps, np.float32)


def finish(attributes: Attributes, result: Tensor, unsigned: bool, factor: Tensor | None = None) -> list[Tensor]:
    """The outputs of an operator that computes in int32, and may have its requantizing fused in.

    `factor` is the quantized data of a layer that multiplies it by int8 weights.
    """
    if attributes.flag("enable_float_output") or "enabled_float_output" in attributes:
        return [result]
    if "min_calib_range" not in attributes:
        if factor is not None:  # MXNet works out the range of the sums from whole numbers of steps
            result = result * math.prod(steps / int(steps) for steps in (STEPS[factor.dtype], STEPS[np.dtype(np.int8)]))
        return [result, *range_of(attributes, result)]
    bounds = range_of(attributes, result)
    return [to_steps(result, bounds, np.dtype(np.uint8 if unsigned else np.int8))[0], *bounds]
