import os
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest

import graphweld as gw
from graphweld.formats.onnx import writer
from tests.small_models import dense, dense_answer, normal


def assert_runs(path):
    onnx.checker.check_model(path)
    (y,) = onnxruntime.InferenceSession(path).run(None, {"x": normal(2, 32)})
    np.testing.assert_allclose(y, dense_answer(normal(2, 32)), atol=1e-5)


@pytest.mark.parametrize("external", [False, True])
def test_saving_over_the_mapped_source(tmp_path, mapped, monkeypatch, external):
    if external:
        monkeypatch.setattr(writer, "LARGEST_INLINE_WEIGHTS", 0)
    path = tmp_path / "m.onnx"
    gw.save(dense(32), path)
    first, model = path.read_bytes(), gw.load(path)
    gw.save(dense(16), path)
    gw.save(model, path)
    assert_runs(path)
    assert path.read_bytes() == first
    assert sorted(file.name for file in tmp_path.iterdir()) == ["m.onnx", "m.onnx.data"][: 1 + external]


@pytest.mark.parametrize("renames", range(4))
def test_a_save_that_stops_between_its_files_leaves_a_whole_model(tmp_path, monkeypatch, renames):
    def weights():
        return [tensor.raw_data for tensor in onnx.load(path).graph.initializer]

    def rename(source, target):
        if not next(allowed, None):
            raise KeyboardInterrupt
        os.replace(source, target)

    monkeypatch.setattr(writer, "LARGEST_INLINE_WEIGHTS", 0)
    path, allowed = tmp_path / "m.onnx", iter([True] * renames)
    gw.save(dense(48), path)
    new = weights()
    gw.save(dense(32), path)
    old = weights()
    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", rename)
        with pytest.raises(KeyboardInterrupt):
            gw.save(dense(48), path)
    assert weights() == (old if renames < 2 else new)
    gw.save(dense(32), path)
    assert sorted(file.name for file in tmp_path.iterdir()) == ["m.onnx", "m.onnx.data"]


def test_weights_follow_a_model_that_onnx_ir_loaded(tmp_path):
    onnx.save(dense(32), tmp_path / "m.onnx", save_as_external_data=True)
    (tmp_path / "other").mkdir()
    gw.save(ir.load(tmp_path / "m.onnx"), tmp_path / "other/m.onnx")
    assert_runs(tmp_path / "other/m.onnx")


def test_an_onnx_file_cannot_take_the_name_of_a_compiled_one(tmp_path):
    with pytest.raises(gw.GraphweldError, match=r"session\.save"):
        gw.save(dense(), tmp_path / "m.gweld")


def test_a_failure_leaves_the_old_file(tmp_path, monkeypatch):
    def fail(model):
        raise OSError(28, "No space left on device")

    (tmp_path / "m.onnx").write_text("old")
    monkeypatch.setattr(writer, "LARGEST_INLINE_WEIGHTS", 0)
    monkeypatch.setattr(writer, "_serialize", fail)
    with pytest.raises(gw.GraphweldError, match=r"m\.onnx.*No space"):
        gw.save(dense(32), tmp_path / "m.onnx")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]
