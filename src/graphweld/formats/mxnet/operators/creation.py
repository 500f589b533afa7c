"""Operators that make a tensor from attributes, or from the shape of another."""

import functools
import math

import numpy as np
import onnx_ir as ir

from graphweld.formats.mxnet.attributes import Attributes
from graphweld.formats.mxnet.builder import Builder
from graphweld.formats.mxnet.operators.reshaping import repeat_each
from graphweld.formats.mxnet.operators.table import translates
from graphweld.formats.mxnet.sizes import Size, multiply
from graphweld.formats.mxnet.tensor import Tensor


def _filled(fill: float | None, g: Builder, a: Attributes) -> Tensor:
    # MXNet deduces a blank size from the reader. Here it is 1, and broadcasts or is stretched by the reader.
    blanks = (-1,) if g.numpy_shapes else (-1, 0)
    stated = a.integers("shape", ())
    shape = [1 if size in blanks else size for size in stated]
    tensor = g.full(shape, a.number("value") if fill is None else fill, a.dtype())
    tensor.has_blanks = tuple(shape) != stated
    return tensor


translates("_zeros", "_zeros_without_dtype", "_npi_zeros")(functools.partial(_filled, 0))
translates("_ones", "_npi_ones")(functools.partial(_filled, 1))
translates("_full", "_npi_full")(functools.partial(_filled, None))
translates("zeros_like", "_np_zeros_like")(lambda g, a, x: g.full(x.shape, 0, x.dtype))
translates("ones_like", "_np_ones_like")(lambda g, a, x: g.full(x.shape, 1, x.dtype))
translates("_npi_full_like")(lambda g, a, x: g.full(x.shape, a.number("fill_value"), a.dtype(default=x.dtype)))


def _progression(steps: Tensor, start: float, step: float) -> Tensor:
    steps = steps if step == 1 else steps * step
    return steps if start == 0 else steps + start


@translates("_arange", "_npi_arange")
def arange(g: Builder, a: Attributes) -> Tensor:
    start, step, repeat = a.number("start", 0.0), a.number("step", 1.0), a.positive("repeat", 1)
    if a.flag("infer_range") and "stop" not in a:
        stand_in = g.track(ir.Value(), a.dtype(), [1], frozenset())
        stand_in.of_length = lambda length: _counting(g, a, length, a.dtype())
        return stand_in
    start, stop = (start, a.number("stop")) if "stop" in a else (0.0, start)
    steps = g.arange(max(math.ceil((stop - start) / step), 0), a.dtype())
    return repeat_each(_progression(steps, start, step), 0, repeat)


def _counting(g: Builder, a: Attributes, length: Size, dtype: np.dtype) -> Tensor:
    steps, repeat = g.arange(length), a.positive("repeat", 1)
    steps = (steps if repeat == 1 else steps / repeat).cast(dtype)
    return _progression(steps, a.number("start", 0.0), a.number("step", 1.0))


@translates("_contrib_arange_like", "_npx_arange_like")
def arange_like(g: Builder, a: Attributes, x: Tensor) -> Tensor:
    shape = [x.shape[x.axis(a.integer("axis"))]] if "axis" in a else x.shape
    return _counting(g, a, multiply(shape), x.dtype).reshape(shape)


@translates("_linspace", "_npi_linspace")
def linspace(g: Builder, a: Attributes) -> Tensor:
    start, count = a.number("start"), a.integer("num", 50)
    step = (a.number("stop") - start) / max(count - a.flag("endpoint", True), 1)
    return _progression(g.arange(count, np.float64), start, step).cast(a.dtype())


@translates("_eye", "_npi_eye")
def eye(g: Builder, a: Attributes) -> Tensor:
    rows = g.arange(a.integer("N")).unsqueeze(1) + a.integer("k", 0)
    return rows.apply("Equal", g.arange(a.integer("M", 0) or a.integer("N"))).cast(a.dtype())


def _triangle(upper: int, g: Builder, a: Attributes, x: Tensor) -> Tensor:
    g.prefer_rank(x, 2)
    return (x.expand(x.shape * 2) if x.rank == 1 else x).apply("Trilu", g.constant(a.integer("k", 0)), upper=upper)


translates("_npi_tril")(functools.partial(_triangle, 0))
translates("_npi_triu")(functools.partial(_triangle, 1))


@translates("one_hot", "_npx_one_hot")
def one_hot(g: Builder, a: Attributes, indices: Tensor) -> Tensor:
    # Unlike ONNX's OneHot, a negative index matches nothing.
    hot = indices.cast(np.int64).unsqueeze(-1).apply("Equal", g.arange(a.integer("depth")))
    on, off = a.number("on_value", 1.0), a.number("off_value", 0.0)
    return hot.cast(a.dtype()) if (on, off) == (1, 0) else hot.where(g.constant(on, np.float64), off).cast(a.dtype())


@translates("_contrib_index_array", "_npx_index_array")
def index_array(g: Builder, a: Attributes, x: Tensor) -> Tensor:
    planes = []
    for axis in map(x.axis, a.integers("axes", tuple(range(x.rank)))):
        planes.append(g.arange(x.shape[axis]).unsqueeze(*range(1, x.rank - axis + 1)).expand([*x.shape, 1]))
    return g.concat(planes, -1)
