"""Runs the examples of docs/backends.md as their readers would."""

import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import graphweld as gw
from graphweld.partitioner import registry

ROOT = Path(__file__).parents[1]


@pytest.fixture(autouse=True)
def no_lasting_registrations(monkeypatch):
    monkeypatch.setattr(registry, "_registered", {})


def run_example(name):
    return runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__")


def assert_one_plugin_and_right_answers(example, name, node_count, x):
    session = example["session"]
    (step,) = [step for step in session.placement() if step.tier == "plugin"]
    assert (step.property, len(step.nodes)) == (name, node_count)
    plain = gw.compile(onnx.parser.parse_model(example["MODEL"]), backend=[])
    np.testing.assert_allclose(session.run({"x": x})["y"], plain.run({"x": x})["y"], rtol=1e-5, atol=1e-6)


def test_fusion():
    assert_one_plugin_and_right_answers(run_example("fusion"), "quick_gelu", 3, np.linspace(-3, 3, 9, dtype="float32"))


def test_accelerator():
    x = np.array([[1, -1], [0.5, 0]], np.float32)
    assert_one_plugin_and_right_answers(run_example("accelerator"), "accelerator", 2, x)


def test_adjust(capsys):
    run_example("adjust")
    assert capsys.readouterr().out.splitlines() == ["Relu None", "MatMul f64", "Neg f64", "Softmax f64"]


@pytest.mark.skipif(shutil.which("cc") is None, reason="needs a C compiler")
def test_native_kernel(tmp_path, monkeypatch):
    library = str(tmp_path / "native_kernel.so")
    subprocess.run(["cc", "-shared", "-fPIC", ROOT / "examples" / "native_kernel.c", "-o", library], check=True)
    monkeypatch.setattr(sys, "argv", ["native_kernel.py", library])
    x = np.linspace(-3, 3, 18, dtype="float32")[::2]
    assert_one_plugin_and_right_answers(run_example("native_kernel"), "native_leaky_relu", 1, x)
