"""Files that the first release wrote, from seeded models. Never write them again: users have such files.

Each name has the operator set. The quantized models are partitioned too.
"""

import math
from pathlib import Path

import numpy as np
import onnx
import pytest

import graphweld as gw
from graphweld.partitioner import registry
from tests.peer import run_peer
from tests.runtime.models import floats

FOLDER = Path(__file__).parent
FEEDS = {
    "cnn": {"image": floats(2, 3, 12, 12)},
    "encoder": {"ids": np.arange(40).reshape(2, 20), "mask": (np.arange(20) < [[20], [7]]).astype(np.int64)},
}


def assert_agrees(session, name):
    feeds, tolerance = FEEDS[name.split("-")[0]], 2e-2 if "quantized" in name else 1e-5
    for got, right in zip(session.run(feeds).values(), run_peer(onnx.load(FOLDER / name), feeds), strict=True):
        assert np.linalg.norm(got - right) <= tolerance * np.linalg.norm(right)


@pytest.mark.parametrize(
    "name", ["cnn-9-partitioned", "cnn-18-quantized", "encoder-9-quantized", "encoder-18-partitioned"]
)
def test_its_groups_get_their_kernels(name):
    session = gw.compile(FOLDER / f"{name}.onnx")
    assert_agrees(session, f"{name}.onnx")
    assert [step for step in session.placement() if step.reason and step.kernel != "shape arithmetic"] == []


class Plug(gw.Property):
    name = "plug"

    def create_selector(self):
        return gw.Chain(gw.Step("Erf"))

    def create_kernel(self, group):
        return np.vectorize(math.erf, [np.float32])


def test_a_compiled_file_finds_its_plug_in(monkeypatch):
    monkeypatch.setattr(registry, "_registered", {})
    gw.register("plugged", Plug())
    session = gw.compile(FOLDER / "encoder-18-plug-in.gweld")
    assert_agrees(session, "encoder-18-partitioned.onnx")
    assert [step.property for step in session.placement() if step.tier == "plugin"] == ["plug"]
