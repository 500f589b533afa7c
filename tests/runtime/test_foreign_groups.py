import numpy as np
import onnx.parser
import pytest

import graphweld as gw
from tests.peer import run_peer

MODEL = onnx.parser.parse_model("""
    <ir_version: 10, opset_import: ["" : 20, "com.microsoft" : 1]>
    case (float[4] x) => (float[4] y) { a = Neg(x)  b = com.microsoft.Gelu(a)  y = Add(b, x) }""")
FEEDS = {"x": np.float32([-2, -0.5, 0.5, 2])}


class Ones(gw.ByOpName):
    def create_kernel(self, group):
        return np.ones_like


class Everything(gw.Property):
    def create_selector(self):
        return lambda node: True


def test_nested_groups_without_a_kernel_run_their_contributed_operators():
    parted = gw.partition(MODEL, [gw.ByOpName(["Gelu"]), Everything()])
    assert len(parted.graph) == 1
    np.testing.assert_allclose(gw.compile(parted).run(FEEDS)["y"], run_peer(MODEL, FEEDS)[0], atol=1e-6)
    assert len(parted.graph) == 1


@pytest.mark.parametrize("backend", ["cpu", [Ones(["Gelu"]), "cpu"]])
def test_a_saved_group_is_opened_only_if_its_kernel_is_missing(backend, tmp_path):
    gw.save(gw.partition(MODEL, [Ones(["Gelu"])]), tmp_path / "parted.onnx")
    expected = run_peer(MODEL, FEEDS)[0] if backend == "cpu" else FEEDS["x"] + 1
    np.testing.assert_allclose(gw.compile(tmp_path / "parted.onnx", backend).run(FEEDS)["y"], expected, atol=1e-6)
