"""Runs every code sample of the README and the docs, on small models that stand in for the ones they name.

A Python sample may use the names in `given_names`. One that follows a link to a file must be a quotation from it.
"""

import importlib.util
import json
import os
import re
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path
from typing import NamedTuple

import huggingface_hub
import numpy as np
import onnx
import pytest

import graphweld as gw
from graphweld import cli
from graphweld.partitioner import registry as backends
from tests import small_decoder
from tests.formats.mxnet.writing import graph, params_bytes
from tests.runtime.streams.test_stream import decoder
from tests.small_models import normal, parse
from tests.small_tokenizer import TEMPLATE, write_tokenizer

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
IDS = np.array([[101, 7592, 2088, 102]])
FEEDS = {"input_ids": IDS, "attention_mask": np.ones_like(IDS), "token_type_ids": np.zeros_like(IDS)}
SAMPLES = [FEEDS | {"input_ids": IDS + shift} for shift in range(4)]


class Sample(NamedTuple):
    language: str
    code: str
    quoted: Path | None


def samples_of(page):
    found = re.findall(r"(?:\]\(([^)]+)\):\n\n)?^```(\w*)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
    return [
        Sample(language, code, page.parent / link if link.endswith((".py", ".c")) else None)
        for link, language, code in found
    ]


def encoder(output="last_hidden_state"):
    """It has the inputs and the output of the README's model, MiniLM."""
    return parse(
        f"""encoder (int64[b, n] input_ids, int64[b, n] attention_mask, int64[b, n] token_type_ids)
                => (float[b, n, 16] {output}) {{
            words = Gather(word_table, input_ids)
            types = Gather(type_table, token_type_ids)
            mask = Cast<to = 1>(attention_mask)
            column = Unsqueeze(mask, last)
            embedded = Add(words, types)
            masked = Mul(embedded, column)
            {output} = MatMul(masked, w)
        }}""",
        word_table=normal(8000, 16),
        type_table=normal(2, 16),
        w=normal(16, 16),
        last=np.array([2]),
    )


def classifier(loss=False):
    inputs, outputs = (", int64[n] labels", "float loss") if loss else ("", "float[n, 3] logits")
    return parse(
        f"""classifier (float[n, 2, 4, 4] x{inputs}) => ({outputs}) {{
            features = Conv(x, "conv.weight")
            flat = Flatten(features)
            normed = LayerNormalization(flat, "norm.weight")
            logits = MatMul(normed, "fc.weight")
            {"loss = SoftmaxCrossEntropyLoss(logits, labels)" * loss}
        }}""",
        **{"conv.weight": normal(2, 2, 3, 3), "norm.weight": normal(8), "fc.weight": normal(8, 3)},
    )


def given_names(page):
    names = {"gw": gw, "np": np, "source": "model.onnx", "options": {}, "feeds": FEEDS}
    names |= {"x": normal(2, 2, 4, 4), "labels": np.array([0, 2]), "image": normal(1, 3, 8, 8)}
    if page.stem in ("gradients", "operators"):
        return names | {"model": classifier(loss=page.stem == "gradients")}
    return names | {
        "model": encoder("logits" if page.stem == "quantization" else "last_hidden_state"),
        "samples": SAMPLES,
    }


def write_language_model(folder):
    """Every token ends a reply, which would otherwise outgrow this model's short context."""
    write_tokenizer(small_decoder.write_decoder(folder, small_decoder.decoder()), chat_template=TEMPLATE)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": list(range(small_decoder.WORDS))}))
    (folder / "onnx").mkdir()
    onnx.save(small_decoder.decoder(), folder / "onnx/model_q4.onnx")


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The files that the samples name. What they register is forgotten afterwards."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(backends, "_registered", {})
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda *_, **__: str(tmp_path / "model.onnx"))
    gw.register("mine", gw.ByOpName(["Cast"]))
    for name, model in {"model": encoder(), "encoder": encoder(), "classifier": classifier(loss=True)}.items():
        onnx.save(model, f"{name}.onnx")
    Path("decoder").mkdir()
    onnx.save(decoder(), "decoder/model.onnx")
    write_language_model(Path("smollm"))
    np.savez("in.npz", **FEEDS)
    Path("samples").mkdir()
    for number, feeds in enumerate(SAMPLES):
        np.savez(f"samples/{number}.npz", **feeds)
    layers = {
        "net": ("Convolution", {"kernel": "(3, 3)", "num_filter": "2"}, normal(2, 3, 3, 3)),
        "mlp": ("FullyConnected", {"num_hidden": "2"}, normal(2, 784)),
    }
    for name, (operator, attributes, weights) in layers.items():
        Path(f"{name}-symbol.json").write_text(json.dumps(graph(("layer", operator, "data w b", attributes))))
        Path(f"{name}-0000.params").write_bytes(params_bytes({"arg:w": weights, "arg:b": normal(2)}))
    return tmp_path


def run_command(words, folder):
    """Commands that need the network or take minutes are checked for what they name."""
    words = words[next(at for at, word in enumerate(words) if not re.match(r"[A-Z_]+=", word)) :]
    match words:
        case ["graphweld", "batch", *_]:
            run_batch(words[1:], folder)
        case ["graphweld", "bench", *rest]:
            at = rest.index("--against") + 1
            rest[at] = ",".join(filter(importlib.util.find_spec, rest[at].split(",")))
            assert cli.main(["bench", *rest, "--rounds", "1"]) == 0
        case ["graphweld", "explain", *rest] if "--advise" in rest:  # trying the options has tests of its own
            assert cli.main(["explain", *rest, "--seconds", "0"]) == 0
        case ["graphweld", "patch", *_]:  # which replaces the process
            Path("app.py").write_text("import onnxruntime as o; assert 'graphweld' in o.InferenceSession.__module__")
            path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
            subprocess.run([sys.executable, "-m", *words], check=True, env=os.environ | {"PATH": path})
        case ["graphweld", "generate", "hf:OWNER/REPO", *rest]:
            assert cli.main(["generate", "smollm", *rest]) == 0
        case ["graphweld", *rest]:
            assert cli.main(rest) == 0
        case ["make", target]:
            assert re.search(f"^{target}:", (ROOT / "Makefile").read_text(), re.MULTILINE)
        case ["pip", "install", *_, package]:
            extra = re.fullmatch(r"\.(?:\[(\w+)\])?", package)  # graphweld is on no index
            extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
            assert extra and extra[1] in (None, *extras)
        case [program, "-m", "venv", *_] if program.startswith("python"):
            pass
        case ["python" | "pytest", *rest]:
            scripts = [ROOT / word for word in rest if word.endswith(".py")]
            text = "".join(script.read_text() for script in scripts)
            assert text and all(f'"{word}"' in text for word in rest if word.startswith("--"))
        case _:
            pytest.fail(f"this test does not know how to run {words}")


def run_batch(arguments, folder):
    pa, pq = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    from tests.batch.test_job import run_with_ray

    Path("rows").mkdir()
    pq.write_table(pa.table({"id": [7]} | {name: array.tolist() for name, array in FEEDS.items()}), "rows/0.parquet")
    run_with_ray(folder, f"from graphweld import cli; raise SystemExit(cli.main({arguments!r}))")
    assert pq.read_table("results").column_names == ["id", "last_hidden_state"]


@pytest.mark.filterwarnings("ignore::RuntimeWarning:onnx.backend")
@pytest.mark.parametrize("page", [page for page in PAGES if samples_of(page)], ids=lambda page: page.name)
def test_the_samples_of(page, folder):
    if page.stem == "pytorch":
        pytest.importorskip("onnxscript")
    for language, code, quoted in samples_of(page):
        if quoted:
            assert code in quoted.read_text(), f"this is not in {quoted.name}:\n{code}"
        elif language == "python" and "patch_onnxruntime" in code:  # which holds for the whole process
            subprocess.run([sys.executable, "-c", code], check=True)
        elif language == "python":
            exec(compile(code, f"a sample of {page.name}", "exec"), given_names(page) | {"__name__": __name__})
        elif language == "sh":
            for line in filter(str.strip, code.splitlines()):
                run_command(shlex.split(line, comments=True), folder)
        elif language == "toml":
            tomllib.loads(code)
        else:
            assert not language, f"this test does not know how to run {language}"
