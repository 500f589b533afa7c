import subprocess
import sys

import numpy as np
import onnx
import pytest

import graphweld as gw
from graphweld.operators import Op
from graphweld.operators.reference import bind_reference


def test_strings_come_back_as_objects():
    words = np.array(["a", "b"], object)
    (joined,) = bind_reference(Op("StringConcat", 20))(words, words)
    assert joined.dtype == object
    assert joined.tolist() == ["aa", "bb"]


def test_other_domains_and_attributes():
    op = Op("Scaler", 1, {"offset": (1.0,), "scale": (2.0,)}, domain="ai.onnx.ml")
    assert bind_reference(op, [np.dtype(np.float32)])(np.float32([[3]]))[0].tolist() == [[4]]


@pytest.mark.parametrize("op", [Op("Mystery", 21), Op("Gelu", 13), Op("Relu", 1, domain="elsewhere"), Op("If", 21)])
def test_unknown_operators_give_none(op):
    assert bind_reference(op) is None


def test_a_failure_is_a_value_error():
    with pytest.raises(ValueError, match="reference evaluator failed"):
        bind_reference(Op("StringConcat", 20))(np.ones(2), np.array(["a"], object))


def test_importing_operators_does_not_import_onnx():
    code = "import sys, graphweld.operators.reference; sys.exit('onnx' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


@pytest.mark.parametrize(
    "wrong", [np.zeros(2), np.zeros((2, 1), "f4"), np.zeros(3, "f4")], ids=["type", "rank", "size"]
)
def test_a_result_of_the_wrong_type_or_shape_is_an_error(monkeypatch, wrong):
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 20, "ai.onnx.preview.training": 1]>
        g (float r, int64 t, float[2] x, float[2] g, float[2] h) => (float[2] y, float[2] k) {
            y, k = ai.onnx.preview.training.Adagrad(r, t, x, g, h) }""")
    monkeypatch.setattr("graphweld.runtime.host.bind_reference", lambda *_: lambda *inputs: [wrong, inputs[4]])
    with pytest.warns(gw.GraphweldWarning, match="reference"):
        session = gw.compile(model)
    with pytest.raises(gw.GraphweldError, match=r"gave .* for 'y', which must be float32 \(2\)"):
        session.run({"r": 0.1, "t": 0} | dict.fromkeys("xgh", np.ones(2, "f4")))
