import json

import huggingface_hub
import pytest
from huggingface_hub.errors import EntryNotFoundError

import graphweld as gw
from graphweld.generation.folders import open_folder

COMMIT = "c" * 40


@pytest.fixture
def root(tmp_path):
    root = tmp_path / "snapshots" / COMMIT
    files = {
        "config.json": {"max_position_embeddings": 50, "eos_token_id": 1},
        "generation_config.json": {"eos_token_id": [2, 3]},
        "cpu/genai_config.json": {"model": {"context_length": 20, "decoder": {"filename": "own.onnx"}}},
    } | dict.fromkeys(["onnx/model.onnx", "onnx/model_q4.onnx", "cpu/own.onnx", "cpu/other.onnx"])
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(json.dumps(content))
    return root


CHOICES = [
    ("", None, "onnx/model.onnx", 50),
    ("", "model_q4.onnx", "onnx/model_q4.onnx", 50),
    ("/onnx/model_q4.onnx", None, "onnx/model_q4.onnx", 50),
    ("/cpu", None, "cpu/own.onnx", 20),
    ("", "cpu/other.onnx", "cpu/other.onnx", 20),
]


@pytest.mark.parametrize(("within", "file", "model", "limit"), CHOICES)
def test_local_layouts(root, within, file, model, limit):
    folder = open_folder(f"{root}{within}", file)
    assert (folder.model, folder.context_limit()) == (str(root / model), limit)


@pytest.mark.parametrize(("within", "file", "model", "limit"), CHOICES)
def test_a_repository_is_read_at_one_commit(root, monkeypatch, within, file, model, limit):
    def download(repository, file, revision):
        if not (root.parent / revision / file).exists():
            raise EntryNotFoundError(file)
        return str(root / file)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda *_, **__: str(root))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    folder = open_folder(f"hf:owner/name@main{within}", file)
    assert (folder.model, folder.context_limit()) == (f"hf:owner/name@{COMMIT}/{model}", limit)
    assert folder.end_tokens() == {1, 2, 3}


def test_refusals(root):
    with pytest.raises(gw.GraphweldError, match=r"Choose a file: onnx/model\.onnx, onnx/model_q4\.onnx"):
        open_folder(root, "q8.onnx")
    with pytest.raises(gw.GraphweldError, match="no such folder"):
        open_folder(root / "absent", None)
    (root / "config.json").write_text("{")
    with pytest.raises(gw.GraphweldError, match=r"config\.json is not JSON"):
        open_folder(root, None).context_limit()
