import json
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import graphweld as gw
from tests.small_models import dense, normal, parse


class WrongKernel(gw.ByOpName):
    """Right until it meets a negative number."""

    def create_kernel(self, group):
        return lambda x: x


class WrongRewrite(gw.ByOpName):
    def create_node(self, subgraph):
        return ir.node("Neg", subgraph.inputs, name=subgraph.nodes[0].name)


@pytest.fixture
def chain():
    model = parse(
        """g (float[n, 8] x) => (float[n, 8] y) {
            positive = Exp(x)
            harmless = Abs(positive)
            mixed = MatMul(harmless, w)
            harmed = Abs(mixed)
            y = Tanh(harmed)
        }""",
        w=normal(8, 8),
    )
    onnx.save(model, "m.onnx")


def test_a_sound_model(graphweld):
    assert "OK" in graphweld("verify m.onnx")
    assert json.loads(graphweld("verify m.onnx --json"))["ok"]


@pytest.mark.parametrize(("fault", "node"), [(WrongKernel, "harmed_node"), (WrongRewrite, "harmless_node")])
def test_the_first_step_and_property_at_fault_are_named(graphweld, chain, fault, node):
    gw.register("mine", gw.ByOpName(["Exp"], name="innocent"), fault(["Abs"], name="guilty"))
    text = graphweld("verify m.onnx --backend mine,cpu --json out.json", status=1)
    assert f"First step that differs: {node}" in text
    assert "--disable guilty" in text
    culprit = json.loads(Path("out.json").read_text())["culprit"]
    assert (culprit["property"], culprit["nodes"]) == ("guilty", [node])
    graphweld("verify m.onnx --backend mine,cpu --disable guilty")


def test_nan_is_a_difference_at_any_tolerance(graphweld, chain):
    class NotANumber(gw.ByOpName):
        def create_kernel(self, group):
            return lambda x: x * np.float32("nan")

    gw.register("mine", NotANumber(["Tanh"]))
    assert "y_node" in graphweld("verify m.onnx --backend mine --tolerance 1e9", status=1)


def test_a_random_model_blames_nobody(graphweld):
    onnx.save(parse("g (float[9] x) => (float[9] y) { y = RandomNormalLike(x) }"), "m.onnx")
    assert "on every run" in graphweld("verify m.onnx", status=1)


def test_the_weights_of_a_compiled_file_are_checked(graphweld):
    gw.compile(dense(128)).save("m.gweld")
    assert "checksums" in graphweld("verify m.gweld")
    data = bytearray(Path("m.gweld").read_bytes())
    data[data.index(normal(128, 128).tobytes()[:8])] ^= 1
    Path("bad.gweld").write_bytes(data)
    assert "bad.gweld" in graphweld("verify bad.gweld", status=1)
