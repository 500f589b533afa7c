from tests.backends.cpu.cases import NORM, fuse

INPUTS = f"float[B,8,3,3] x, float[8,8,1,1] kw, {NORM}"
BODY = "c = Conv(x, kw)  r = Relu(c)  y = BatchNormalization(r, kg, kb, km, kpv)"


def test_a_norm_after_the_activation_joins_the_convolution():
    assert fuse(INPUTS, BODY).steps == ["conv: Conv Relu Mul Add"]


def test_a_norm_that_cannot_join_stays_whole():
    assert fuse(INPUTS, BODY, "r, y").steps == ["conv: Conv Relu", "BatchNormalization"]
