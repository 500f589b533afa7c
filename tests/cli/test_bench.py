import json
from pathlib import Path

import graphweld as gw
from tests.small_models import dense


def test_a_race_against_onnxruntime(graphweld):
    text = graphweld("bench m.onnx --against onnxruntime --shape x=4x8 --threads 1 --seconds 0.01 --json out.json")
    assert all(word in text for word in ("x=4x8", "p99", "ratio", "largest difference"))
    ours, theirs = json.loads(Path("out.json").read_text())["engines"].values()
    assert 0 < ours["min_ms"] <= ours["p50_ms"] <= ours["p90_ms"] <= ours["p99_ms"]
    assert ours["rounds"] == theirs["rounds"] >= 3
    assert theirs["ratio_quartiles"][0] <= theirs["ratio"] <= theirs["ratio_quartiles"][1]
    assert theirs["max_relative_difference"] < 1e-5


def test_a_peer_that_is_not_installed(graphweld, monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    assert "pip install openvino" in graphweld("bench m.onnx --against openvino", status=1)


def test_the_precision_is_that_which_ran(graphweld):
    gw.save(gw.quantize(dense(64), weight_bits=4), "m.onnx")
    engines = json.loads(graphweld("bench m.onnx --rounds 1 --against onnxruntime --json"))["engines"]
    assert [engine["precision"] for engine in engines.values()] == ["4-bit", "4-bit"]
