"""Speed and loss of int8 against OpenVINO with NNCF, and of bf16 against OpenVINO's bf16.

Both tools calibrate on the same 32 samples, with their defaults. Loss is 1 - cosine against f32 on 32 others, of the
logits or of the output averaged over real tokens. Images are crops of the photographs in --photos.
"""

import argparse
import json
import statistics
import sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
from export_models import DEFAULT_FOLDER, MINILM, model_path
from paragraphs import paragraphs

import graphweld
from graphweld.cli.options import amount, names, positive
from graphweld.formats.hub import fetch
from graphweld.report.race import Entrant, race
from graphweld.report.race.engines import ENGINES
from graphweld.report.table import format_table

MODELS = ("resnet50", "minilm", "bert")
SAMPLES = 32
TOKENS = 128
IMAGENET_MEAN, IMAGENET_DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def crops(folder: Path | None, count: int) -> list[dict[str, np.ndarray]]:
    from PIL import Image

    files = sorted(path for path in folder.iterdir() if path.suffix in (".jpg", ".png")) if folder else []
    if not files:
        sys.exit("resnet50 needs --photos, a folder of .jpg or .png files")
    photos, random, samples = [Image.open(path).convert("RGB") for path in files], np.random.default_rng(0), []
    for index in range(count):
        photo = photos[index % len(photos)]
        side = int(min(photo.size) * random.uniform(0.5, 1))
        left, top = (random.integers(size - side + 1) for size in photo.size)
        pixels = np.asarray(photo.crop((left, top, left + side, top + side)).resize((224, 224))) / 255
        pixels = ((pixels - IMAGENET_MEAN) / IMAGENET_DEVIATION).transpose(2, 0, 1)
        samples.append({"pixel_values": np.ascontiguousarray(pixels[None], np.float32)})
    return samples


def texts(count: int, with_types: bool) -> list[dict[str, np.ndarray]]:
    """Three paragraphs at a time, cut or padded to one length. MiniLM has BERT's vocabulary."""
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(fetch(f"hf:{MINILM}/tokenizer.json").path)
    tokenizer.enable_truncation(TOKENS)
    tokenizer.enable_padding(length=TOKENS)
    prose, samples = paragraphs(3 * count), []
    for start in range(0, len(prose), 3):
        encoded = tokenizer.encode(" ".join(prose[start : start + 3]))
        samples.append({"input_ids": np.array([encoded.ids]), "attention_mask": np.array([encoded.attention_mask])})
        if with_types:
            samples[-1]["token_type_ids"] = np.array([encoded.type_ids])
    return samples


def quantize_with_nncf(source: Path, samples: list[dict], target: Path) -> None:
    sys.modules["openvino_telemetry"] = None
    import nncf
    import openvino

    model = openvino.Core().read_model(source)
    model.reshape({name: list(array.shape) for name, array in samples[0].items()})
    model_type = nncf.ModelType.TRANSFORMER if "input_ids" in samples[0] else None
    quantized = nncf.quantize(model, nncf.Dataset(samples), subset_size=len(samples), model_type=model_type)
    openvino.save_model(quantized, target, compress_to_fp16=False)


def quantize_with_graphweld(source: Path, samples: list[dict], target: Path) -> None:
    graphweld.save(graphweld.quantize(source, samples), target)


def embed(entrant: Entrant, samples: list[dict]) -> np.ndarray:
    """A vector for each sample: the logits, or the mean over real tokens."""
    engine, vectors = ENGINES[entrant.engine](entrant.model, dict(entrant.settings), samples), []
    for feeds in samples:
        output = next(iter(engine.named(engine.run(feeds)).values())).astype(np.float64)
        vectors.append(output[feeds["attention_mask"] > 0].mean(axis=0) if output.ndim == 3 else output.ravel())
    return np.array(vectors)


def loss(expected: np.ndarray, actual: np.ndarray) -> float:
    norms = np.linalg.norm(expected, axis=1) * np.linalg.norm(actual, axis=1)
    return float(np.mean(1 - (expected * actual).sum(axis=1) / norms))


def apart(function, *arguments):
    """Call it in a process of its own, so that no thread pool is left to disturb the race."""
    with ProcessPoolExecutor(1, get_context("spawn")) as fresh:
        return fresh.submit(function, *arguments).result()


def entrants_for(name: str, precision: str, calibration: list[dict], arguments: argparse.Namespace) -> list[Entrant]:
    source, threads = model_path(name, arguments.models), {"threads": arguments.threads}
    if precision == "bf16":
        return [Entrant(each, each, str(source), threads | {"precision": "bf16"}) for each in ("graphweld", "openvino")]
    ours, theirs = arguments.cache / f"{name}-graphweld.onnx", arguments.cache / f"{name}-nncf.xml"
    for target, quantize in ((ours, quantize_with_graphweld), (theirs, quantize_with_nncf)):
        if not target.exists():
            apart(quantize, source, calibration, target)
    # OpenVINO may run what is not quantized in either precision, and it gets the credit for the faster.
    peers = [
        Entrant(f"nncf+{rest}", "openvino", str(theirs), threads | {"precision": rest}) for rest in ("f32", "bf16")
    ]
    return [Entrant("graphweld", "graphweld", str(ours), threads), *peers]


def measure(name: str, precision: str, arguments: argparse.Namespace) -> dict:
    samples = crops(arguments.photos, 2 * SAMPLES) if name == "resnet50" else texts(2 * SAMPLES, name == "minilm")
    calibration, others = samples[:SAMPLES], samples[SAMPLES:]
    entrants = entrants_for(name, precision, calibration, arguments)
    results = {entrant.name: {} for entrant in entrants}
    if "speed" in arguments.measure:
        # A sample with no padding, so that nobody can skip any of it.
        longest = max(others, key=lambda feeds: np.sum(feeds.get("attention_mask", 0)))
        results = race(entrants, [longest], arguments.seconds)
    if "loss" in arguments.measure:
        exact = Entrant("f32", "onnxruntime", str(model_path(name, arguments.models)), {"threads": arguments.threads})
        expected = apart(embed, exact, others)
        for entrant in entrants:
            results[entrant.name]["loss"] = loss(expected, apart(embed, entrant, others))
    return results


def summarize(name: str, precision: str, results: dict) -> list[str]:
    ours, *peers = results.values()
    fastest = min(peers, key=lambda peer: peer.get("ratio", 0))
    row = [name, precision, "", "", "", "", ""]
    if "ratio" in fastest:
        row[2:5] = f"{ours['p50_ms']:.2f}", f"{fastest['p50_ms']:.2f}", f"{fastest['ratio']:.2f}x"
    if "loss" in ours:
        row[5:] = f"{ours['loss']:.2e}", f"{min(peer['loss'] for peer in peers):.2e}"
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="MODEL", help=f"default: {' '.join(MODELS)}")
    parser.add_argument("--models", type=Path, default=DEFAULT_FOLDER, metavar="DIR")
    parser.add_argument("--photos", type=Path, metavar="DIR")
    parser.add_argument("--cache", type=Path, metavar="DIR", help="keeps the quantized models (default: --models)")
    parser.add_argument("--precision", type=names, default=["int8", "bf16"], metavar="int8,bf16")
    parser.add_argument("--measure", type=names, default=["speed", "loss"], metavar="speed,loss")
    parser.add_argument("--threads", type=positive, default=2)
    parser.add_argument("--seconds", type=amount, default=10.0, help="for each race")
    parser.add_argument("--json", type=Path, metavar="FILE")
    arguments = parser.parse_args()
    if unknown := {*arguments.names, *arguments.precision, *arguments.measure} - {
        *MODELS,
        "int8",
        "bf16",
        "speed",
        "loss",
    }:
        parser.error(f"unknown: {', '.join(sorted(unknown))}")
    arguments.cache = arguments.cache or arguments.models
    arguments.cache.mkdir(parents=True, exist_ok=True)

    results = {
        precision: {name: measure(name, precision, arguments) for name in arguments.names or MODELS}
        for precision in arguments.precision
    }
    rows = [
        summarize(name, precision, each) for precision, by_name in results.items() for name, each in by_name.items()
    ]
    header = ["model", "precision", "graphweld ms", "OpenVINO ms", "speed-up", "graphweld loss", "OpenVINO loss"]
    print(format_table(header, rows, "<<>>>>>"))
    for precision in results if "speed" in arguments.measure else ():
        ratios = [float(row[4].removesuffix("x")) for row in rows if row[1] == precision]
        print(f"{precision}: geometric mean {statistics.geometric_mean(ratios):.2f}x")
    if arguments.json:
        arguments.json.write_text(json.dumps(results, indent=2) + "\n")


if __name__ == "__main__":
    main()
