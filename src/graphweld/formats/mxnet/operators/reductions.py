"""Sums, extremes, norms and sorting."""

import functools
from collections.abc import Callable, Sequence

import numpy as np

from graphweld.formats.mxnet.attributes import Attributes
from graphweld.formats.mxnet.operators.table import translates
from graphweld.formats.mxnet.operators.unary import as_float
from graphweld.formats.mxnet.tensor import Tensor
from graphweld.formats.mxnet.translation import Translation
from graphweld.operators.sizes import Dim, product

Reduction = Callable[[Tensor, Sequence[int], bool], Tensor]


def reduce(op_type: str, x: Tensor, axes: Sequence[int], keep: bool = True) -> Tensor:
    return x.apply(op_type, sorted({x.axis(axis) for axis in axes}), keepdims=int(keep)) if axes else x


def _plain(op_type: str) -> Reduction:
    return functools.partial(reduce, op_type)


def _skipping_nan(op_type: str, neutral: float) -> Reduction:
    return lambda x, axes, keep: reduce(op_type, x.apply("IsNaN").where(neutral, x), axes, keep)


def _truth(op_type: str) -> Reduction:
    return lambda x, axes, keep: reduce(op_type, x.cast(np.bool_).cast(np.int32), axes, keep).cast(np.bool_)


def _variance(x: Tensor, axes: Sequence[int], keep: bool) -> Tensor:
    centred = x - reduce("ReduceMean", x, axes)
    return reduce("ReduceMean", centred * centred, axes, keep)


def _classic(reduction: Reduction, translation: Translation, attributes: Attributes, x: Tensor) -> Tensor:
    axes = [x.axis(axis) for axis in attributes.integers("axis", ())]
    if attributes.flag("exclude") or not axes:
        translation.prefer_rank(x, len(axes) + 1)
        axes = [axis for axis in range(x.rank) if axis not in axes]
    return reduction(x, axes, attributes.flag("keepdims")).at_least_vector()


def _numpy_axes(attributes: Attributes, x: Tensor) -> Sequence[int]:
    return () if attributes.is_empty_tuple("axis") else attributes.integers("axis", tuple(range(x.rank)))


def _numpy(reduction: Reduction, translation: Translation, attributes: Attributes, x: Tensor) -> Tensor:
    if "initial" in attributes:
        raise ValueError("the attribute initial is not supported")
    x = x.cast(attributes.dtype(default=np.dtype(np.int64) if x.dtype == np.bool_ else x.dtype))
    return reduction(x, _numpy_axes(attributes, x), attributes.flag("keepdims"))


for _names, _reduction in {
    ("sum", "sum_axis"): _plain("ReduceSum"),
    ("max", "max_axis"): _plain("ReduceMax"),
    ("min", "min_axis"): _plain("ReduceMin"),
    ("mean",): _plain("ReduceMean"),
    ("prod",): _plain("ReduceProd"),
    ("nansum",): _skipping_nan("ReduceSum", 0),
    ("nanprod",): _skipping_nan("ReduceProd", 1),
    ("_square_sum",): _plain("ReduceSumSquare"),
}.items():
    translates(*_names)(functools.partial(_classic, _reduction))

for _names, _reduction in {
    ("sum",): _plain("ReduceSum"),
    ("max", "amax"): _plain("ReduceMax"),
    ("min", "amin"): _plain("ReduceMin"),
    ("prod", "product"): _plain("ReduceProd"),
    ("mean",): lambda x, axes, keep: reduce("ReduceMean", as_float(x), axes, keep),
    ("all",): _truth("ReduceMin"),
    ("any", "sometrue"): _truth("ReduceMax"),
}.items():
    for _prefix in ("_np_", "_npi_"):
        translates(*(_prefix + name for name in _names))(functools.partial(_numpy, _reduction))


@translates("norm", "_npx_norm")
def norm(translation: Translation, attributes: Attributes, x: Tensor) -> Tensor:
    op_type = f"ReduceL{attributes.choice('ord', ('1', '2'), '2')}"
    return _classic(_plain(op_type), translation, attributes, as_float(x)).cast(
        attributes.dtype("out_dtype", as_float(x).dtype)
    )


@translates("moments")
def moments(translation: Translation, attributes: Attributes, x: Tensor) -> list[Tensor]:
    axes, keep = attributes.integers("axes", tuple(range(x.rank))), attributes.flag("keepdims")
    return [reduce("ReduceMean", x, axes, keep).at_least_vector(), _variance(x, axes, keep).at_least_vector()]


@translates("_npi_var")
def variance(translation: Translation, attributes: Attributes, x: Tensor) -> Tensor:
    x = as_float(x.cast(attributes.dtype(default=x.dtype)))
    axes, lost = _numpy_axes(attributes, x), attributes.integer("ddof", 0)
    result = _variance(x, axes, attributes.flag("keepdims"))
    count = translation.size_scalar(product(x.shape[x.axis(axis)] for axis in axes), x.dtype)
    return result * (count / (count - lost)) if lost else result


translates("_npi_std")(lambda translation, attributes, x: variance(translation, attributes, x).apply("Sqrt"))


@translates("_np_cumsum", "_npi_cumsum", "cumsum")
def cumulative_sum(translation: Translation, attributes: Attributes, x: Tensor) -> Tensor:
    x = (x if "axis" in attributes else x.flatten()).cast(
        attributes.dtype(default=np.dtype(np.int64) if x.dtype == bool else x.dtype)
    )
    return x.apply("CumSum", translation.constant(x.axis(attributes.integer("axis", 0))))


def _position(op_type: str, translation: Translation, attributes: Attributes, x: Tensor) -> Tensor:
    keep = attributes.flag("keepdims")
    if "axis" in attributes:
        return x.apply(op_type, axis=x.axis(attributes.integer("axis")), keepdims=int(keep))
    return x.flatten().apply(op_type, keepdims=0).reshape([1] * x.rank if keep else [])


def _classic_position(op_type: str, translation: Translation, attributes: Attributes, x: Tensor) -> Tensor:
    return _position(op_type, translation, attributes, x).cast(x.dtype).at_least_vector()


for _op_type in ("ArgMax", "ArgMin"):
    translates(_op_type.lower())(functools.partial(_classic_position, _op_type))
    translates(f"_npi_{_op_type.lower()}")(functools.partial(_position, _op_type))
translates("argmax_channel")(
    lambda translation, attributes, x: x.apply("ArgMax", axis=x.axis(1), keepdims=0).cast(x.dtype)
)


def top(x: Tensor, axis: int, count: Dim, largest: bool = True) -> list[Tensor]:
    """Values and int64 positions, in order. Ties keep the order they had."""
    axis = x.axis(axis)
    shape = (*x.shape[:axis], count, *x.shape[axis + 1 :])
    return x.translation.ops("TopK", [x, [count]], [shape, shape], axis=axis, largest=int(largest))


def _ordered(attributes: Attributes, x: Tensor, count: int, ascending: bool) -> tuple[Tensor, int, Tensor, Tensor]:
    x = x.flatten() if attributes.is_none("axis") else x
    axis = x.axis(attributes.integer("axis", -1))
    values, positions = top(x, axis, count if count > 0 else x.shape[axis], not attributes.flag("is_ascend", ascending))
    return x, axis, values, positions


@translates("topk", "_npx_topk")
def topk(translation: Translation, attributes: Attributes, x: Tensor) -> Tensor | list[Tensor]:
    source, axis, values, positions = _ordered(attributes, x, attributes.integer("k", 1), ascending=False)
    match attributes.choice("ret_typ", ("indices", "value", "both", "mask"), "indices"):
        case "indices":
            return positions.cast(attributes.dtype())
        case "value":
            return values
        case "both":
            return [values, positions.cast(attributes.dtype())]
    ones = translation.full(positions.shape, 1, x.dtype)
    return (
        translation.full(source.shape, 0, x.dtype).apply("ScatterElements", positions, ones, axis=axis).reshape(x.shape)
    )


translates("sort", "_npi_sort")(lambda translation, attributes, x: _ordered(attributes, x, 0, ascending=True)[2])
translates("argsort", "_npi_argsort")(
    lambda translation, attributes, x: _ordered(attributes, x, 0, ascending=True)[3].cast(attributes.dtype())
)
