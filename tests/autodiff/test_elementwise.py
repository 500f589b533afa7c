import numpy as np
import onnx
import pytest

import graphweld as gw
from graphweld.operators import standard_types
from graphweld.operators.kinds import ELEMENTWISE
from tests.autodiff.checking import assert_gradients, variable

ANYWHERE = "Abs Asinh Atan Celu Cos Cosh Elu Erf Exp Gelu HardSigmoid HardSwish Identity LeakyRelu Mish Neg Relu Selu"
ANYWHERE += " Shrink Sigmoid Sin Sinh Softplus Softsign Tanh ThresholdedRelu Ceil Floor Round Sign Dropout"
DOMAINS = dict.fromkeys(ANYWHERE.split(), (-4, 4)) | dict.fromkeys(["Acos", "Asin", "Atanh", "Tan"], (-0.9, 0.9))
DOMAINS |= dict.fromkeys(["Acosh", "Log", "Reciprocal", "Sqrt"], (1.1, 4))


@pytest.mark.parametrize("op_type", DOMAINS)
def test_unary(op_type):
    low, high = DOMAINS[op_type]
    assert_gradients(op_type, variable(16, low=low, high=high), also_free=False)


@pytest.mark.parametrize(
    ("op_type", "attributes"),
    [
        ("Celu", {"alpha": 2.0}),
        ("Elu", {"alpha": 0.3}),
        ("Gelu", {"approximate": "tanh"}),
        ("HardSigmoid", {"alpha": 0.7, "beta": 0.2}),
        ("LeakyRelu", {"alpha": -2.0}),
        ("Selu", {"alpha": 0.5, "gamma": 3.0}),
        ("Shrink", {"lambd": 1.0, "bias": 0.4}),
        ("Swish", {"alpha": 1.7, "opset": 24}),
        ("Clip", {"min": -0.5, "max": 0.3, "opset": 7}),
    ],
)
def test_attributes(op_type, attributes):
    assert_gradients(op_type, variable(16), also_free=False, **attributes)


@pytest.mark.parametrize("op_type", ["Add", "Sub", "Mul", "Div", "Pow", "Max", "Min", "Sum", "Mean"])
def test_operands_broadcast_both_ways(op_type):
    assert_gradients(op_type, variable(2, 1, 3, low=0.5, high=2), variable(4, 1, low=0.5, high=2))


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes"),
    [
        ("Mul", (variable(), variable(2, 3)), {}),
        ("Max", (variable(3), variable(2, 3), variable()), {}),
        ("Pow", (variable(5), np.float32(2)), {}),
        ("Pow", (variable(5), np.int64(3)), {}),
        ("Mod", (variable(6, low=-9, high=9), variable(1, low=1, high=2)), {"fmod": 1}),
        ("PRelu", (variable(2, 3, 4), variable(3, 1)), {}),
        ("Clip", (variable(16), variable(low=-0.6, high=-0.3), variable(low=0.3, high=0.6)), {}),
        ("Clip", (variable(16), None, np.float32(0.1)), {}),
        ("Where", (np.array([[True], [False]]), variable(3), variable(2, 1)), {}),
        ("Expand", (variable(3, 1), np.array([2, 1, 4])), {}),
    ],
)
def test_several_inputs(op_type, inputs, attributes):
    assert_gradients(op_type, *inputs, **attributes)


def test_no_element_wise_operator_lacks_a_rule():
    assert ELEMENTWISE - standard_types(lambda operator: operator.backward or operator.flat) == {
        "And",
        "Not",
        "Or",
        "Xor",
    }


def gradient_of(body, *numbers, opset=21):
    text = f'<ir_version: 10, opset_import: ["": {opset}]> g (float[n] x) => (float[n] y) {{ {body} }}'
    return gw.compile(gw.grad(onnx.parser.parse_model(text), "x")).run({"x": np.float32(numbers)})


@pytest.mark.parametrize(
    ("body", "numbers", "slopes"),
    [
        ("y = Relu(x)", [0], [0]),
        ("y = Max(x, x)", [1], [1]),
        ("y = Elu(x)", [200], [1]),
        ("zero = Constant<value_float=0.0>() y = Pow(x, zero)", [0], [0]),
        ("zero = Constant<value_float=0.0>() y = Pow(zero, x)", [2], [0]),
        ("wide = Cast<to=11>(x) square = Mul(wide, wide) y = CastLike(square, x)", [3], [6]),
        ("whole = Cast<to=7>(x) back = Cast<to=1>(whole) y = Mul(back, x)", [2.5], [2]),
    ],
)
def test_kinks_and_casts(body, numbers, slopes):
    assert gradient_of(body, *numbers)["x_grad"].tolist() == slopes


@pytest.mark.skipif(onnx.defs.onnx_opset_version() < 29, reason="these operators are new")
def test_log1p_and_expm1():
    np.testing.assert_allclose(gradient_of("a = Log1p(x) y = Expm1(a)", 0.5, 3, opset=29)["x_grad"], 1, rtol=1e-5)


def test_dropout_in_training_uses_the_mask_of_the_same_run():
    body = "ratio = Constant<value_float=0.5>() on = Constant<value=bool{1}>() y = Dropout(x, ratio, on)"
    results = gradient_of(body, *[1] * 200)
    assert set(results["y"].tolist()) == {0, 2}
    np.testing.assert_array_equal(results["x_grad"], results["y"])
