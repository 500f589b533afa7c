import pytest

from tests.backends.cpu.cases import fuse

DENSE = "float[B,3,5,6] x, float[6,8] kw"
MOVED = "m = MatMul(x, kw)  t = Transpose<perm=[0,3,1,2]>(m)"


@pytest.mark.parametrize(
    ("other", "step"), [("float[B,8,3,5] r", "dense_sum"), ("float[5] r", "dense_sum"), ("float[8,1,1] kr", "dense")]
)
def test_a_sum_crosses_a_transpose(other, step):
    outcome = fuse(f"{DENSE}, {other}", f"{MOVED}  s = Add({other.split()[1]}, t)  y = Clip(s, #0, #6)")
    assert outcome.steps == [f"{step}: MatMul Add Clip"]


def test_an_activation_crosses_any_views():
    body = "c = Conv(x, kw)  r = Reshape(c, #[0,0,-1])  t = Transpose<perm=[0,2,1]>(r)  s = Sigmoid(t)  y = Mul(s, t)"
    assert fuse("float[B,3,5,6] x, float[4,3,1,1] kw", body).steps == ["conv: Conv Sigmoid Mul"]


def test_a_tensor_does_not_cross_a_reshape():
    body = "m = MatMul(x, kw)  t = Reshape(m, #[0,0,8,5])  y = Add(t, r)"
    assert fuse(f"{DENSE}, float[B,3,8,5] r", body).steps == ["dense: MatMul", "Add"]


def test_nothing_crosses_a_view_that_is_wanted():
    assert fuse(DENSE, f"{MOVED}  y = Relu(t)", "t, y").steps == ["dense: MatMul", "Relu"]


def test_a_node_that_reads_two_views_crosses_neither():
    body = "m = MatMul(x, kw)  r = Reshape(m, #[0,3,8,5])  u = Unsqueeze(r, #[0])  y = Min(u, r)"
    assert fuse(DENSE, body).steps == ["dense: MatMul", "Min"]
