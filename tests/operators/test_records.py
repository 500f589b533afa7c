"""What every record must hold to."""

import subprocess
import sys

import numpy as np
import onnx
import pytest

import graphweld as gw
from graphweld.operators import Numerics, Op, bind, standard_types
from tests.small_models import dense

SAMPLES = np.concatenate([np.linspace(-30, 30, 241), [-1e-30, 1e-30]]).astype(np.float32)


def having(flag):
    return sorted(standard_types(lambda operator: flag in operator.numerics and operator.elementwise))


def compute(op_type, x):
    with np.errstate(all="ignore"):
        return bind(Op(op_type, 24))(x)[0]


@pytest.mark.parametrize("op_type", having(Numerics.WITHIN_ONE))
def test_within_one(op_type):
    assert np.abs(compute(op_type, SAMPLES)).max() <= 1


@pytest.mark.parametrize("op_type", having(Numerics.NO_LARGER))
def test_no_larger(op_type):
    assert (np.abs(compute(op_type, SAMPLES)) <= np.abs(SAMPLES)).all()


@pytest.mark.parametrize("op_type", having(Numerics.BLIND))
def test_blind(op_type):
    assert len(set(compute(op_type, np.array([-1e-39, 0, 1e-39], np.float32)).tolist())) == 1


def test_a_compiled_file_imports_only_the_families_that_it_needs(tmp_path):
    gw.compile(dense()).save(tmp_path / "model.gweld")
    code = (
        "import sys, graphweld as gw; gw.compile(sys.argv[1]); sys.exit('graphweld.operators.spectral' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code, tmp_path / "model.gweld"], check=True)


def test_a_formula_in_the_record_is_all_that_fusion_needs():
    body = "a = Neg(x) y = Shrink<bias = 0.25, lambd = 1.0>(a)"
    text = f'<ir_version: 10, opset_import: ["": 21]> g (float[n] x) => (float[n] y) {{ {body} }}'
    session = gw.compile(onnx.parser.parse_model(text))
    assert [step.tier for step in session.placement()] == ["generated"]
    expected = np.where(np.abs(SAMPLES) > 1, np.sign(SAMPLES) * 0.25 - SAMPLES, 0)
    np.testing.assert_array_equal(session.run({"x": SAMPLES})["y"], expected)
