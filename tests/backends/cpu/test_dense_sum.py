import pytest

from tests.backends.cpu.cases import fuse

INPUTS = "float[B,S,8] x, float[8,8] kw, float[8] kb, float[B,S,8] r"
LAYER = "p = MatMul(x, kw)  m = Add(p, kb)"


@pytest.mark.parametrize("sum_", ["Add(m, r)", "Add(r, m)", "Add(m, x)"])
def test_takes_the_sum_on_either_side(sum_):
    assert fuse(INPUTS, f"{LAYER}  s = {sum_}  y = Relu(s)").steps == ["dense_sum: MatMul Add Add Relu"]


def test_takes_a_gate():
    body = "g = MatMul(x, kw)  s = Sigmoid(g)  a = Mul(g, s)  u = MatMul(x, ku)  y = Mul(a, u)"
    assert fuse(f"{INPUTS}, float[8,8] ku", body).steps == ["dense: MatMul", "dense_sum: MatMul Sigmoid Mul Mul"]


def test_refuses_a_layer_that_feeds_a_sum_and_a_product():
    outcome = fuse(INPUTS, f"{LAYER}  y = Add(m, r)  z = Mul(m, r)", "y, z")
    assert outcome.steps == ["dense: MatMul Add", "Add", "Mul"]
    assert "dense_sum: m is also read by Z" in outcome.reasons


def test_switching_it_off_leaves_the_sum_outside():
    assert fuse(INPUTS, f"{LAYER}  y = Add(m, r)", disable=["dense_sum"]).steps == ["dense: MatMul Add", "Add"]
