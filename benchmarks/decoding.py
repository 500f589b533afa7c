"""Races graphweld at decoding against llama.cpp, ONNX Runtime GenAI and ONNX Runtime's plain loop.

python benchmarks/decoding.py --llama-cpp DIR --markdown table.md
python benchmarks/decoding.py int4-stream --contexts 128 --rounds 3
python benchmarks/decoding.py int4-stream fp32-stream --model llama-1b

Each engine has a process of its own, and they take turns. A turn is a prompt and some tokens after it. The turns'
lengths lie side by side around the context, so that none comes twice. A ratio is the median of the rounds' ratios.
"""

import argparse
import contextlib
import json
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import NamedTuple

import decoding_engines as engines
import numpy as np
from export_decoders import DECODERS, SEEDED, decoder_folder
from export_models import DEFAULT_FOLDER
from figures import markdown

_SPIN = 0.1  # seconds for the last engine's threads to go to sleep
TOLERANCE = 1e-3  # of float32 logits


class Row(NamedTuple):
    precision: str
    entry: str
    peer: str
    cache: str = "float32"


ROWS = {
    "int4-half": Row("int4", 'stream(cache="float16")', "llama.cpp", "float16"),
    "int4-stream": Row("int4", "stream()", "GenAI"),
    "fp32-stream": Row("fp32", "stream()", "GenAI"),
    "int4-loop": Row("int4", "plain loop", "ONNX Runtime"),
    "fp32-loop": Row("fp32", "plain loop", "ONNX Runtime"),
}


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    from graphweld.cli.options import positive

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("rows", nargs="*", metavar="ROW", help=f"any of {', '.join(ROWS)} (default: all that can run)")
    add("--model", choices=DECODERS, default="smollm")
    add("--models", type=Path, default=DEFAULT_FOLDER, metavar="DIR", help="missing models are exported here")
    add("--llama-cpp", type=Path, metavar="DIR", help="llama.cpp's source, built for this CPU in DIR/build")
    add("--contexts", type=lambda text: [*map(positive, text.split(","))], default=[128, 1024], metavar="A,B")
    add("--rounds", type=positive, default=5, help="default: 5")
    add("--tokens", type=positive, default=16, help="in each turn (default: 16)")
    add("--threads", type=positive, default=2)
    add("--json", type=Path, metavar="FILE", help="store the results, after every row")
    add("--markdown", type=Path, metavar="FILE", help="write the table")
    arguments = parser.parse_args(argv)
    has_gguf = arguments.llama_cpp is not None and arguments.model not in SEEDED
    if unknown := set(arguments.rows) - set(ROWS):
        parser.error(f"unknown row {min(unknown)}")
    if "int4-half" in arguments.rows and not has_gguf:
        parser.error("int4-half needs --llama-cpp, and a published model")
    arguments.rows = arguments.rows or [name for name, row in ROWS.items() if has_gguf or row.peer != "llama.cpp"]
    return arguments


def entrants(row: Row, llama_cpp: Path | None) -> list[Callable]:
    if row.peer == "ONNX Runtime":
        return [partial(engines.PlainLoop, library=library) for library in ("graphweld", "onnxruntime")]
    peer = engines.GenAI if row.peer == "GenAI" else partial(engines.LlamaCpp, llama_cpp=llama_cpp)
    return [partial(engines.Stream, cache=row.cache), peer]


def prompt_lengths(context: int, rounds: int, tokens: int) -> list[int]:
    """Of a turn that warms up, and then of each round."""
    first = max(2, context - (1 + rounds // 2) * tokens)
    return [first + turn * tokens for turn in range(1 + rounds)]


def race(row: Row, folder: Path, lengths: list[int], arguments: argparse.Namespace) -> dict:
    turns: list[list[engines.Turn]] = [[], []]
    with contextlib.ExitStack() as stack:
        lanes = [stack.enter_context(ProcessPoolExecutor(1, get_context("spawn"))) for _ in turns]
        for lane, make in zip(lanes, entrants(row, arguments.llama_cpp), strict=True):
            lane.submit(engines.start, make, folder, arguments.threads).result()
        for number, length in enumerate(lengths):
            prompt = np.random.default_rng(number).integers(10, 250, length)
            for side in (0, 1) if number % 2 else (1, 0):
                time.sleep(_SPIN)
                turns[side].append(lanes[side].submit(engines.take_turn, prompt, arguments.tokens).result())
        ours, theirs = (lane.submit(engines.facts).result() for lane in lanes)
    pairs = list(zip(*turns, strict=True))[1:]
    result = {"graphweld": ours, "peer": theirs}
    for phase in "token", "prompt":
        seconds = np.array([[getattr(turn, phase) for turn in pair] for pair in pairs])
        ours[f"{phase}_ms"], theirs[f"{phase}_ms"] = (1e3 * np.median(seconds, 0)).tolist()
        result[f"{phase}_ratio"] = float(np.median(seconds[:, 1] / seconds[:, 0]))
    gaps = [np.abs(our.logits - their.logits).max() for our, their in pairs if their.logits is not None]
    return result | {"logit_difference": float(np.max(gaps)) if gaps else None}


def measure(name: str, context: int, arguments: argparse.Namespace) -> dict:
    from bandwidth import measure_bandwidth, token_bytes  # here, since the engines' processes import this file too

    row, lengths = ROWS[name], prompt_lengths(context, arguments.rounds, arguments.tokens)
    llama_cpp = arguments.llama_cpp if row.peer == "llama.cpp" else None
    folder = decoder_folder(arguments.model, row.precision, arguments.models, llama_cpp)
    result = {"row": name, "context": context} | race(row, folder, lengths, arguments)
    # Measured beside each race, since the machine's speed drifts.
    bandwidth, needed = measure_bandwidth(arguments.threads), token_bytes(folder, context, row.cache)
    share = needed / (result["graphweld"]["token_ms"] / 1e3) / bandwidth
    return result | {"bytes_per_second": bandwidth, "bytes_per_token": needed, "share_of_bandwidth": share}


def table(results: list[dict]) -> str:
    def both(result: dict, figure: str, digits: int) -> str:
        figures = (result[side][figure] for side in ("graphweld", "peer"))
        return " / ".join("-" if value is None else f"{value:,.{digits}f}" for value in figures)

    header = ["model and entry", "peer", "context", "token ms", "token", "prompt ms", "prompt"]
    header += ["share of bandwidth", "peak MiB", "logits differ by"]
    rows = [
        [
            f"{ROWS[result['row']].precision}, {ROWS[result['row']].entry}",
            ROWS[result["row"]].peer,
            f"{result['context']:,}",
            both(result, "token_ms", 1),
            f"{result['token_ratio']:.2f}x",
            both(result, "prompt_ms", 0),
            f"{result['prompt_ratio']:.2f}x",
            f"{result['share_of_bandwidth']:.0%}",
            both(result, "peak_mebibytes", 0),
            "-" if result["logit_difference"] is None else f"{result['logit_difference']:.0e}",
        ]
        for result in results
    ]
    bandwidth = statistics.median(result["bytes_per_second"] for result in results) / 1e9
    return f"{markdown(header, rows)}\n\nPairs are graphweld / the peer. Memory reads at {bandwidth:.1f} GB/s."


def main(argv: list[str] | None = None) -> None:
    from suite import processor

    arguments, results = parse_arguments(argv), []
    setup = {"version": 1, "processor": processor(), "model": arguments.model, "threads": arguments.threads}
    for name in arguments.rows:
        for context in arguments.contexts:
            results.append(result := measure(name, context, arguments))
            ratios = f"a token {result['token_ratio']:.2f}x, the prompt {result['prompt_ratio']:.2f}x"
            print(f"{name} at {context}: {ratios}", result["graphweld"]["tiers"] or "", file=sys.stderr)
            if arguments.json:
                arguments.json.write_text(json.dumps(setup | {"results": results}, indent=2) + "\n")
    print(table(results))
    if arguments.markdown:
        arguments.markdown.write_text(table(results) + "\n")
    exact = [result for result in results if ROWS[result["row"]].precision == "fp32"]
    if wrong := {result["row"] for result in exact if not result["logit_difference"] <= TOLERANCE}:
        sys.exit(f"logits differ by more than {TOLERANCE:g}: {', '.join(sorted(wrong))}")


if __name__ == "__main__":
    main()
