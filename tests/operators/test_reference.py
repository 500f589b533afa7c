import subprocess
import sys

import numpy as np
import pytest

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
