import pytest

from tests.backends.cpu.cases import fuse

INPUTS = "float[B,8] x, float[8,8] kw"


@pytest.mark.parametrize(
    "between", ["d = Identity(m)", "d = Dropout(m, #0.5)", "d, mask = Dropout(m)", "d = Pad(m, #[0,0,0,0])"]
)
def test_neighbours_fuse_across_it(between):
    assert fuse(INPUTS, f"m = MatMul(x, kw)  {between}  y = Relu(d)").steps == ["dense: MatMul Relu"]


def test_an_output_keeps_its_name():
    outcome = fuse(INPUTS, "y = Identity(x)  z = Dropout(x)", "y, z")
    assert [value.name for value in outcome.model.graph.outputs] == ["y", "z"]


def test_the_value_before_an_output_takes_its_name():
    outcome = fuse(INPUTS, "m = MatMul(x, kw)  d = Dropout(m)  y = Identity(d)  z = Identity(m)", "y, z")
    assert outcome.steps == ["dense: MatMul", "Identity"]
    assert [value.name for value in outcome.model.graph.outputs] == ["y", "z"]


def test_keeps_a_dropout_whose_mask_is_used():
    outcome = fuse(INPUTS, "d, mask = Dropout(x)  y = Relu(d)", "y, mask")
    assert outcome.steps == ["Dropout", "Relu"]
    assert "identity: the mask mask is used" in outcome.reasons


def test_keeps_a_dropout_that_may_be_training():
    outcome = fuse("float[B,8] x, bool t", "d = Dropout(x, #0.5, t)  y = Relu(d)", run=False)
    assert "identity: t may put D in training mode" in outcome.reasons


def test_removes_a_dropout_of_nothing():
    assert fuse("float[B,8] x, bool t", "d = Dropout(x, #0, t)  y = Relu(d)").steps == ["Relu"]
