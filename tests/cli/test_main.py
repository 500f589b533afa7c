import json
import subprocess
import sys
from pathlib import Path

import pytest

from graphweld import cli
from graphweld.cli import COMMANDS

READERS = ["run", "bench", "explain", "verify", "optimize -o out.onnx", "convert -o out.onnx"]


def test_help_imports_nothing_slow():
    code = """
import contextlib, sys
from graphweld.cli import COMMANDS, main
for name in COMMANDS:
    with contextlib.suppress(SystemExit):
        main([name, "--help"])
sys.exit(", ".join({"numpy", "onnx", "llvmlite"} & set(sys.modules)) or 0)
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("usage: graphweld") == len(COMMANDS)


@pytest.mark.parametrize(
    "line",
    [
        "",
        "dance",
        "run",
        "run m.onnx --shape 1x8",
        "run m.onnx --shape x=1x-8",
        "run m.onnx --threads 0",
        "run m.onnx --option novalue",
        "run m.onnx --params p --epoch 1",
        "bench m.onnx --against tortoise",
        "verify m.onnx --tolerance nan",
        "optimize m.onnx",
    ],
)
def test_wrong_usage_exits_with_2(graphweld, line):
    assert "usage: graphweld" in graphweld(line, status=2)


@pytest.mark.parametrize("command", READERS)
@pytest.mark.parametrize("model", ["gone.onnx", "gone.gweld", "gone-symbol.json", "cut.onnx"])
def test_a_bad_model_exits_with_1(graphweld, command, model):
    Path("cut.onnx").write_bytes(Path("m.onnx").read_bytes()[:100])
    message = graphweld(f"{command} {model}", status=1)
    assert model in message
    assert len(message.splitlines()) == 1
    assert not Path("out.onnx").exists()


def test_the_model_is_not_taken_for_the_file_of_an_option(graphweld):
    assert json.loads(graphweld("verify --json m.onnx"))["ok"]


def test_a_bug_shows_its_traceback_only_when_asked(monkeypatch, capsys):
    monkeypatch.setattr("graphweld.cli.run.main", lambda arguments: 1 / 0)
    assert cli.main(["run", "m.onnx"]) == 1
    assert "ZeroDivisionError" in capsys.readouterr().err
    monkeypatch.setenv("GRAPHWELD_TRACEBACK", "1")
    with pytest.raises(ZeroDivisionError):
        cli.main(["run", "m.onnx"])
