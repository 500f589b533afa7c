"""Races the peers on detection, speech, text and vision models beyond those of the suite.

pip install -e '.[bench]'
python benchmarks/real_models.py [NAME ...]
"""

import argparse
import statistics
import subprocess
import sys
import time
from pathlib import Path

import export_real_models
import numpy as np
from export_models import DEFAULT_FOLDER

import graphweld
from graphweld.cli.options import amount, names, positive
from graphweld.report.race import Entrant, format_race, race
from graphweld.report.race.engines import ENGINES

DEFAULT = ["detr-traced", "wav2vec2-traced", "piper", "gpt2-cache-traced"]
CACHE_LENGTHS = range(64, 128)


def step(feeds: dict[str, np.ndarray], length: int) -> dict[str, np.ndarray]:
    """A decoder's inputs for one new token after `length` others."""
    cache = {
        name: np.resize(past, (*past.shape[:2], length, past.shape[3]))
        for name, past in feeds.items()
        if past.ndim == 4
    }
    mask, position = np.ones((1, length + 1), np.int64), np.array([[length]])
    return feeds | {"input_ids": feeds["input_ids"][:, :1], "attention_mask": mask, "position_ids": position, **cache}


def first_passes(engines: list[str], path: Path, threads: int, steps: list[dict]) -> None:
    """A race repeats its shapes. Here each step has a shape that the engine has not met, as in a first generation."""
    for engine in engines:
        run, seconds = ENGINES[engine](str(path), {"threads": threads}, steps).run, []
        for feeds in steps[1:]:
            began = time.perf_counter()
            run(feeds)
            seconds.append(time.perf_counter() - began)
        print(f"{engine}: {statistics.median(seconds) * 1e3:.2f} ms for a token at a new length")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    known = ", ".join(export_real_models.NAMES)
    parser.add_argument("names", nargs="*", default=DEFAULT, metavar="NAME", help=f"{known}, or NAME-traced")
    parser.add_argument("--models", type=Path, default=DEFAULT_FOLDER, metavar="DIR")
    parser.add_argument("--against", type=names, default=["onnxruntime", "openvino"], metavar="A,B")
    parser.add_argument("--threads", type=positive, default=2)
    parser.add_argument("--seconds", type=amount, default=10.0)
    arguments = parser.parse_args()
    engines = ["graphweld", *arguments.against]
    for name in arguments.names:
        path = arguments.models / f"{name}.onnx"
        if not path.exists() and subprocess.call([sys.executable, export_real_models.__file__, arguments.models, name]):
            sys.exit(f"cannot export {name}")
        feeds = [dict(np.load(path.with_suffix(".npz")))]
        is_decoder = "past_0" in feeds[0]
        if is_decoder:
            feeds = [step(feeds[0], length) for length in CACHE_LENGTHS]
        entrants = [Entrant(engine, engine, str(path), {"threads": arguments.threads}) for engine in engines]
        try:
            results = race(entrants, feeds[::16], arguments.seconds)
        except graphweld.GraphweldError as error:  # a peer may not support the model
            print(f"\n{name}: {error}")
            continue
        print(f"\n{name}: {len(feeds[::16])} input(s) a run, steps by tier {results['graphweld']['tiers']}")
        print(format_race(results), flush=True)
        if is_decoder:
            first_passes(engines, path, arguments.threads, feeds)


if __name__ == "__main__":
    main()
