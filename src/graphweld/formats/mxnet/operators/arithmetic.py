"""Element-wise operators of two tensors, or of a tensor and a number, under all their names."""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from graphweld.formats.mxnet.attributes import Attributes
from graphweld.formats.mxnet.fitting import describe
from graphweld.formats.mxnet.operators.table import translates
from graphweld.formats.mxnet.operators.unary import as_float
from graphweld.formats.mxnet.tensor import Misfit, Tensor
from graphweld.formats.mxnet.translation import Translation
from graphweld.operators.sizes import Dim, symbols_of

Function = str | Callable[[Tensor, Tensor], Tensor]

_MASKED_OUT = -1e9  # a score this low has a weight of exactly 0 after softmax


def _multiply(x: Tensor, y: Tensor) -> Tensor:
    return _masked_softmax(x, y) or _masked_softmax(y, x) or x * y


def _masked_softmax(weights: Tensor, mask: Tensor) -> Tensor | None:
    """GluonNLP's softmax(where(mask, scores, -1e18)) * mask, in the form that attention fusions know.

    The product only clears the rows that are masked whole.
    """
    match [operand for masked in weights.made_by("Softmax") for operand in masked.made_by("Where")]:
        case [condition, scores, low] if condition is mask.truth and low.array is not None and low.rank == 0:
            if low.array <= _MASKED_OUT:
                softmax = weights.value.producer()
                assert softmax is not None
                masked = condition.apply(
                    "Where", scores, weights.translation.constant(-np.inf, low.dtype), shape=weights.shape
                )
                weights = masked.apply("Softmax", axis=softmax.attributes.get_int("axis"))
                return condition.where(weights, 0)
    return None


def _modulo(x: Tensor, y: Tensor) -> Tensor:
    """The result has the divisor's sign, and is 0 if the divisor is."""
    by_zero = y.apply("Equal", 0)
    if not x.is_float:
        return x.apply("Mod", y + by_zero.cast(y.dtype))
    rest = x.apply("Mod", y, fmod=1)
    return by_zero.where(0, (rest.apply("Sign") * y < 0).where(rest + y, rest))


def _power(x: Tensor, y: Tensor) -> Tensor:
    return x * x if y.array is not None and y.rank == 0 and y.array == 2 else x.apply("Pow", y)


def _arctan2(y: Tensor, x: Tensor) -> Tensor:
    y, x = as_float(y), as_float(x)
    angle = (y / x).apply("Atan")
    angle = (x < 0).where((y < 0).where(angle - math.pi, angle + math.pi), angle)
    return (x.apply("Equal", 0) & y.apply("Equal", 0)).where(0, angle)


def _logical(op_type: str) -> Function:
    return lambda x, y: x.cast(np.bool_).apply(op_type, y.cast(np.bool_))


# The classic name, the name in files before 0.9, the NumPy name, and what it does.
_OPERATORS: list[tuple[str | None, str | None, str | None, Function]] = [
    ("plus", "Plus", "add", "Add"),
    ("minus", "Minus", "subtract", "Sub"),
    ("mul", "Mul", "multiply", _multiply),
    ("div", "Div", None, "Div"),
    ("mod", "Mod", "mod", _modulo),
    ("power", "Power", "power", _power),
    ("maximum", "Maximum", "maximum", "Max"),
    ("minimum", "Minimum", "minimum", "Min"),
    ("hypot", "Hypot", "hypot", lambda x, y: (x * x + y * y).apply("Sqrt")),
    ("equal", "Equal", "equal", "Equal"),
    ("not_equal", "Not_Equal", "not_equal", lambda x, y: ~x.apply("Equal", y)),
    ("greater", "Greater", "greater", "Greater"),
    ("greater_equal", "Greater_Equal", "greater_equal", "GreaterOrEqual"),
    ("lesser", "Lesser", "less", "Less"),
    ("lesser_equal", "Lesser_Equal", "less_equal", "LessOrEqual"),
    ("logical_and", "Logical_And", "logical_and", _logical("And")),
    ("logical_or", "Logical_Or", "logical_or", _logical("Or")),
    ("logical_xor", "Logical_Xor", "logical_xor", _logical("Xor")),
    (None, None, "true_divide", lambda x, y: as_float(x) / as_float(y)),
    (None, None, "floor_divide", lambda x, y: (as_float(x) / as_float(y)).apply("Floor").cast(x.dtype)),
    (None, None, "fmod", lambda x, y: x.apply("Mod", y, fmod=1)),
    (None, None, "arctan2", _arctan2),
    (None, None, "copysign", lambda x, y: (y < 0).where(x.apply("Abs").apply("Neg"), x.apply("Abs"))),
    *(
        (None, None, f"bitwise_{op.lower()}", lambda x, y, op=op: x.apply(op if x.dtype == bool else f"Bitwise{op}", y))  # type: ignore[misc]
        for op in ("And", "Or", "Xor")
    ),
]
_MORE_NAMES = {
    "plus": (("elemwise_add", "_add", "_grad_add"), ("broadcast_add",)),
    "minus": (("elemwise_sub", "_sub"), ("broadcast_sub",)),
    "mul": (("elemwise_mul",), ()),
    "div": (("elemwise_div", "_scatter_elemwise_div"), ()),
}
_FOLDS: dict[Function, Callable[[float, float], float]] = {"Add": np.add, "Sub": np.subtract, _multiply: np.multiply}


def _call(function: Function, x: Tensor, y: Tensor) -> Tensor:
    return x.apply(function, y) if isinstance(function, str) else function(x, y)


def common_shape(translation: Translation, tensors: Sequence[Tensor]) -> list[Dim]:
    """The shape of operands that MXNet requires to be alike. A size of 1 may be a blank, and gives way."""
    rank = max(tensor.rank for tensor in tensors)
    for tensor in tensors:
        tensor.expect_rank(rank)
    shape: list[Dim] = []
    for sizes in zip(*(tensor.shape for tensor in tensors), strict=True):
        stated = [size for size in sizes if size != 1] or [1]
        numbers = {size for size in stated if isinstance(size, int)}
        if len(numbers) > 1:
            raise Misfit(f"the shapes {' and '.join(describe(tensor.shape) for tensor in tensors)} differ", *tensors)
        for size in stated[1:]:
            translation.note_equal(stated[0], size)
        shape.append(numbers.pop() if numbers else min(stated, key=lambda size: len(symbols_of(size))))
    return shape


def _same_type(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """MXNet allows no mixture here, save that stored weights are converted as they load."""
    return (x.cast(y.dtype), y) if x.array is not None else (x, y.cast(x.dtype))


def _promote(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """As NumPy does, but an integer never widens a float."""
    dtype = np.result_type(x.dtype, y.dtype) if x.is_float == y.is_float else (x if x.is_float else y).dtype
    return x.cast(dtype), y.cast(dtype)


def _prefer_full_rank(translation: Translation, x: Tensor, y: Tensor) -> None:
    """Weights and position tables broadcast to the data, and hardly ever the data to them."""
    for data, weight in ((x, y), (y, x)):
        if data.is_data and not weight.is_data:
            translation.prefer_rank(data, weight.rank)


def _elementwise(function: Function, translation: Translation, attributes: Attributes, x: Tensor, y: Tensor) -> Tensor:
    shape = common_shape(translation, (x, y))
    x, y = _same_type(*(each.of_length(shape[0]) if each.of_length else each for each in (x, y)))
    result = _call(function, x, y).cast(x.dtype)
    result.shape = tuple(shape)
    return result


def _broadcast(function: Function, translation: Translation, attributes: Attributes, x: Tensor, y: Tensor) -> Tensor:
    _prefer_full_rank(translation, x, y)
    x, y = _same_type(x, y)
    return _call(function, x, y).cast(x.dtype)


def _numpy(function: Function, translation: Translation, attributes: Attributes, x: Tensor, y: Tensor) -> Tensor:
    _prefer_full_rank(translation, x, y)
    return _call(function, *_promote(x, y))


def _scalar(function: Function, reverse: bool, translation: Translation, attributes: Attributes, x: Tensor) -> Tensor:
    number = attributes.number("scalar")
    if x.fill is not None and x.is_float and function in _FOLDS:
        pair = (number, x.fill) if reverse else (x.fill, number)
        return translation.full(x.shape, float(_FOLDS[function](*pair)), x.dtype)
    scalar = translation.constant(number, x.dtype)
    return _call(function, *((scalar, x) if reverse else (x, scalar))).cast(x.dtype)


def _numpy_scalar(
    function: Function, reverse: bool, translation: Translation, attributes: Attributes, x: Tensor
) -> Tensor:
    number = attributes.number("scalar")
    if not attributes.flag("is_int", number.is_integer()):
        x = as_float(x)
    elif x.dtype == np.bool_:
        x = x.cast(np.int64)
    scalar = translation.constant(number, x.dtype)
    return _call(function, *((scalar, x) if reverse else (x, scalar)))


def _register(classic: str | None, old: str | None, numpy: str | None, function: Function) -> None:
    if classic and old:
        alike, broadcasting = _MORE_NAMES.get(classic, ((), ()))
        translates(f"_{classic}", f"_{old}", *alike)(functools.partial(_elementwise, function))
        translates(f"broadcast_{classic}", *broadcasting)(functools.partial(_broadcast, function))
        for lower, upper in (("", ""), ("r", "R")):
            names = f"_{lower}{classic}_scalar", f"_{upper}{old.replace('_', '')}Scalar"
            translates(*names)(functools.partial(_scalar, function, bool(lower)))
    if numpy:
        translates(f"_npi_{numpy}")(functools.partial(_numpy, function))
        for prefix in ("", "r"):
            translates(f"_npi_{prefix}{numpy}_scalar")(functools.partial(_numpy_scalar, function, bool(prefix)))


for _row in _OPERATORS:
    _register(*_row)


@translates("add_n", "ElementWiseSum", "_npx_add_n")
def add_n(translation: Translation, attributes: Attributes, first: Tensor, *others: Tensor) -> Tensor:
    return functools.reduce(functools.partial(_elementwise, "Add", translation, attributes), others, first)


@translates("where")
def where(translation: Translation, attributes: Attributes, condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    if condition.rank == 1 and x.rank > 1:  # it selects rows
        condition = condition.reshape([*condition.shape, *[1] * (x.rank - 1)])
    shape = common_shape(translation, (x, y, condition))
    x, y = _same_type(x, y)
    # A ones_like would make its operand look as if it had a second reader.
    if y.fill is not None:
        y = translation.constant(y.fill, y.dtype)
    elif x.fill is not None:
        x = translation.constant(x.fill, x.dtype)
    return condition.cast(np.bool_).apply("Where", x, y, shape=shape)


@translates("_npi_where")
def numpy_where(translation: Translation, attributes: Attributes, condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    return condition.where(*_promote(x, y))


translates("_npi_where_rscalar")(
    lambda translation, attributes, condition, x: condition.where(x, attributes.number("scalar"))
)
translates("_npi_where_lscalar")(
    lambda translation, attributes, condition, y: condition.where(attributes.number("scalar"), y)
)
translates("_npi_where_scalar2")(
    lambda translation, attributes, condition: condition.where(
        translation.constant(attributes.number("x"), np.float32), attributes.number("y")
    )
)
