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


class RoundsOtherwise(gw.ByOpName):
    def create_kernel(self, group):
        return lambda x: np.nextafter(np.exp(x), np.float32(np.inf))


@pytest.fixture
def fragile():
    """The sine of a large angle turns the last bit of its operand into a tenth."""
    model = parse(
        """g (float[n, 8] x) => (float[n, 8] y) <float million = {1e6}> {
            positive = Exp(x)
            angle = Mul(positive, million)
            wave = Sin(angle)
            size = Abs(wave)
            y = Tanh(size)
        }"""
    )
    onnx.save(model, "m.onnx")


def test_magnified_rounding_is_told_from_a_wrong_kernel(graphweld, fragile):
    gw.register("mine", RoundsOtherwise(["Exp"], name="innocent"))
    text = graphweld("verify m.onnx --backend mine,cpu --json out.json", status=1)
    assert "the model magnifies rounding" in text
    assert "--disable" not in text
    report = json.loads(Path("out.json").read_text())
    assert report["culprit"] is None
    assert [item["node"] for item in report["rounding"]["magnifiers"]] == ["wave_node"]


def test_a_wrong_kernel_is_found_behind_magnified_rounding(graphweld, fragile):
    gw.register("mine", RoundsOtherwise(["Exp"], name="innocent"), WrongKernel(["Abs"], name="guilty"))
    graphweld("verify m.onnx --backend mine,cpu --json out.json", status=1)
    report = json.loads(Path("out.json").read_text())
    assert (report["culprit"]["property"], report["culprit"]["nodes"]) == ("guilty", ["size_node"])
    assert report["rounding"] is None


def test_a_slightly_wrong_kernel_is_not_excused_by_what_magnifies_it(graphweld, fragile):
    class Sloppy(gw.ByOpName):
        def create_kernel(self, group):
            return lambda x: np.exp(x) * np.float32(1.001)

    gw.register("mine", Sloppy(["Exp"], name="guilty"))
    assert "First step that differs: positive_node" in graphweld("verify m.onnx --backend mine,cpu", status=1)
