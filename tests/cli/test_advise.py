import json
import shlex
import time
from pathlib import Path

import numpy as np
import onnx
import pytest

from graphweld.cli import advising, main
from graphweld.report.explain import advice
from graphweld.report.race import Entrant
from tests.small_models import dense, normal, parse

NAME = "-it's $(a) model.onnx"


def advised(capsys, *words):
    assert main(["explain", "--advise", "--json", "out.json", *words]) == 0
    return json.loads(Path("out.json").read_text())["advice"], capsys.readouterr()


def test_each_option_is_a_command_that_runs_what_was_raced(capsys, monkeypatch):
    """With a race whose figures are known, and which notes what it was given."""
    model = parse(
        "g (float[n, 128] x) => (float[n, 128] y, float[n, 128] z) { y = MatMul(x, w) z = MatMul(y, w) }",
        w=normal(128, 128),
    )
    onnx.save(model, NAME)
    np.savez("my data.npz", x=normal(64, 128))
    Path("-it's $(a) model-4bit.onnx").write_text("mine")
    gains, raced = {"compute only y": 2.0, "4-bit weights": 3.0, "int8, calibrated": 1.5, "tuned kernels": 1.01}, {}

    def race(present, option, *_):
        raced[option.title] = option.entrant.settings
        ratio, error = 1 / gains.get(option.title, 0.9), 0.5 if "4-bit" in option.title else 1e-5
        times = {"p50_ms": ratio, "ratio": ratio, "ratio_quartiles": [ratio * 0.99, ratio * 1.01]}
        return times | {"relative_error": error, "cosine_error": error}

    monkeypatch.setattr(advice, "_race", race)
    monkeypatch.setattr(advice, "_prepare", lambda *_: None)
    monkeypatch.setattr(advising, "_WORTH_NARROWING", 0)
    tried, printed = advised(capsys, f"./{NAME}", "--input", "my data.npz", "--threads", "2", "--disable", "gelu")

    outcomes = [(item["title"], item["outcome"]) for item in tried]
    assert outcomes[:4] == [
        ("compute only y", "faster"),
        ("int8, calibrated", "faster"),
        ("4-bit weights", "too lossy"),
        ("tuned kernels", "no gain"),
    ]
    assert printed.out.split("Advice\n")[1].splitlines()[0].strip() == tried[0]["command"]
    assert "options tried" in printed.err

    def bench(entrants, *_):
        assert entrants[0].settings == raced[item["title"]]
        assert Path(entrants[0].model).exists()
        return {}

    monkeypatch.setattr("graphweld.report.race.race", bench)
    for item in tried:
        for command in item["command"].split(" && "):
            program, *words = shlex.split(command)
            assert (program, main(words)) == ("graphweld", 0)
    assert Path("-it's $(a) model-4bit.onnx").read_text() == "mine"


def test_an_option_is_prepared_and_its_error_measured():
    onnx.save(dense(128), "m.onnx")
    present, quantized = (Entrant("graphweld", "graphweld", path, {"threads": 1}) for path in ("m.onnx", "q.onnx"))
    options = [
        advice.Option("4-bit", "", quantized, ["quantize", "m.onnx", "--weight-bits", "4", "-o", "q.onnx"]),
        advice.Option("broken", "", quantized, ["quantize", "absent.onnx", "-o", "q.onnx"]),
    ]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(advice, "_RACE_SECONDS", 0.05)
        measured, broken = advice.try_options(present, options, {"x": normal(4, 128)}, False, 600, lambda *_: None)
    assert 1e-2 < measured.relative_error < 0.3
    assert 1e-4 < measured.cosine_error < 0.05
    assert measured.gain_quartiles[0] <= measured.gain <= measured.gain_quartiles[1]
    assert broken.outcome == "not measured"
    assert "absent.onnx" in broken.note


def test_the_budget_ends_an_option_that_hangs():
    Path("hang.py").write_text("import time; time.sleep(600)")
    present = Entrant("graphweld", "graphweld", "m.onnx", {"threads": 1}, imports=["hang.py"])
    began = time.monotonic()
    (tried,) = advice.try_options(present, [advice.Option("", "", present)], {"x": normal(1, 8)}, False, 0.3, print)
    assert (tried.outcome, tried.note) == ("not measured", "the time ran out; raise --seconds")
    assert time.monotonic() - began < 300


def test_advice_needs_runs(graphweld):
    assert "--runs 0" in graphweld("explain m.onnx --advise --runs 0", status=2)
