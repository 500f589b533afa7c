"""A denormal number may count as zero only where nothing can tell."""

import numpy as np
import pytest

import graphweld as gw
from tests.kernels.support import build, kernels_of
from tests.operators.oracle import normal

CONSTANTS = {
    "tiny": np.full((32, 32), 1e-41, np.float32),
    "huge": np.eye(32, dtype=np.float32) * np.float32(1e36),
    "plain": np.eye(32, dtype=np.float32),
    "big": np.float32(1e36),
    "million": np.float32(1e6),
    "small": np.float32(1e-36),
    "zero": np.float32(0),
    "one": np.float32(1),
    "two": np.float32(2),
    "last": np.array([-1]),
    "trips": np.array(120),
    "go": np.array(True),
}
ONES = {"x": np.ones((64, 32), np.float32), "z": np.full((64, 32), 1e36, np.float32), "c": np.array(True)}


def compiled(body, feeds, **settings):
    return gw.compile(build(body, feeds, CONSTANTS), threads=2, **settings)


def flushing(body, feeds):
    store = compiled(body, feeds)._state().engine.store
    return {node.outputs[0].name for node in store.flushing if node.body is None}


def agree(body, feeds, **settings):
    got, right = (
        compiled(body, feeds, **settings).run(feeds)["y"],
        compiled(body, feeds, backend=[], disable=["native"]).run(feeds)["y"],
    )
    np.testing.assert_allclose(got, right, rtol=1e-3, atol=3e-45)
    return got


@pytest.mark.parametrize("op", ["Exp", "Sigmoid", "Softplus", "Softmax"])
@pytest.mark.parametrize("then", ["Identity", "Log", "Sqrt", "Sign"])
def test_functions_give_and_take_denormals(op, then):
    x = np.float32([[0, -88, -90, -93, -120, -200, -1e4, -np.inf]])
    assert agree(f"e = {op}(x)  y = {then}(e)", {"x": x})[0, 1:4].all()


def test_the_entropy_of_a_confident_classifier():
    body = "p = Softmax(x)  l = Log(p)  t = Mul(p, l)  y = ReduceSum(t)"
    assert -1e-36 < agree(body, {"x": np.float32([[0, -90, -100]])}).item() < 0


def test_denormal_inputs_reach_the_output_on_every_thread():
    assert agree("y = MatMul(x, plain)", {"x": np.full((2000, 32), 1e-42, np.float32)}).all()


@pytest.mark.parametrize("options", [{}, {"disable": ["static_shape"]}])
@pytest.mark.parametrize(
    "tail",
    [
        "y = Log(p)",
        "y = Div(p, p)",
        "y = Div(p, small)",
        "y = Sqrt(p)",
        "y = Ceil(p)",
        "y = Greater(p, zero)",
        "y = Cast<to=9>(p)",
        "y = Mul(p, big)",
        "y = Mul(p, z)",
        "a = Mul(p, million)  b = Mul(a, million)  y = Mul(b, million)",
        "a = Mul(p, big)  y = Add(a, one)",
        "y = MatMul(p, huge)",
        "t = Transpose(z)  y = MatMul(p, t)",
        "a = MatMul(p, plain)  r = Relu(a)  y = Log(r)",
        "y = NonZero(p)",
        "y = LpNormalization<p=1>(p)",
        "y = If(c) <then_branch = t () => (float[a,b] l) { l = Log(p) },"
        " else_branch = e () => (float[a,b] n) { n = Neg(p) }>",
        "q = If(c) <then_branch = t () => (float[a,b] l) { l = Abs(p) },"
        " else_branch = e () => (float[a,b] n) { n = Neg(p) }>"
        "  y = Log(q)",
        "y = Loop(trips, go, p) <body = b (int64 i, bool on, float[a,b] h) => (bool o, float[a,b] g) {"
        " o = Identity(on)  g = Mul(h, two) }>",
    ],
)
def test_tiny_weights_count_where_something_can_tell(tail, options):
    got = agree(f"p = MatMul(x, tiny)  {tail}", ONES, **options)
    assert got.any() and np.isfinite(got).all()


@pytest.mark.parametrize(
    "tail",
    [
        "y = Relu(p)",
        "a = MatMul(p, plain)  y = Add(a, x)",
        "a = Add(p, one)  y = ArgMax(a)",
        "s = Sigmoid(p)  a = Mul(p, s)  y = MatMul(a, plain)",
        "s = Softmax(p)  y = Log(s)",
        "q = Pow(p, two)  m = ReduceMean(q, last)  e = Add(m, one)  r = Sqrt(e)  y = Div(p, r)",
    ],
)
def test_tiny_weights_are_flushed_where_nothing_can_tell(tail):
    assert flushing(f"p = MatMul(x, tiny)  {tail}", ONES) == {"p"}


def test_every_thread_flushes_for_that_call_alone_and_so_does_a_compiled_file(tmp_path):
    feeds = {"x": np.ones((2000, 32), np.float32), "z": np.full((2000, 32), 1e-42, np.float32)}
    session = gw.compile(build("p = MatMul(x, tiny)  y = MatMul(z, plain)", feeds, CONSTANTS, ("p", "y")), threads=3)
    session.save(tmp_path / "m.gweld")
    for results in (session.run(feeds), gw.compile(tmp_path / "m.gweld").run(feeds)):
        assert not results["p"].any() and results["y"].all()


def test_attention_keeps_tiny_probabilities_only_for_what_can_tell():
    feeds = {"q": np.ones((1, 4, 1), np.float32), "k": np.float32([[[0, -90]]]), "v": np.float32([[[0], [1]]])}
    body = "s = MatMul(q, k)  w = Softmax(s)  o = MatMul(w, v)"
    session = compiled(f"{body}  y = Neg(o)", feeds)
    assert "attention" in kernels_of(session) and not session.run(feeds)["y"].any()
    np.testing.assert_allclose(agree(f"{body}  y = Log(o)", feeds), -90, rtol=1e-5)


def test_one_tiny_weight_is_found_and_zeros_are_not_tiny():
    weights = np.maximum(normal(33, 35), 0)
    for last, expected in ((0, set()), (1e-40, {"y"})):
        weights[-1, -1] = last
        model = build("y = MatMul(x, w)", {"x": normal(2, 33)}, {"w": weights})
        assert {node.outputs[0].name for node in gw.compile(model)._state().engine.store.flushing} == expected


@pytest.mark.parametrize(
    "body",
    [
        "y = MatMul(x, tiny)",
        "t = Transpose(x)  r = Transpose(t)  p = MatMul(r, tiny)  y = Add(p, z)",
        "a = MatMul(x, plain)  y = MatMul(a, tiny)",
        "a = MatMul(z, tiny)  b = MatMul(x, other)  y = Add(a, b)",
    ],
)
def test_a_huge_input_makes_tiny_weights_count_on_that_run_alone(body):
    ones, zeros = np.ones((900, 32), np.float32), np.zeros((900, 32), np.float32)
    constants = CONSTANTS | {"other": CONSTANTS["tiny"] * 2}
    session = gw.compile(build(body, {"x": ones, "z": zeros}, constants), threads=2)
    for place in ((0, 0), (450, 7), (-1, -1)):
        assert not session.run({"x": ones, "z": zeros})["y"].any()
        x = ones.copy()
        x[place] = -1e38
        row = session.run({"x": x, "z": zeros})["y"][place[0]]
        np.testing.assert_allclose(row, -2e-3 if "other" in body else -1e-3, rtol=1e-3)


def test_a_huge_pixel_makes_a_tiny_filter_count():
    x = np.ones((1, 16, 20, 20), np.float32)
    x[0, 3, 9, 9] = 1e36
    weights = {"w": np.full((16, 16, 3, 3), 1e-39, np.float32)}
    y = gw.compile(build("y = Conv(x, w)", {"x": x}, weights)).run({"x": x})["y"]
    np.testing.assert_allclose(y[0, :, 7:10, 7:10], 1e-3, rtol=1e-3)
