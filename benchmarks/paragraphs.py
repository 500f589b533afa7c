"""MiniLM on 100 real paragraphs, one at a time, so that the length changes from call to call.

It races the peers, and compares the first pass after `compile`, with an empty kernel cache, with the second.
"""

import argparse
import os
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from export_models import DEFAULT_FOLDER, MINILM, model_path

import graphweld
from graphweld.cli.options import amount, names, positive
from graphweld.formats.hub import fetch
from graphweld.report.race import Entrant, format_race, race


def paragraphs(count: int) -> list[str]:
    """Prose from the Python language reference, which comes with Python."""
    blocks = [block for _, text in sorted(topics.items()) for block in text.split("\n\n")]
    prose = list(dict.fromkeys(" ".join(block.split()) for block in blocks if block[:1].isupper()))
    prose = [text for text in prose if text.endswith(".")]
    return [prose[index] for index in np.random.default_rng(0).choice(len(prose), count, replace=False)]


def tokenize(texts: list[str]) -> list[dict[str, np.ndarray]]:
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(fetch(f"hf:{MINILM}/tokenizer.json").path)
    tokenizer.no_padding()
    tokenizer.enable_truncation(128)
    rows = [np.array([tokenizer.encode(text).ids], np.int64) for text in texts]
    return [{"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids} for ids in rows]


def first_two_passes(path: str, threads: int, feeds: list[dict]) -> list[float]:
    with tempfile.TemporaryDirectory() as cache:
        os.environ["GRAPHWELD_CACHE"] = cache
        session = graphweld.compile(path, threads=threads, cache=False)
        marks = [time.perf_counter()]
        for _ in range(2):
            for inputs in feeds:
                session.run(inputs)
            marks.append(time.perf_counter())
    return np.diff(marks).tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", type=Path, default=DEFAULT_FOLDER, metavar="DIR")
    parser.add_argument("--against", type=names, default=["onnxruntime", "openvino"], metavar="A,B")
    parser.add_argument("--threads", type=positive, default=2)
    parser.add_argument("--seconds", type=amount, default=20.0)
    parser.add_argument("--starts", type=positive, default=3, help="fresh processes in which to time the first pass")
    arguments = parser.parse_args()
    path = str(model_path("minilm", arguments.models))
    feeds = tokenize(paragraphs(100))
    lengths = [inputs["input_ids"].size for inputs in feeds]
    print(f"100 paragraphs of {min(lengths)} to {max(lengths)} tokens, in {len(set(lengths))} different lengths")

    entrants = [Entrant(name, name, path, {"threads": arguments.threads}) for name in ("graphweld", *arguments.against)]
    print(format_race(race(entrants, feeds, arguments.seconds)))

    ratios = []
    for _ in range(arguments.starts):
        with ProcessPoolExecutor(1, get_context("spawn")) as fresh:
            first, second = fresh.submit(first_two_passes, path, arguments.threads, feeds).result()
        print(f"first pass {first * 1e3:.0f} ms, second {second * 1e3:.0f} ms")
        ratios.append(first / second)
    print(f"With an empty kernel cache, the first pass takes {statistics.median(ratios):.2f}x the second.")


if __name__ == "__main__":
    main()
