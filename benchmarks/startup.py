"""Time and peak memory from process start to first result, against ONNX Runtime. Linux only.

    python benchmarks/startup.py models/bert.onnx --shape input_ids=1x128

Each engine starts in a new process, in alternating rounds, with the model in the page cache. A first start has an empty
cache folder, and a later one has what the first left there.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import graphweld
from graphweld.report.samples import sample_feeds
from graphweld.report.table import format_table

BASELINE = "onnxruntime"

# A child's ru_maxrss starts from its parent's, so it reads its own high-water mark instead.
CHILD = """
import sys, time
import numpy as np
model, threads, feeds = sys.argv[1], int(sys.argv[2]), dict(np.load(sys.argv[3]))
{run}
print(time.time(), open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""
GRAPHWELD = """
import graphweld
session = graphweld.compile(model, threads=threads)
session.run(feeds)
"""
DROP_IN = """
import {library} as onnxruntime
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = threads
session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
session.run(None, feeds)
"""
COLUMNS = {
    "seconds": "{:.2f}",
    "time_ratio": "{:.2f}x",
    "exit_seconds": "{:.2f}",
    "peak_mb": "{:.0f}",
    "memory_ratio": "{:.2f}x",
}


def start(run: str, model: Path, threads: int, feeds: Path, cache: Path) -> tuple[float, float, float]:
    """Return the seconds to the result, the peak megabytes until then, and the seconds from there to the exit."""
    environment = os.environ | {"GRAPHWELD_CACHE": str(cache), "ORT_DISABLE_TELEMETRY": "1"}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package has its bytecode
    command = [sys.executable, "-c", CHILD.format(run=run), str(model), str(threads), str(feeds)]
    began = time.time()
    ended, kilobytes = subprocess.check_output(command, env=environment, text=True).split()
    return float(ended) - began, int(kilobytes) * 1024 / 1e6, time.time() - float(ended)


def measure(model: Path, feeds: dict[str, np.ndarray], threads: int, rounds: int) -> list[dict]:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        compiled, cache = folder / "model.gweld", folder / "cache"
        np.savez(folder / "feeds.npz", **feeds)
        start(GRAPHWELD + f"session.save({str(compiled)!r})", model, threads, folder / "feeds.npz", cache)
        # The last item says whether the cache is emptied first.
        entrants = {
            BASELINE: (DROP_IN.format(library=BASELINE), model, False),
            "compiled file": (GRAPHWELD, compiled, True),
            "compile, first start": (GRAPHWELD, model, True),
            "compile, later start": (GRAPHWELD, model, False),
            "InferenceSession, first start": (DROP_IN.format(library="graphweld"), model, True),
            "InferenceSession, later start": (DROP_IN.format(library="graphweld"), model, False),
        }
        results: dict[str, list[tuple[float, float, float]]] = {name: [] for name in entrants}
        for _ in range(rounds):
            for name, (run, path, is_first) in entrants.items():
                if is_first:
                    shutil.rmtree(cache, ignore_errors=True)
                results[name].append(start(run, path, threads, folder / "feeds.npz", cache))
    figures = {name: np.array(rows) for name, rows in results.items()}
    return [
        {
            "start": name,
            "seconds": statistics.median(rows[:, 0]),
            "time_ratio": statistics.median(rows[:, 0] / figures[BASELINE][:, 0]),
            "exit_seconds": statistics.median(rows[:, 2]),
            "peak_mb": statistics.median(rows[:, 1]),
            "memory_ratio": statistics.median(rows[:, 1] / figures[BASELINE][:, 1]),
        }
        for name, rows in figures.items()
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("--shape", action="append", default=[], metavar="NAME=1x128")
    parser.add_argument("--input", type=Path, metavar="FILE.npz", help="for a model that seeded data does not suit")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    pairs = (text.rpartition("=") for text in arguments.shape)
    shapes = {name: tuple(map(int, sizes.split("x"))) for name, _, sizes in pairs}
    feeds = (
        dict(np.load(arguments.input)) if arguments.input else sample_feeds(graphweld.load(arguments.model), shapes, 0)
    )
    rows = measure(arguments.model, feeds, arguments.threads, arguments.rounds)
    cells = [[row["start"], *(form.format(row[key]) for key, form in COLUMNS.items())] for row in rows]
    table = format_table(["start", "seconds", "ratio", "exit", "peak MB", "ratio"], cells, "<>>>>>")
    print(json.dumps(rows, indent=2) if arguments.json else table)


if __name__ == "__main__":
    main()
