import pytest

from tests.backends.cpu.cases import fuse
from tests.backends.cpu.norms import RMS_NORMS

SPELLINGS = {name: body.replace("AXES", "#[2]") for name, body in RMS_NORMS.items()}
SPELLINGS["operator"] = "y = RMSNormalization(x, kg)"


@pytest.mark.parametrize("name", SPELLINGS)
def test_takes_each_spelling_with_the_residual_sum(name):
    body = f"x = Add(one, two)  {SPELLINGS[name]}"
    (step,) = fuse("float[B,S,9] one, float[B,S,9] two, float[9] kg", body, "x, y", opset=23).steps
    assert step.startswith("rms_norm: Add")


def test_another_power_is_plain_work_on_rows():
    (step,) = fuse("float[B,S,9] x, float[9] kg", SPELLINGS["llama"].replace("#2)", "#4)")).steps
    assert step.startswith("rows:")
