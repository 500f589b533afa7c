"""Operators that make a tensor from attributes, or from the shape of another."""

import functools
import math

import numpy as np
import onnx_ir as ir

from graphweld.formats.mxnet.attributes import Attributes
from graphweld.formats.mxnet.operators.reshaping import repeat_each
from graphweld.formats.mxnet.operators.table import translates
from graphweld.formats.mxnet.tensor import Tensor
from graphweld.formats.mxnet.translation import Translation
from graphweld.operators.sizes import Dim, product


def _filled(fill: float | None, translation: Translation, attributes: Attributes) -> Tensor:
    # MXNet deduces a blank size from the reader. Here it is 1, and broadcasts or is stretched by the reader.
    blanks = (-1,) if translation.numpy_shapes else (-1, 0)
    stated = attributes.integers("shape", ())
    shape = [1 if size in blanks else size for size in stated]
    tensor = translation.full(shape, attributes.number("value") if fill is None else fill, attributes.dtype())
    tensor.has_blanks = tuple(shape) != stated
    return tensor


translates("_zeros", "_zeros_without_dtype", "_npi_zeros")(functools.partial(_filled, 0))
translates("_ones", "_npi_ones")(functools.partial(_filled, 1))
translates("_full", "_npi_full")(functools.partial(_filled, None))
translates("zeros_like", "_np_zeros_like")(lambda translation, attributes, x: translation.full(x.shape, 0, x.dtype))
translates("ones_like", "_np_ones_like")(lambda translation, attributes, x: translation.full(x.shape, 1, x.dtype))
translates("_npi_full_like")(
    lambda translation, attributes, x: translation.full(
        x.shape, attributes.number("fill_value"), attributes.dtype(default=x.dtype)
    )
)


def _progression(steps: Tensor, start: float, step: float) -> Tensor:
    steps = steps if step == 1 else steps * step
    return steps if start == 0 else steps + start


@translates("_arange", "_npi_arange")
def arange(translation: Translation, attributes: Attributes) -> Tensor:
    start, step, repeat = (
        attributes.number("start", 0.0),
        attributes.number("step", 1.0),
        attributes.positive("repeat", 1),
    )
    if attributes.flag("infer_range") and "stop" not in attributes:
        stand_in = translation.track(ir.Value(), attributes.dtype(), [1], frozenset())
        stand_in.of_length = lambda length: _counting(translation, attributes, length, attributes.dtype())
        return stand_in
    start, stop = (start, attributes.number("stop")) if "stop" in attributes else (0.0, start)
    steps = translation.arange(max(math.ceil((stop - start) / step), 0), attributes.dtype())
    return repeat_each(_progression(steps, start, step), 0, repeat)


def _counting(translation: Translation, attributes: Attributes, length: Dim, dtype: np.dtype) -> Tensor:
    steps, repeat = translation.arange(length), attributes.positive("repeat", 1)
    steps = (steps if repeat == 1 else steps / repeat).cast(dtype)
    return _progression(steps, attributes.number("start", 0.0), attributes.number("step", 1.0))


@translates("_contrib_arange_like", "_npx_arange_like")
def arange_like(translation: Translation, attributes: Attributes, x: Tensor) -> Tensor:
    shape = [x.shape[x.axis(attributes.integer("axis"))]] if "axis" in attributes else x.shape
    return _counting(translation, attributes, product(shape), x.dtype).reshape(shape)


@translates("_linspace", "_npi_linspace")
def linspace(translation: Translation, attributes: Attributes) -> Tensor:
    start, count = attributes.number("start"), attributes.integer("num", 50)
    step = (attributes.number("stop") - start) / max(count - attributes.flag("endpoint", True), 1)
    return _progression(translation.arange(count, np.float64), start, step).cast(attributes.dtype())


@translates("_eye", "_npi_eye")
def eye(translation: Translation, attributes: Attributes) -> Tensor:
    rows = translation.arange(attributes.integer("N")).unsqueeze(1) + attributes.integer("k", 0)
    return rows.apply("Equal", translation.arange(attributes.integer("M", 0) or attributes.integer("N"))).cast(
        attributes.dtype()
    )


def _triangle(upper: int, translation: Translation, attributes: Attributes, x: Tensor) -> Tensor:
    translation.prefer_rank(x, 2)
    return (x.expand(x.shape * 2) if x.rank == 1 else x).apply(
        "Trilu", translation.constant(attributes.integer("k", 0)), upper=upper
    )


translates("_npi_tril")(functools.partial(_triangle, 0))
translates("_npi_triu")(functools.partial(_triangle, 1))


@translates("one_hot", "_npx_one_hot")
def one_hot(translation: Translation, attributes: Attributes, indices: Tensor) -> Tensor:
    # Unlike ONNX's OneHot, a negative index matches nothing.
    hot = indices.cast(np.int64).unsqueeze(-1).apply("Equal", translation.arange(attributes.integer("depth")))
    on, off = attributes.number("on_value", 1.0), attributes.number("off_value", 0.0)
    return (
        hot.cast(attributes.dtype())
        if (on, off) == (1, 0)
        else hot.where(translation.constant(on, np.float64), off).cast(attributes.dtype())
    )


@translates("_contrib_index_array", "_npx_index_array")
def index_array(translation: Translation, attributes: Attributes, x: Tensor) -> Tensor:
    planes = []
    for axis in map(x.axis, attributes.integers("axes", tuple(range(x.rank)))):
        planes.append(translation.arange(x.shape[axis]).unsqueeze(*range(1, x.rank - axis + 1)).expand([*x.shape, 1]))
    return translation.concat(planes, -1)
