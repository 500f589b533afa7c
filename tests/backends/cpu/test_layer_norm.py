import pytest

from tests.backends.cpu.cases import fuse
from tests.backends.cpu.norms import LAYER_NORMS

WEIGHTS = "float[9] kg, float[9] kb"
SPELLINGS = {name: body.replace("AXES", "#[-1]") for name, body in LAYER_NORMS.items()}
SPELLINGS["operator"] = "y = LayerNormalization(x, kg, kb)"


@pytest.mark.parametrize("name", SPELLINGS)
@pytest.mark.parametrize("outputs", ["y", "x, y"])
def test_takes_each_spelling_with_the_residual_sum(name, outputs):
    (step,) = fuse(
        f"float[B,S,9] one, float[B,S,9] two, {WEIGHTS}", f"x = Add(one, two)  {SPELLINGS[name]}", outputs
    ).steps
    assert step.startswith("layer_norm: Add")


def test_takes_means_that_drop_and_restore_their_axis():
    body = SPELLINGS["pytorch"].replace(
        "m = ReduceMean(x, #[-1])", "o = ReduceMean<keepdims=0>(x, #[2])  m = Unsqueeze(o, #[2])"
    )
    (step,) = fuse(f"float[B,S,9] x, {WEIGHTS}", body).steps
    assert step.startswith("layer_norm")


def test_refuses_means_that_do_not_restore_their_axis():
    body = SPELLINGS["pytorch"].replace("ReduceMean", "ReduceMean<keepdims=0>")
    assert fuse(f"float[9,9] x, {WEIGHTS}", body).steps.count("ReduceMean") == 2


def test_leaves_out_a_scale_that_widens_the_result():
    first, second = fuse("float[1,9] x, float[3,9] kg, float[9] kb", SPELLINGS["pytorch"]).steps
    assert (first.split()[-1], second) == ("Div", "elementwise: Mul Add")


def test_leaves_out_a_sum_that_would_make_a_cycle():
    body = "x = Add(one, two)  w = MatMul(x, kw)  n = LayerNormalization(x, kg, kb)  y = Mul(n, w)"
    outcome = fuse(f"float[S,9] one, float[S,9] two, float[9,9] kw, {WEIGHTS}", body, "w, y")
    assert outcome.steps == ["Add", "dense: MatMul", "layer_norm: LayerNormalization Mul"]


def test_refuses_when_the_statistics_are_wanted():
    outcome = fuse(f"float[S,9] x, {WEIGHTS}", "y, mean = LayerNormalization(x, kg, kb)", "y, mean")
    assert outcome.steps == ["LayerNormalization"]
