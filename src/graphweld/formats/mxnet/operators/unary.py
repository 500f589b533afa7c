"""Element-wise functions of one tensor, activations and casts."""

import math
from collections.abc import Callable

import numpy as np

from graphweld.formats.mxnet.attributes import Attributes
from graphweld.formats.mxnet.operators.table import translates
from graphweld.formats.mxnet.tensor import Tensor
from graphweld.formats.mxnet.translation import Translation
from graphweld.graph.queries import GRADIENT_FACTOR

Function = str | Callable[[Tensor], Tensor]  # an ONNX operator, or how to build one


def _away_from_zero(x: Tensor) -> Tensor:
    # Adding a half first would round the float just below 0.5 up.
    size = x.apply("Abs")
    whole = size.apply("Floor")
    return x.apply("Sign") * (size - whole >= 0.5).where(whole + 1, whole)


def _ties_down(x: Tensor) -> Tensor:
    whole = x.apply("Floor")
    return (x - whole > 0.5).where(whole + 1, whole)


def _truncate(x: Tensor) -> Tensor:
    return (x < 0).where(x.apply("Ceil"), x.apply("Floor"))


def _cube_root(x: Tensor) -> Tensor:
    return x.apply("Sign") * x.apply("Abs").apply("Pow", 1 / 3)


def _log1p(x: Tensor) -> Tensor:
    # Near 0, 1 + x loses the digits of x, and a short series is exact to float32.
    return (x.apply("Abs") < 0.01).where(x * (1 - x * (0.5 - x / 3)), (x + 1).apply("Log"))


def _expm1(x: Tensor) -> Tensor:
    return (x.apply("Abs") < 0.01).where(x * (x * (x / 6 + 0.5) + 1), x.apply("Exp") - 1)


def _log_sigmoid(x: Tensor) -> Tensor:
    return x.apply("Neg").apply("Softplus").apply("Neg")


_ANY_TYPE: dict[str, Function] = {
    "abs": "Abs",
    "absolute": "Abs",
    "negative": "Neg",
    "relu": lambda x: x.apply("Relu") if x.is_float else x.apply("Max", 0),
    "sign": "Sign",
    "square": lambda x: x * x,
}
_ROUNDING: dict[str, Function] = {
    "ceil": "Ceil",
    "fix": _truncate,
    "floor": "Floor",
    "rint": _ties_down,
    "round": _away_from_zero,
    "trunc": _truncate,
}
_REAL: dict[str, Function] = {
    **{name: name.capitalize() for name in ("cos", "cosh", "erf", "exp", "log", "mish", "reciprocal", "sigmoid")},
    **{name: name.capitalize() for name in ("sin", "sinh", "softsign", "sqrt", "tan", "tanh")},
    **{f"arc{name}": f"A{name}" for name in ("cos", "cosh", "sin", "sinh", "tan", "tanh")},
    "cbrt": _cube_root,
    "degrees": lambda x: x * (180 / math.pi),
    "expm1": _expm1,
    "log10": lambda x: x.apply("Log") / math.log(10),
    "log1p": _log1p,
    "log2": lambda x: x.apply("Log") / math.log(2),
    "log_sigmoid": _log_sigmoid,
    "radians": lambda x: x * (math.pi / 180),
    "rcbrt": lambda x: _cube_root(x).apply("Reciprocal"),
    "rsqrt": lambda x: x.apply("Sqrt").apply("Reciprocal"),
}
_TESTS: dict[str, Function] = {
    "_npi_isfinite": lambda x: ~x.apply("IsInf") & ~x.apply("IsNaN"),
    "_npi_isinf": "IsInf",
    "_npi_isnan": "IsNaN",
    "_npi_isneginf": lambda x: x.apply("IsInf", detect_positive=0),
    "_npi_isposinf": lambda x: x.apply("IsInf", detect_negative=0),
}
_ACTIVATIONS: dict[str, Function] = {
    **{name: _REAL[name] for name in ("log_sigmoid", "mish", "sigmoid", "softsign", "tanh")},
    "relu": "Relu",
    "softrelu": "Softplus",
}


def _call(function: Function, x: Tensor) -> Tensor:
    return x.apply(function) if isinstance(function, str) else function(x)


def as_float(x: Tensor) -> Tensor:
    return x if x.is_float else x.cast(np.float32)


def _register(name: str, classic: Function, numpy: Function) -> None:
    translates(name)(lambda translation, attributes, x: _call(classic, x))
    translates(f"_npi_{name}", f"_npx_{name}")(lambda translation, attributes, x: _call(numpy, x))


def _register_real(name: str, function: Function) -> None:
    _register(name, lambda x: _call(function, as_float(x)).cast(x.dtype), lambda x: _call(function, as_float(x)))


def _register_rounding(name: str, function: Function) -> None:
    def rounded(x: Tensor) -> Tensor:
        return _call(function, x) if x.is_float else x

    _register(name, rounded, rounded)


for _name, _function in _ANY_TYPE.items():
    _register(_name, _function, _function)
for _name, _function in _REAL.items():
    _register_real(_name, _function)
for _name, _function in _ROUNDING.items():
    _register_rounding(_name, _function)
for _name, _function in _TESTS.items():
    translates(_name)(lambda translation, attributes, x, *, function=_function: _call(function, as_float(x)))
_register("logical_not", lambda x: (~x.cast(np.bool_)).cast(x.dtype), lambda x: ~x.cast(np.bool_))
translates("_contrib_round_ste")(lambda translation, attributes, x: _away_from_zero(x))
translates("_contrib_sign_ste")(lambda translation, attributes, x: x.apply("Sign"))
translates("LogisticRegressionOutput")(lambda translation, attributes, x: x.apply("Sigmoid"))


@translates(
    *(
        "MakeLoss",
        "make_loss",
        "LinearRegressionOutput",
        "MAERegressionOutput",
        "SVMOutput",
        "IdentityAttachKLSparseReg",
    ),
    *("_copy", "_copyto", "_npi_copyto", "_np_copy", "_npi_copy", "identity", "_CrossDeviceCopy", "cast_storage"),
    "_identity_with_attr_like_rhs",
)
def identity(translation: Translation, attributes: Attributes, x: Tensor, *ignored: Tensor) -> Tensor:
    return x


@translates("BlockGrad", "stop_gradient", "_npx_stop_gradient", "_contrib_gradientmultiplier")
def scale_gradient(translation: Translation, attributes: Attributes, x: Tensor) -> Tensor:
    if x.dtype.kind != "f" or x.truth is not None or x.fill is not None or x.of_length:
        return x
    result = x.apply("Identity")
    translation.nodes[-1].metadata_props[GRADIENT_FACTOR] = repr(attributes.number("scalar", 0))
    return result


@translates("Dropout", "_npx_dropout")
def dropout(translation: Translation, attributes: Attributes, x: Tensor) -> Tensor:
    rate = attributes.number("p", 0.5)
    if attributes.choice("mode", ("training", "always"), "training") == "training" or rate == 0:
        return x
    shared = {x.axis(axis) for axis in attributes.integers("axes", ())}
    ones = translation.full([1 if axis in shared else size for axis, size in enumerate(x.shape)], 1, x.dtype)
    return x * ones.apply("Dropout", translation.constant(rate, np.float32), translation.constant(True))


@translates("Activation", "_npx_activation")
def activation(translation: Translation, attributes: Attributes, x: Tensor) -> Tensor:
    return _call(_ACTIVATIONS[attributes.choice("act_type", _ACTIVATIONS)], x)


@translates("LeakyReLU", "_npx_leaky_relu")
def leaky_relu(translation: Translation, attributes: Attributes, x: Tensor, gamma: Tensor | None = None) -> Tensor:
    kind = attributes.choice(
        "act_type", ("leaky", "elu", "selu", "gelu", "gelu_erf", "gelu_tanh", "rrelu", "prelu"), "leaky"
    )
    match kind:
        case "leaky" | "elu":
            return x.apply("LeakyRelu" if kind == "leaky" else "Elu", alpha=attributes.number("slope", 0.25))
        case "rrelu":
            return x.apply(
                "LeakyRelu",
                alpha=(attributes.number("lower_bound", 0.125) + attributes.number("upper_bound", 0.334)) / 2,
            )
        case "selu":
            return x.apply("Selu")
        case "gelu" | "gelu_erf" | "gelu_tanh":
            return x.apply("Gelu", approximate="tanh" if kind == "gelu_tanh" else "none")
    if gamma is None:
        raise ValueError("prelu needs a second input")
    if gamma.rank == 1 and x.rank > 1:
        if gamma.shape != (1,):
            gamma.expect_shape(x.shape[1])
        gamma = gamma.reshape([*gamma.shape, *[1] * (x.rank - 2)])
    return x.apply("PRelu", gamma.cast(x.dtype))


@translates("hard_sigmoid")
def hard_sigmoid(translation: Translation, attributes: Attributes, x: Tensor) -> Tensor:
    return x.apply("HardSigmoid", alpha=attributes.number("alpha", 0.2), beta=attributes.number("beta", 0.5))


@translates("clip", "_npi_clip")
def clip(translation: Translation, attributes: Attributes, x: Tensor) -> Tensor:
    bounds = [attributes.number("a_min", -math.inf), attributes.number("a_max", math.inf)]
    if x.dtype.kind in "iu":
        limits = np.iinfo(x.dtype)
        return x.apply("Clip", *(int(min(max(bound, limits.min), limits.max)) for bound in bounds))
    return x.apply("Clip", *bounds)


@translates("smooth_l1", "_npx_smooth_l1")
def smooth_l1(translation: Translation, attributes: Attributes, x: Tensor) -> Tensor:
    squared, size = attributes.number("scalar", 1.0) ** 2, x.apply("Abs")
    return (size > 1 / squared).where(size - 0.5 / squared, x * x * (0.5 * squared))


@translates("_contrib_quadratic")
def quadratic(translation: Translation, attributes: Attributes, x: Tensor) -> Tensor:
    return x * (x * attributes.number("a", 0.0) + attributes.number("b", 0.0)) + attributes.number("c", 0.0)


@translates("_npi_around")
def around(translation: Translation, attributes: Attributes, x: Tensor) -> Tensor:
    scale = 10.0 ** attributes.integer("decimals", 0)
    return ((as_float(x) * scale).apply("Round") / scale).cast(x.dtype)


@translates("_npi_nan_to_num")
def nan_to_num(translation: Translation, attributes: Attributes, x: Tensor) -> Tensor:
    if not x.is_float:
        return x
    largest = float(np.finfo(x.dtype).max)
    result = x.apply("IsNaN").where(attributes.number("nan", 0.0), x)
    result = (x > largest).where(attributes.number("posinf", largest), result)
    return (x < -largest).where(attributes.number("neginf", -largest), result)


@translates("Cast", "cast", "_npi_cast", "_npx_cast")
def cast(translation: Translation, attributes: Attributes, x: Tensor) -> Tensor:
    return x.cast(attributes.dtype(default=None))


@translates("amp_cast", "_npi_amp_cast")
def amp_cast(translation: Translation, attributes: Attributes, x: Tensor) -> Tensor:
    dtype = attributes.dtype(default=None)
    if not x.is_float:
        return x
    # Few runtimes compute in bfloat16, and mixed precision only ever asked for speed.
    return x.cast(np.float32 if dtype.name == "bfloat16" else dtype)


@translates("amp_multicast", "_npi_amp_multicast")
def amp_multicast(translation: Translation, attributes: Attributes, *tensors: Tensor) -> list[Tensor]:
    choose = min if attributes.flag("cast_narrow") else max
    dtype = choose((x.dtype for x in tensors if x.is_float), key=lambda dtype: dtype.itemsize, default=None)
    return [x.cast(dtype) if x.is_float else x for x in tensors]


@translates("_image_to_tensor", "_npx__image_to_tensor")
def image_to_tensor(translation: Translation, attributes: Attributes, image: Tensor) -> Tensor:
    image.axis(2)
    return image.cast(np.float32).move_axis(-1, -3) / 255


@translates("_image_normalize", "_npx__image_normalize")
def image_normalize(translation: Translation, attributes: Attributes, image: Tensor) -> Tensor:
    image.axis(2)
    mean, deviation = (
        np.reshape(attributes.numbers(*each), (-1, 1, 1)) for each in (("mean", (0.0,)), ("std", (1.0,)))
    )
    return (image - translation.constant(mean, image.dtype)) / translation.constant(deviation, image.dtype)
