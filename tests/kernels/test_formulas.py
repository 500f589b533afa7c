import math

import numpy as np
import pytest

import graphweld as gw
from graphweld.kernels.formulas.builder import FormulaBuilder
from graphweld.kernels.formulas.translate import translate
from graphweld.kernels.nodes import Node, Value
from graphweld.operators import Op
from tests.kernels.support import build, check, kernels_of
from tests.operators.oracle import normal

erf = np.vectorize(math.erf)
CURVES = {
    "Cos": np.cos,
    "Elu": lambda x: np.where(x > 0, x, np.expm1(x)),
    "Erf": erf,
    "Exp": np.exp,
    "Log": np.log,
    "Mish": lambda x: x * np.tanh(np.logaddexp(0, x)),
    "Round": np.rint,
    "Sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "Sin": np.sin,
    "Softplus": lambda x: np.logaddexp(0, x),
    "Tanh": np.tanh,
}


def test_curves_are_accurate_from_tiny_to_huge_and_keep_nan_and_infinity(isa):
    sizes = np.concatenate([np.geomspace(1e-12, 80, 3000), np.arange(0, 9, 0.5), [200, 1e5, 1e9, 3e38, np.inf, np.nan]])
    x = np.concatenate([sizes, -sizes]).astype(np.float32)
    model = build(
        " ".join(f"o{name} = {name}(x)" for name in CURVES), {"x": x}, outputs=[f"o{name}" for name in CURVES]
    )
    session = gw.compile(model, backend=[])
    assert set(kernels_of(session)) == {"elementwise"}
    results = session.run({"x": x})
    for name, curve in CURVES.items():
        with np.errstate(all="ignore"):
            right = curve(x.astype(np.float64)).astype(np.float32)
        np.testing.assert_allclose(results[f"o{name}"], right, rtol=1e-6, atol=1e-37, err_msg=name)


@pytest.mark.parametrize("approximate", ["none", "tanh"])
def test_gelu(isa, approximate):
    x = np.linspace(-12, 12, 1001, dtype=np.float32)
    check(f'y = Gelu<approximate="{approximate}">(x)', {"x": x}, kernel="elementwise", tolerance=1e-7)


@pytest.mark.parametrize(("divisor", "is_gelu"), [(math.sqrt(2), True), (1.41, False)])
def test_only_a_true_gelu_is_replaced(divisor, is_gelu):
    x, a, b, c, d, y = (Value(name, np.dtype(np.float32)) for name in "xabcdy")

    def node(op_type, output, *inputs):
        values = [
            item if isinstance(item, Value) else Value("k", x.dtype, (), np.array(item, np.float32)) for item in inputs
        ]
        return Node(op_type, Op(op_type, 21), tuple(values), (output,))

    builder = FormulaBuilder()
    steps = ("Div", a, x, divisor), ("Erf", b, a), ("Add", c, b, 1), ("Mul", d, x, 0.5), ("Mul", y, d, c)
    translate(builder, [node(*step) for step in steps])
    assert bool(builder.finish([y]).expression.positions("Gelu")) == is_gelu


def test_broadcasts_and_layouts_of_every_kind_share_one_kernel(isa):
    shapes = [((2, 3, 37), (1, 3, 1)), ((5, 1, 19), (1, 7, 19)), ((1, 1, 1), (3, 2, 65)), ((3, 200, 130), (3, 1, 130))]
    feeds = [{"a": normal(*a).swapaxes(0, 2).copy(), "b": normal(*b)} for a, b in shapes]
    check("t = Transpose(a)  s = Sub(t, b)  g = Greater(s, b)  y = Where(g, s, t)", feeds, kernel="elementwise")


@pytest.mark.parametrize(
    "body",
    [
        "s = Add(x, x)  y = LayerNormalization(s, x, x)",
        "y = Softmax(x)",
        "y = LogSoftmax(x)",
        "m = ReduceMax(x, last)  d = Sub(x, m)  n = ReduceL2(d, last)  y = Mul(x, n)",
        "y = ReduceSumSquare(x, last)",
    ],
)
def test_rows_of_any_length(isa, body):
    feeds = [{"x": normal(*shape)} for shape in ((1, 2, 2), (2, 3, 17), (1, 70, 384), (1, 2, 9001))]
    check(body, feeds, {"last": [-1]}, kernel="rows")


def test_a_reduction_narrower_than_the_row_is_not_taken_over_the_row():
    feeds = {"x": normal(4, 1), "z": normal(4, 9)}
    model = build("e = Exp(x)  s = ReduceSum(e, last)  y = Mul(s, z)", feeds, {"last": [-1]})
    np.testing.assert_allclose(gw.compile(model).run(feeds)["y"], np.exp(feeds["x"]) * feeds["z"], rtol=1e-6)


@pytest.mark.parametrize("zero", [np.uint8(3), np.int8(-7)])
def test_quantizing_rounds_ties_to_even_and_saturates(isa, zero):
    x = np.concatenate([np.arange(-80, 80, 0.25), [-1e9, 1e9]]).astype(np.float32)
    check("y = QuantizeLinear(x, s, z)", {"x": x}, {"s": np.float32(0.5), "z": zero}, kernel="elementwise")


def test_a_softmax_is_accurate_down_to_denormals_and_zero(isa):
    x = np.append(np.linspace(0, -300, 1000), -np.inf).astype(np.float32)[None]
    powers = np.exp(x.astype(np.float64))
    y = gw.compile(build("y = Softmax(x)", {"x": x})).run({"x": x})["y"]
    np.testing.assert_allclose(y, powers / powers.sum(), rtol=2e-5, atol=3e-45)
    assert not y[x < -110].any()


def test_dynamic_quantization(isa):
    feeds = [{"x": x} for x in (normal(3, 5), np.abs(normal(300, 401)), -np.abs(normal(1, 70)))]
    check("y, s, z = DynamicQuantizeLinear(x)", feeds, kernel="dynamic quantize", outputs=("y", "s", "z"))
