import pytest

from tests.backends.cpu.cases import NORM, fuse

BATCHNORM = "y = BatchNormalization<epsilon=0.1>(c, kg, kb, km, kpv)"
POINTWISE = "float[B,8,3,8] x, float[8,8,1,1] kw"


@pytest.mark.parametrize(
    ("inputs", "layer", "step"),
    [
        ("float[B,4,5,5] x, float[8,2,3,3] kw, float[8] kc", "Conv<group=2>(x, kw, kc)", "conv: Conv"),
        ("float[B,4,5] x, float[8,4,3] kw", "Conv(x, kw)", "conv: Conv"),
        (
            "float[B,6,3,3] x, float[6,4,2,2] kw, float[8] kc",
            "ConvTranspose<group=2>(x, kw, kc)",
            "conv: ConvTranspose",
        ),
        ("float[B,8] x, float[8,8] kw, float[1,8] kc", "Gemm<alpha=0.5, beta=2.0, transB=1>(x, kw, kc)", "dense: Gemm"),
        ("float[8,3] x, float[8,8] kw", "Gemm<transA=1>(x, kw)", "dense: Gemm"),
        ("float[B,8] x, float[8,8] kw", "MatMul(x, kw)", "dense: Gemm"),
    ],
)
def test_folds_into_each_layer(inputs, layer, step):
    assert fuse(f"{inputs}, {NORM}", f"c = {layer}  {BATCHNORM}").steps == [step]


def test_folds_constant_arithmetic_on_channels():
    body = "c = Conv(x, kw)  a = Mul(ka, c)  b = Sub(kb, a)  d = Div(b, kp)  e = Sub(d, #3)  y = Add(e, ka)"
    assert fuse(f"{POINTWISE}, float[8,1,1] ka, float[1,8,1,1] kb, float[8,1,1] kp", body).steps == ["conv: Conv"]


@pytest.mark.parametrize("last", ["Mul(c, kv)", "Div(#1, c)", "Mul(c, #inf)"])
def test_leaves_other_arithmetic_to_the_epilogue(last):
    inputs = "float[B,8,3,8] x, float[8,8,1,1] kw, float[8] kv"
    outcome = fuse(inputs, f"c = Conv(x, kw)  d = {last}  y = Tanh(d)")
    assert outcome.steps == [f"conv: Conv {last[:3]} Tanh"]


def test_a_shift_alone_copies_no_weights():
    outcome = fuse(f"{POINTWISE}, float[8,1,1] ka", "c = Conv(x, kw)  y = Add(c, ka)")
    assert outcome.steps == ["conv: Conv"]
    assert "kw" in outcome.model.graph.initializers


def test_refuses_when_the_convolution_has_a_second_reader():
    outcome = fuse(f"{POINTWISE}, {NORM}", f"c = Conv(x, kw)  {BATCHNORM}", "c, y")
    assert outcome.steps == ["conv: Conv", "BatchNormalization"]
    assert "fold_batchnorm: c is also a graph output" in outcome.reasons


def test_statistics_that_are_inputs_join_the_epilogue():
    inputs = f"{POINTWISE}, float[8] g, float[8] kb, float[8] km, float[8] kpv"
    outcome = fuse(inputs, "c = Conv(x, kw)  y = BatchNormalization(c, g, kb, km, kpv)")
    assert outcome.steps == ["Div", "conv: Conv Mul Add"]
    old = fuse(inputs, "c = Conv(x, kw)  y = BatchNormalization(c, g, kb, km, kpv)", opset=13)
    assert "fold_batchnorm: g is not a constant" in old.reasons


def test_refuses_a_batch_norm_in_training_mode():
    body = "c = Conv(x, kw)  y, mean, variance = BatchNormalization<training_mode=1>(c, kg, kb, km, kpv)"
    assert fuse(f"{POINTWISE}, {NORM}", body).steps[:2] == ["conv: Conv", "ReduceMean"]


def test_refuses_a_norm_along_another_axis():
    outcome = fuse(f"float[B,8,8] x, float[8,8] kw, {NORM}", f"c = MatMul(x, kw)  {BATCHNORM}")
    assert "fold_batchnorm: Y does not normalize the channels of c" in outcome.reasons
    assert outcome.steps == ["dense: MatMul Mul Add"]


def test_keeps_the_weights_for_training():
    outcome = fuse(f"{POINTWISE}, {NORM}", f"c = Conv(x, kw)  {BATCHNORM}", training=True)
    assert outcome.steps == ["conv: Conv", "BatchNormalization"]
    assert set(outcome.model.graph.initializers) == {"kw", "kg", "kb", "km", "kpv"}
