"""Compares graphweld's weight-only quantizer with ONNX Runtime's on SmolLM2-135M, each file on both engines.

The text is prose from the Python language reference. The divergence is from the float32 model's predictions.
"""

import argparse
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx_ir as ir
from decoding_engines import decoder_config
from export_decoders import decoder_folder
from export_models import DEFAULT_FOLDER
from figures import markdown
from paragraphs import paragraphs

import graphweld
from graphweld.cli.options import positive
from graphweld.generation.folders import open_folder
from graphweld.generation.heads import ROWS, add_choice_of_rows
from graphweld.generation.text import Tokenizer

WINDOW = 256


def windows(folder: Path, tokens: int) -> np.ndarray:
    ids = Tokenizer(open_folder(folder, None)).encode("\n\n".join(paragraphs(400)), chat=False)
    count = max(1, min(tokens, len(ids)) // WINDOW)
    return np.array(ids[: count * WINDOW]).reshape(count, WINDOW)


def predictions(library: str, path: Path, config: dict, text: np.ndarray, threads: int) -> Iterator[np.ndarray]:
    """For each window, the logarithms of the probabilities after each token but the last."""
    engine = __import__(library)
    options = engine.SessionOptions()
    options.intra_op_num_threads = threads
    session = engine.InferenceSession(str(path), options)
    empty = np.zeros((1, config["num_key_value_heads"], 0, config["head_size"]), np.float32)
    feeds = {port.name: empty for port in session.get_inputs()} | {ROWS: np.arange(WINDOW - 1)}
    for ids in text[:, None]:
        ((logits,),) = session.run(["logits"], feeds | {"input_ids": ids, "attention_mask": np.ones_like(ids)})
        logits -= logits.max(-1, keepdims=True)
        yield logits - np.log(np.exp(logits).sum(-1, keepdims=True))


def score(predicted: Iterator[np.ndarray], exact: list[np.ndarray], text: np.ndarray) -> list[str]:
    losses, divergences = [], []
    for got, wanted, ids in zip(predicted, exact, text, strict=True):
        losses.append(-got[np.arange(WINDOW - 1), ids[1:]].mean())
        divergences.append((np.exp(wanted) * (wanted - got)).sum(-1).mean())
    return [f"{np.exp(np.mean(losses)):.2f}", f"{abs(np.mean(divergences)):.4f}"]


def with_every_row(model: ir.Model, path: Path) -> Path:
    add_choice_of_rows(model)
    graphweld.save(model, path)
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", type=Path, default=DEFAULT_FOLDER, metavar="DIR")
    parser.add_argument("--tokens", type=positive, default=4096, help="default: 4096")
    parser.add_argument("--threads", type=positive, default=2)
    arguments = parser.parse_args()
    floats, theirs = (decoder_folder("smollm", precision, arguments.models) for precision in ("fp32", "int4"))
    config, text = decoder_config(floats), windows(floats, arguments.tokens)
    files = {
        "float32": lambda: graphweld.load(floats / "model.onnx"),
        "4 bits, by ONNX Runtime": lambda: graphweld.load(theirs / "model.onnx"),
        "4 bits, by graphweld": lambda: graphweld.quantize(floats / "model.onnx", weight_bits=4),
        "8 bits, by graphweld": lambda: graphweld.quantize(floats / "model.onnx", weight_bits=8),
    }
    exact, rows = [], []
    with tempfile.TemporaryDirectory() as scratch:
        for name, make in files.items():
            setup = with_every_row(make(), Path(scratch) / f"{len(rows)}.onnx"), config, text, arguments.threads
            peer = predictions("onnxruntime", *setup)
            if not exact:
                peer = exact = list(peer)
            rows.append([name, *score(predictions("graphweld", *setup), exact, text), *score(peer, exact, text)])
    header = ["weights", "perplexity on graphweld", "divergence", "perplexity on ONNX Runtime", "divergence"]
    print(f"{markdown(header, rows)}\n\n{text.size:,} tokens, in windows of {WINDOW}")


if __name__ == "__main__":
    main()
