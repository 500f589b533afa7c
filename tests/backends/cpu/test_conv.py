import pytest

from tests.backends.cpu.activations import ACTIVATIONS, operators_of
from tests.backends.cpu.cases import NORM, fuse

IMAGE = "float[B,8,5,6] x, float[8,8,3,3] kw, float[8] kc"
CONV = "Conv<pads=[1,1,1,1]>"


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_takes_batch_norm_and_each_activation(name):
    body = f"c = {CONV}(x, kw)  n = BatchNormalization(c, kg, kb, km, kpv)  m = Mul(n, #0.1)  {ACTIVATIONS[name]}"
    assert fuse(f"{IMAGE}, {NORM}", body).steps == [f"conv: Conv {operators_of(ACTIVATIONS[name])}"]


@pytest.mark.parametrize("bias", ["", ", kc"])
def test_takes_a_lone_convolution(bias):
    assert fuse(IMAGE, f"y = {CONV}(x, kw{bias})").steps == ["conv: Conv"]


@pytest.mark.parametrize("sum_", ["Add(n, r)", "Add(r, n)", "Add(n, x)", "Sum(r, n, x)"])
def test_takes_the_sum_on_either_side(sum_):
    body = f"c = {CONV}(x, kw, kc)  n = BatchNormalization(c, kg, kb, km, kpv)  s = {sum_}  y = Relu(s)"
    assert fuse(f"{IMAGE}, {NORM}, float[B,8,5,6] r", body).steps == [f"conv: Conv {sum_[:3]} Relu"]


def test_leaves_the_sum_to_the_convolution_without_an_activation():
    body = f"a = {CONV}(x, kw)  r = Relu(a)  b = {CONV}(x, kw, kc)  y = Add(r, b)"
    assert fuse(IMAGE, body).steps == ["conv: Conv Relu", "conv: Conv Add"]


@pytest.mark.parametrize(
    ("inputs", "op_type"),
    [
        ("float[1,4,9] x, float[6,4,3] kw", "Conv"),
        ("float[1,4,4,5,4] x, float[6,4,2,3,2] kw", "Conv"),
        ("float[1,4,4,5] x, float[4,6,3,3] kw", "ConvTranspose"),
    ],
)
def test_takes_every_sort_of_convolution(inputs, op_type):
    assert fuse(inputs, f"c = {op_type}(x, kw)  y = Relu(c)").steps == [f"conv: {op_type} Relu"]


def test_stops_at_a_graph_output():
    outcome = fuse(IMAGE, f"c = {CONV}(x, kw)  y = Relu(c)", "c, y")
    assert outcome.steps == ["conv: Conv", "Relu"]
    assert "conv: c is also a graph output" in outcome.reasons


def test_takes_only_the_part_before_a_branch():
    outcome = fuse(IMAGE, f"c = {CONV}(x, kw)  s = Add(c, x)  y = Relu(s)  z = MaxPool<kernel_shape=[2,2]>(s)", "y, z")
    assert outcome.steps == ["conv: Conv Add", "Relu", "MaxPool"]
    assert "conv: s is also read by Z" in outcome.reasons


def test_refuses_a_sum_that_is_larger_than_its_result():
    outcome = fuse(
        "float[1,8,1,1] x, float[1,8,4,4] r, float[8,8,1,1] kw", "c = Conv(x, kw)  s = Sigmoid(c)  y = Mul(s, r)"
    )
    assert outcome.steps == ["conv: Conv Sigmoid", "Mul"]
    assert "conv: Y broadcasts c to a larger shape" in outcome.reasons


def test_a_size_that_turns_out_to_be_broadcast_keeps_its_answer():
    inputs = "float[1,8,S,S] x, float[1,8,T,T] r, float[8,8,5,5] kw"
    assert fuse(inputs, "c = Conv(x, kw)  y = Add(c, r)").steps == ["conv: Conv Add"]


def test_refuses_computed_weights():
    outcome = fuse("float[1,4,5,5] x, float[4,4,1,1] w", "s = Sin(w)  y = Conv(x, s)")
    assert outcome.steps == ["Sin", "Conv"]
    assert "conv: s is not a constant" in outcome.reasons


def test_refuses_float64():
    outcome = fuse("double[1,4,5,5] x, double[4,4,1,1] kw", "y = Conv(x, kw)", run=False)
    assert outcome.steps == ["Conv"]
    assert outcome.declined("y is DOUBLE")
