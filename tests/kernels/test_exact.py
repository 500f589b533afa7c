"""Integer, float64 and index operators, against NumPy's operators and, where it has the type, ONNX Runtime."""

import numpy as np
import onnx
import pytest

import graphweld as gw
from graphweld.runtime.regions.segment import Segment
from tests.kernels.support import build, check, kernels_of


def numbers(dtype, *shape, seed=0):
    """Integers span their whole range, with the ends and small ones among them."""
    random, dtype = np.random.default_rng(seed), np.dtype(dtype)
    if dtype.kind == "b":
        return random.random(shape) < 0.5
    if dtype.kind == "f":
        special, values = [0, 1, -1, np.inf, -np.inf, np.nan], random.normal(0, 300, shape).astype(dtype)
    else:
        info = np.iinfo(dtype)
        special = [info.min, info.max, 1, 2, 3, -1 if info.min else 7]
        values = random.integers(info.min, info.max, shape, dtype, endpoint=True)
    return np.where(random.random(shape) < 0.4, random.choice(np.array(special, dtype), shape), values)


def small(*shape, seed=0):
    return np.random.default_rng(seed).integers(-5, 6, shape)


def same_as_numpy(body, feeds, constants=None, outputs=("y",)):
    model = build(body, feeds, constants, outputs)
    session = gw.compile(model, threads=2)
    assert all(step.tier == "generated" for step in session.placement()), session.placement()
    right = gw.compile(model, disable=["native"]).run(feeds)
    for name, got in session.run(feeds).items():
        np.testing.assert_array_equal(got, right[name], strict=True, err_msg=name)


@pytest.mark.parametrize("dtype", ["i8", "i4", "u1", "u8", "f8"])
def test_arithmetic_is_exact(dtype):
    spelled = {name: f"{name}(a, b)" for name in ["Add", "Sub", "Mul", "Div", "Min", "Equal", "Less", "GreaterOrEqual"]}
    spelled |= {"Max": "Max(a, b, c)", "Abs": "Abs(a)", "Where": "Where(flag, a, b)"}
    if dtype != "f8":
        spelled |= {"Mod": "Mod(a, b)", "Rest": "Mod<fmod=1>(a, b)", "Sign": "Sign(a)", "Xor": "BitwiseXor(a, b)"}
        spelled |= {"Clip": "Clip(a, , c)"}
    b = numbers(dtype, 3, 1, 37, seed=1)
    feeds = {"a": numbers(dtype, 3, 5, 37), "b": b + (b == 0), "c": np.array(3, dtype), "flag": numbers("?", 5, 1)}
    same_as_numpy(
        " ".join(f"{name}_ = {text}" for name, text in spelled.items()), feeds, None, [f"{n}_" for n in spelled]
    )


@pytest.mark.parametrize("source", ["?", "i1", "u4", "i8", "u8", "f4", "f8"])
def test_casts(source):
    targets = [np.dtype(name) for name in ("?", "u1", "i2", "i4", "i8", "f4", "f8") if np.dtype(name) != source]
    body = " ".join(f"{to.name}_ = Cast<to={onnx.helper.np_dtype_to_tensor_dtype(to)}>(x)" for to in targets)
    x = numbers(source, 43)
    x = np.nan_to_num(x, posinf=7, neginf=3) % 250 if source[0] == "f" else x
    same_as_numpy(body, {"x": x}, None, [f"{to.name}_" for to in targets])


def test_large_and_transposed_operands():
    feeds = {"a": small(300, 201) + 2**60, "b": small(201, 300, seed=1)}
    check("t = Transpose(b) s = Sub(a, t) y = Neg(s)", feeds, kernel="exact elementwise")


def test_a_division_by_zero_is_an_error():
    feeds = {"a": small(9), "b": np.arange(9)}
    with pytest.raises(gw.GraphweldError, match="divided by zero"):
        gw.compile(build("y = Div(a, b)", feeds)).run(feeds)


@pytest.mark.parametrize("dtype", ["f4", "i8", "u1"])
@pytest.mark.parametrize("name", ["ArgMax", "ArgMin"])
def test_ties_and_nans_in_arg_extremes(name, dtype):
    body = f"a = {name}<axis=-1>(x) b = {name}<axis=2, select_last_index=1, keepdims=0>(x) c = {name}<axis=1>(x)"
    x = numbers(dtype, 4, 6, 70)
    x[:2] = np.nan_to_num(x[:2], posinf=0, neginf=0)
    same_as_numpy(body, {"x": x}, None, "abc")
    check(body, [{"x": (small(2, 3, size) + 5).astype(dtype)} for size in (1, 9, 50)], kernel="arg", outputs="abc")


@pytest.mark.parametrize("name", ["ReduceSum", "ReduceProd", "ReduceMax", "ReduceMin"])
def test_reductions(name):
    body = f"a = {name}(x, last) b = {name}<keepdims=0>(x, apart) c = {name}<keepdims=0>(x) d = {name}(x, first)"
    constants = {"first": np.array([0]), "last": np.array([-1]), "apart": np.array([0, 2])}
    for dtype in ("i8", "i4", *["?"] * (name == "ReduceMax")):
        same_as_numpy(body, {"x": numbers(dtype, 3, 4, 37)}, constants, "abcd")
    check(body, {"x": small(2, 1, 5)}, constants, kernel="exact reduction", outputs="abcd")


@pytest.mark.parametrize("dtype", ["i8", "f4"])
@pytest.mark.parametrize("options", ["", "<reverse=1>", "<exclusive=1, reverse=1>"])
def test_running_totals(options, dtype):
    body, constants = f"a = CumSum{options}(x, first) b = CumSum{options}(x, last)", {"first": 0, "last": -1}
    same_as_numpy(body, {"x": numbers(dtype, 5, 3, 7)}, constants, "ab")
    check(body, {"x": small(1, 2, 9).astype(dtype)}, constants, kernel="cumulative sum", outputs="ab")


@pytest.mark.parametrize("axis", [-1, 0, 1])
@pytest.mark.parametrize(("index", "value"), [("i8", "f4"), ("f4", "i8")])
def test_one_hot(axis, index, value):
    feeds = {"x": 3 * small(4, 9).astype(index), "values": np.array([2, 7], value)}
    check(f"y = OneHot<axis={axis}>(x, depth, values)", feeds, {"depth": 11}, kernel="one hot")


def test_a_decoder_s_lengths_are_native_and_need_few_plans(monkeypatch):
    monkeypatch.delenv("GRAPHWELD_GUARD")  # which plans each length apart
    plans, finish = [], Segment._finish
    monkeypatch.setattr(Segment, "_finish", lambda *arguments: plans.append(None) or finish(*arguments))
    body = "n = ReduceSum(mask, axes) last = Sub(n, token) y = Cast<to=6>(last) c = CumSum(mask, one) z = Sub(c, last)"
    feeds = [
        {"mask": (small(2, length, seed=length) > 0).astype(np.int64), "token": small(2, 1)} for length in range(20, 40)
    ]
    check(body, feeds, {"axes": np.array([1]), "one": 1}, kernel="exact reduction", outputs="yz")
    assert len(plans) <= 3


@pytest.mark.parametrize(
    ("body", "dtype"), [("y = Cast<to=13>(x)", "f4"), ("y = Mod<fmod=1>(x, x)", "f8"), ("y = Cast<to=8>(x)", "i8")]
)
def test_other_cases_stay_in_numpy(body, dtype):
    assert "exact elementwise" not in kernels_of(gw.compile(build(body, {"x": np.ones(3, dtype)})))
