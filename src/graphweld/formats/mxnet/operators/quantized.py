"""MXNet's int8 operators, as float operators between DequantizeLinear and QuantizeLinear."""

import functools
from collections.abc import Sequence

import numpy as np

from graphweld.formats.mxnet.attributes import Attributes
from graphweld.formats.mxnet.operators.rounding import (
    STEPS,
    dequantize_operands,
    finish,
    floats_to_steps,
    from_steps,
    largest_magnitude,
    range_of,
    symmetric,
    times,
    to_steps,
    unit_steps,
    whole_bias,
)
from graphweld.formats.mxnet.operators.table import find_translator, translates
from graphweld.formats.mxnet.tensor import Tensor
from graphweld.formats.mxnet.translation import Translation

_REQUANTIZE_STEPS = 127.0


@translates("_contrib_quantize", "_npx_contrib_quantize")
def quantize(translation: Translation, attributes: Attributes, x: Tensor, low: Tensor, high: Tensor) -> list[Tensor]:
    return floats_to_steps(x, [low, high], np.dtype(attributes.choice("out_type", ("int8", "uint8"), "uint8")))


@translates("_contrib_quantize_v2", "_npx_contrib_quantize_v2")
def quantize_v2(translation: Translation, attributes: Attributes, x: Tensor) -> list[Tensor]:
    if x.dtype in STEPS:  # already quantized by the caller
        whole = (0, 255) if x.dtype == np.uint8 else (-127, 127)
        return [
            x,
            *(
                range_of(attributes, x)
                if "min_calib_range" in attributes
                else (translation.constant([n], np.float32) for n in whole)
            ),
        ]
    kind = attributes.choice("out_type", ("int8", "uint8", "auto"), "int8")
    if kind == "auto":
        kind = "uint8" if attributes.number("min_calib_range", -1.0) >= 0 else "int8"
    return floats_to_steps(x, range_of(attributes, x), np.dtype(kind))


@translates("_contrib_dequantize", "_npx_contrib_dequantize")
def dequantize(translation: Translation, attributes: Attributes, x: Tensor, low: Tensor, high: Tensor) -> Tensor:
    return from_steps(x, low, high)


@translates("_contrib_requantize", "_npx_requantize")
def requantize(translation: Translation, attributes: Attributes, x: Tensor, low: Tensor, high: Tensor) -> list[Tensor]:
    x = from_steps(x, low, high)
    kind = attributes.choice("out_type", ("int8", "uint8", "auto"), "int8")
    if kind == "uint8" or (kind == "auto" and attributes.number("min_calib_range", -1.0) >= 0):
        bounds = [translation.constant([0], np.float32), largest_magnitude(*range_of(attributes, x)).reshape([1])]
        return to_steps(x, bounds, np.dtype(np.uint8), 2 * _REQUANTIZE_STEPS + 1)
    return to_steps(x, range_of(attributes, x), np.dtype(np.int8), _REQUANTIZE_STEPS)


def in_float(name: str, translation: Translation, attributes: Attributes, operands: Sequence[Tensor]) -> Tensor:
    translate = find_translator(name)
    assert translate is not None
    result = translate(translation, attributes, *operands)
    return result if isinstance(result, Tensor) else result[0]


def _layer(name: str, translation: Translation, attributes: Attributes, *operands: Tensor) -> list[Tensor]:
    count = len(operands) // 3
    data, weight, *bias = dequantize_operands(operands[:count], operands[count:])
    bias = [whole_bias(data, weight, each, truncates=True) for each in bias]
    return finish(attributes, in_float(name, translation, attributes, [data, weight, *bias]), False, operands[0])


def _added(name: str, translation: Translation, attributes: Attributes, *operands: Tensor) -> list[Tensor]:
    """Beside a signed term, MXNet first rounds an unsigned one to the result's type and range."""
    terms = dequantize_operands(operands[:2], operands[2:])
    unsigned = [x.dtype == np.uint8 for x in operands[:2]]
    if sum(unsigned) == 1 and "min_calib_range" in attributes:
        place = unsigned.index(True)
        terms[place] = from_steps(*to_steps(terms[place], range_of(attributes, terms[place]), np.dtype(np.int8)))
    return finish(attributes, in_float(name, translation, attributes, terms), all(unsigned))


def _multiplied(name: str, translation: Translation, attributes: Attributes, *operands: Tensor) -> list[Tensor]:
    factors = dequantize_operands(operands[:2], operands[2:])
    return finish(attributes, in_float(name, translation, attributes, factors), unsigned=False)


def _in_same_range(
    name: str, translation: Translation, attributes: Attributes, x: Tensor, low: Tensor, high: Tensor
) -> list[Tensor]:
    if x.dtype in STEPS and attributes.text("pool_type", "max") == "avg":
        # Averages often lie on a tie. In steps of exactly 1 they stay there, and round to even as MXNet's do.
        unit = unit_steps(x, x.dtype)
        result = in_float(name, translation, attributes, [x.apply("DequantizeLinear", *unit)])
        return [result.apply("QuantizeLinear", *unit), low, high]
    result = in_float(name, translation, attributes, [from_steps(x, low, high)])
    return [result if x.is_float else to_steps(result, [low, high], x.dtype)[0], low, high]


def _moved(name: str, translation: Translation, attributes: Attributes, *operands: Tensor) -> list[Tensor]:
    return [in_float(name, translation, attributes, operands[:-2]), *operands[-2:]]


def _normalized(name: str, translation: Translation, attributes: Attributes, *operands: Tensor) -> list[Tensor]:
    """MXNet's kernel takes only int8, so it first rounds uint8 data to that. It does not read `fix_gamma`.

    It folds the statistics into the weights, and oneDNN then normalizes again, by a variance of 1 plus epsilon.
    """
    x, *weights, low, high = operands
    if x.dtype == np.uint8:
        x = to_steps(from_steps(x, low, high), [low, high], np.dtype(np.int8))[0]
    attributes = attributes.with_text("fix_gamma", "False")
    shrunk = [times(bound, (1 + attributes.number("eps", 1e-3)) ** -0.5) for bound in (low, high)]
    result = in_float(name, translation, attributes, [from_steps(x, *shrunk), *weights])
    bounds = range_of(attributes, result)
    return [to_steps(result, bounds, np.dtype(np.int8))[0], *bounds]


for _suffix, _wrapper, _name in (
    ("conv", _layer, "Convolution"),
    ("fully_connected", _layer, "FullyConnected"),
    ("elemwise_add", _added, "elemwise_add"),
    ("elemwise_mul", _multiplied, "elemwise_mul"),
    ("npi_add", _added, "_npi_add"),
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
    joined = in_float("Concat", translation, attributes, dequantize_operands(parts, ranges))
    dtype = np.dtype(np.uint8 if all(part.dtype == np.uint8 for part in parts) else np.int8)
    low, high = symmetric(largest_magnitude(*ranges))
    return to_steps(joined, [translation.constant([0], np.float32) if dtype == np.uint8 else low, high], dtype)
