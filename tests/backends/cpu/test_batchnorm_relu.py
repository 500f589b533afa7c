import pytest

from tests.backends.cpu.cases import NORM, fuse

BODY = "n = BatchNormalization(x, kg, kb, km, kpv)  y = Relu(n)"


@pytest.mark.parametrize("shape", ["B,8", "B,8,3", "B,8,3,5"])
def test_fuses(shape):
    assert fuse(f"float[{shape}] x, {NORM}", BODY).steps == ["batchnorm_relu: BatchNormalization Relu"]


@pytest.mark.parametrize("order", ["1,0,2,3", "0,2,1,3", "0,3,2,1"])
def test_fuses_along_any_axis(order):
    body = f"x = Transpose<perm=[{order}]>(a)  {BODY}"
    assert fuse(f"float[8,8,8,8] a, {NORM}", body).steps == ["batchnorm_relu: BatchNormalization Relu"]


def test_refuses_a_second_reader():
    outcome = fuse(f"float[B,8,3] x, {NORM}", BODY, "n, y")
    assert outcome.steps == ["BatchNormalization", "Relu"]
    assert "batchnorm_relu: n is also a graph output" in outcome.reasons
