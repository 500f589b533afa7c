import pytest

from tests.backends.cpu.cases import fuse
from tests.backends.cpu.norms import LAYER_NORMS, RMS_NORMS

SPELLINGS = {"layer_norm": LAYER_NORMS["pytorch"], "rms_norm": RMS_NORMS["square"]}


@pytest.mark.parametrize("name", SPELLINGS)
@pytest.mark.parametrize(("axes", "weights"), [("#[1]", "9,1,1"), ("#[-3,-2,-1]", "9,3,5"), ("#[2,3]", "5")])
def test_a_norm_over_other_axes_runs_on_rows(name, axes, weights):
    inputs = f"float[B,9,3,5] x, float[{weights}] kg, float[{weights}] kb"
    (step,) = fuse(inputs, SPELLINGS[name].replace("AXES", axes)).steps
    assert step.startswith(name)


def test_the_operator_over_two_axes_runs_on_rows():
    outcome = fuse("float[B,3,5] x, float[3,5] kg", "y = LayerNormalization<axis=1>(x, kg)")
    assert outcome.steps == ["layer_norm: LayerNormalization"]


def test_a_gate_from_a_pool_is_not_a_norm():
    outcome = fuse("float[B,9,3,5] x", "m = ReduceMean(x, #[2,3])  s = Sigmoid(m)  y = Mul(x, s)")
    assert outcome.steps[0] == "GlobalAveragePool"
