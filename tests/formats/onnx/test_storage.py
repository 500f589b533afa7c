import shutil

import huggingface_hub
import numpy as np
import onnx
import pytest

import graphweld as gw
from tests.small_models import dense, normal


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "mes modèles"
    folder.mkdir()
    onnx.save(dense(), folder / "m.onnx", save_as_external_data=True, location="m données", size_threshold=100)
    return folder


def assert_loads(source):
    np.testing.assert_array_equal(gw.load(source).graph.initializers["w"].const_value.numpy(), normal(8, 8))


def edit(folder, key, value):
    proto = onnx.load(folder / "m.onnx", load_external_data=False)
    next(entry for entry in proto.graph.initializer[0].external_data if entry.key == key).value = value
    (folder / "m.onnx").write_bytes(proto.SerializeToString())


def test_external_data_by_full_path_bare_name_and_link(folder, monkeypatch):
    assert_loads(folder / "m.onnx")
    (folder.parent / "link.onnx").symlink_to(folder / "m.onnx")
    assert_loads(folder.parent / "link.onnx")
    monkeypatch.chdir(folder)
    assert_loads("m.onnx")


@pytest.mark.parametrize("blobs", ["models--a--b/blobs", "blobs/12"])
def test_a_hub_cache(folder, tmp_path, blobs):
    snapshot = tmp_path / "models--a--b/snapshots/abc/onnx"
    snapshot.mkdir(parents=True)
    for number, (name, home) in enumerate([("m.onnx", "models--a--b/blobs"), ("m données", blobs)]):
        (tmp_path / home).mkdir(parents=True, exist_ok=True)
        (snapshot / name).symlink_to((folder / name).rename(tmp_path / home / str(number)))
    assert_loads(snapshot / "m.onnx")


@pytest.mark.parametrize("location", ["../elsewhere", "sub/../../elsewhere", "{parent}/elsewhere", "link"])
def test_data_outside_the_folder(folder, monkeypatch, location):
    (folder / "link").symlink_to(shutil.copy(folder / "m données", folder.parent / "elsewhere"))
    edit(folder, "location", location.format(parent=folder.parent))
    monkeypatch.chdir(folder)
    with pytest.raises(gw.GraphweldError, match="outside the model's folder"):
        gw.load("m.onnx")


@pytest.mark.parametrize(
    ("content", "message"),
    [(None, "no such file"), (b"", "empty"), (b"1234", "cut short"), (b"version https://git-lfs", "Git LFS")],
)
def test_data_that_is_missing_or_cut(folder, content, message):
    (folder / "m données").unlink()
    if content is not None:
        (folder / "m données").write_bytes(content)
    with pytest.raises(gw.GraphweldError, match=f"m.onnx: tensor w: external data m données: .*{message}"):
        gw.load(folder / "m.onnx")


@pytest.mark.parametrize(("key", "value"), [("offset", "-4"), ("offset", "4"), ("offset", "x"), ("length", "4")])
def test_a_wrong_range(folder, key, value):
    edit(folder, key, value)
    with pytest.raises(gw.GraphweldError, match=r"m\.onnx"):
        gw.load(folder / "m.onnx")


def test_a_proto_has_no_folder(folder):
    with pytest.raises(gw.GraphweldError, match="load it from its path"):
        gw.load(onnx.load(folder / "m.onnx", load_external_data=False))


def test_a_hub_model_brings_its_external_data(folder, monkeypatch):
    asked = []

    def download(repository, file, revision):
        asked.append((repository, revision, file))
        return str((folder / file.removeprefix("onnx/")).resolve(strict=True))

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    assert_loads("hf:a/b@v2/onnx/m.onnx")
    assert asked == [("a/b", "v2", "onnx/m.onnx"), ("a/b", "v2", "onnx/m données")]
    with pytest.raises(gw.GraphweldError, match=r"hf:a/b/gone\.onnx: cannot fetch"):
        gw.load("hf:a/b/gone.onnx")
    with pytest.raises(gw.GraphweldError, match="expected hf:OWNER/REPO/FILE"):
        gw.load("hf:a/b-1.5")
