import shutil

import huggingface_hub
import numpy as np
import onnx
import pytest

import graphweld as gw
from graphweld.formats import hub
from tests.small_models import dense, normal

OLD, NEW = "a" * 40, "b" * 40


@pytest.fixture
def asked(tmp_path, monkeypatch):
    """A hub on which every branch moves on after the first download. Returns the revisions that were asked for."""
    old = tmp_path / "snapshots" / OLD / "onnx"
    old.mkdir(parents=True)
    onnx.save(dense(), old / "m.onnx", save_as_external_data=True, location="weights", size_threshold=0)
    new = shutil.copytree(old, tmp_path / "snapshots" / NEW / "onnx")
    (new / "weights").write_bytes(bytes((old / "weights").stat().st_size))
    revisions = []

    def download(repository, file, revision):
        commit = OLD if revision == OLD or not revisions else NEW
        revisions.append(revision)
        return str(tmp_path / "snapshots" / commit / file)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    return revisions


@pytest.mark.parametrize(
    ("written", "revision"),
    [("", None), ("@v2", "v2"), ("@refs/pr/1", "refs/pr/1"), ("@refs%2Fpr%2F1", "refs/pr/1"), ("@fix%2Fx", "fix/x")],
)
def test_external_data_comes_from_the_commit_of_the_model(asked, written, revision):
    model = gw.load(f"hf:a/b{written}/onnx/m.onnx")
    np.testing.assert_array_equal(model.graph.initializers["w"].const_value.numpy(), normal(8, 8))
    assert asked == [revision, OLD]


def test_so_do_the_weights_of_a_checkpoint(asked):
    _, params = hub.fetch_checkpoint("hf:a/b@main/net-symbol.json", None, 3)
    assert params.endswith(f"{OLD}/net-0003.params")
