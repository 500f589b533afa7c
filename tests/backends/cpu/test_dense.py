import pytest

from tests.backends.cpu.activations import ACTIVATIONS, operators_of
from tests.backends.cpu.cases import fuse

INPUTS = "float[B,S,6] x, float[6,9] kw, float[9] kb"


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_takes_the_bias_and_each_activation(name):
    outcome = fuse(INPUTS, f"product = MatMul(x, kw)  m = Add(kb, product)  {ACTIVATIONS[name]}")
    assert outcome.steps == [f"dense: MatMul Add {operators_of(ACTIVATIONS[name])}"]


@pytest.mark.parametrize("bias", ["", ", kb"])
def test_takes_a_flattened_layer(bias):
    body = f"f = Flatten(x)  m = Gemm<transB=1>(f, kw{bias})  y = Relu(m)"
    assert fuse("float[B,2,3] x, float[9,6] kw, float[9] kb", body).steps == ["dense: Gemm Relu"]


def test_takes_a_lone_layer_and_weights_that_are_an_input():
    assert fuse("float[B,6] x, float[6,9] w", "y = MatMul(x, w)").steps == ["dense: MatMul"]


def test_takes_a_chain_of_activations():
    body = "m = MatMul(x, kw)  a = Abs(m)  r = Sqrt(a)  e = Exp(r)  y = Clip(e, #1.5, #4)"
    assert fuse(INPUTS, body).steps == ["dense: MatMul Abs Sqrt Exp Clip"]


def test_stops_at_a_branch():
    outcome = fuse(INPUTS, "m = MatMul(x, kw)  y = Relu(m)  z = Sigmoid(m)", "y, z")
    assert outcome.steps == ["dense: MatMul", "Relu", "Sigmoid"]
    assert [reason for reason in outcome.reasons if "m is" in reason] == ["dense: m is also read by Z"]


def test_float64_keeps_its_type():
    assert fuse("double[B,6] x, double[6,9] kw", "m = MatMul(x, kw)  y = Abs(m)").steps == ["MatMul", "Abs"]
