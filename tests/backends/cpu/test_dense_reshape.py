import pytest

from tests.backends.cpu.cases import fuse

WEIGHTS = "float[8,8] kw, float[8] kb, float[B,S,8] r"
RESTORE = "target = Shape(r)  u = Reshape(g, target)  y = Add(u, r)"


@pytest.mark.parametrize(
    "layer", ["g = Gemm(f, kw, kb)", "g = Gemm<transB=1>(f, kw, kb)", "m = MatMul(f, kw)  g = Add(kb, m)"]
)
def test_removes_both_reshapes(layer):
    outcome = fuse(f"float[B,S,8] x, {WEIGHTS}", f"f = Reshape(x, #[-1,8])  {layer}  {RESTORE}")
    assert outcome.steps == ["dense_sum: MatMul Add Add"]
    assert not outcome.nodes("Reshape")


def test_moves_the_reshape_when_the_source_has_other_axes():
    inputs = "float[B,S,2,3] x, float[6,8] kw, float[8] kb, float[B,S,8] r"
    assert fuse(inputs, f"f = Reshape(x, #[-1,6])  g = Gemm(f, kw, kb)  {RESTORE}").steps == [
        "dense_sum: MatMul Add Add"
    ]


def test_refuses_a_reshape_that_splits_the_channels():
    body = "g = Gemm(x, kw, kb)  u = Reshape(g, #[-1,2,4])  y = Add(u, r)"
    assert fuse("float[B,8] x, float[8,8] kw, float[8] kb, float[B,2,4] r", body).steps == ["dense: Gemm", "Add"]


def test_refuses_a_target_that_copies_the_number_of_channels():
    body = "g = Gemm(x, kw)  u = Reshape(g, #[-1,0,4])  y = Add(u, r)"
    assert fuse("float[8,6] x, float[6,4] kw, float[2,4,4] r", body).steps == ["dense: Gemm", "Add"]
