import json
from pathlib import Path

import numpy as np
import onnx
import pytest

import graphweld as gw
from tests.small_models import dense_answer, normal, parse


@pytest.mark.parametrize("model", ["m.onnx", "m.gweld"])
@pytest.mark.parametrize("given", ["in.npz", "in.npy"])
def test_files_in_and_out(graphweld, model, given):
    gw.compile("m.onnx").save("m.gweld")
    np.savez("in.npz", x=normal(3, 8))
    np.save("in.npy", normal(3, 8))
    assert "3x8" in graphweld(f"run {model} --input {given} --output out")
    with np.load("out") as outputs:
        np.testing.assert_allclose(outputs["y"], dense_answer(normal(3, 8)), atol=1e-5)


def test_seeded_data(graphweld):
    first = graphweld("run m.onnx --shape x=5x8")
    assert first.splitlines()[-1].split()[:3] == ["y", "5x8", "float32"]
    assert graphweld("run --shape x=5x8 m.onnx") == first != graphweld("run m.onnx --shape x=5x8 --seed 1")


def test_an_mxnet_model_takes_its_shapes_from_the_command_line(graphweld):
    nodes = [{"op": "null", "name": "data", "inputs": []}, {"op": "Flatten", "name": "flat", "inputs": [[0, 0, 0]]}]
    Path("net-symbol.json").write_text(json.dumps({"nodes": nodes, "arg_nodes": [0], "heads": [[1, 0, 0]]}))
    assert "2x12" in graphweld("run net-symbol.json --shape data=2x3x4")
    graphweld("convert net-symbol.json --shape data=2x3x4 -o net.onnx")
    onnx.checker.check_model("net.onnx", full_check=True)
    assert "2x12" in graphweld("run net.onnx")


def test_a_failure_on_seeded_data_says_so(graphweld):
    onnx.save(parse("g (float[n] x, float[m] z) => (float[n] y) { y = Add(x, z) }"), "m.onnx")
    assert "seeded (x=3, z=16). Choose others with --shape" in graphweld("run m.onnx --shape x=3", status=1)


def test_a_name_cannot_send_codes_to_the_terminal(graphweld):
    model = onnx.load("m.onnx")
    model.graph.output[0].name = "\x1b[2J"
    onnx.save(model, "m.onnx")
    assert r"\x1b[2J" in graphweld("run m.onnx", status=1)


def test_awkward_outputs(graphweld):
    model = parse(
        """g (float[5] x) => (float[5] file, seq(float[5]) both, bfloat16[5] narrow, string[5] words) {
            file = Log(x)
            both = SequenceConstruct(x, x)
            narrow = Cast <to = 16> (x)
            words = Cast <to = 8> (x)
        }"""
    )
    onnx.save(model, "m.onnx")
    assert "NaN or infinite" in graphweld("run m.onnx -o out.npz")
    with np.load("out.npz") as outputs:
        assert [array.dtype.kind for array in outputs.values()] == list("ffffU")
        assert list(outputs) == ["file", "both.0", "both.1", "narrow", "words"]


@pytest.mark.parametrize(
    ("options", "culprit"),
    [
        ("--shape z=1x8", "no input z"),
        ("--shape x=1x9", "input x"),
        ("--shape x=99999999999x8", "too large"),
        ("--input gone.npz", "gone.npz"),
        ("--input m.onnx", "m.onnx: not an .npz"),
        ("--input cut.npz", "cut.npz"),
        ("--input misnamed.npz", "stranger"),
        ("--input misshapen.npz", "'x'"),
        ("--output no/such/out.npz", "no/such/out.npz"),
        ("--disable nonsense", "nonsense"),
        ("--backend nonsense", "nonsense"),
    ],
)
def test_failures_name_their_cause(graphweld, options, culprit):
    np.savez("misnamed.npz", stranger=normal(1, 8), x=normal(1, 8))
    np.savez("misshapen.npz", x=normal(1, 9))
    Path("cut.npz").write_bytes(Path("misshapen.npz").read_bytes()[:90])
    assert culprit in graphweld(f"run m.onnx {options}", status=1)
