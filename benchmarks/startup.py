"""Time and peak memory from process start to first result, against ONNX Runtime. Linux only.

    python benchmarks/startup.py models/bert.onnx --shape input_ids=1x128

Each engine starts in a new process, in alternating rounds, with the model in the page cache.
"""

import argparse
import json
import os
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
graphweld.compile(model, threads=threads).run(feeds)
"""
ONNXRUNTIME = """
import onnxruntime
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = threads
session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
session.run(None, feeds)
"""


def start(run: str, model: Path, threads: int, feeds: Path, cache: Path) -> tuple[float, float]:
    """Return the seconds and the peak megabytes."""
    environment = os.environ | {"GRAPHWELD_CACHE": str(cache), "ORT_DISABLE_TELEMETRY": "1"}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package has its bytecode
    command = [sys.executable, "-c", CHILD.format(run=run), str(model), str(threads), str(feeds)]
    began = time.time()
    ended, kilobytes = subprocess.check_output(command, env=environment, text=True).split()
    return float(ended) - began, int(kilobytes) * 1024 / 1e6


def measure(model: Path, shapes: dict[str, tuple[int, ...]], threads: int, rounds: int) -> list[dict]:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        feeds, compiled = sample_feeds(graphweld.load(model), shapes, 0), folder / "model.gweld"
        np.savez(folder / "feeds.npz", **feeds)
        with graphweld.compile(model, threads=threads) as session:
            session.run(feeds)
            session.save(compiled)
        # The last item says whether the kernel cache lasts from one start to the next.
        entrants = {
            BASELINE: (ONNXRUNTIME, model, True),
            "compiled file": (GRAPHWELD, compiled, False),
            "ONNX file": (GRAPHWELD, model, True),
            "ONNX file, empty kernel cache": (GRAPHWELD, model, False),
        }
        results: dict[str, list[tuple[float, float]]] = {name: [] for name in entrants}
        for _ in range(rounds + 1):
            for name, (run, path, cached) in entrants.items():
                cache = folder / "cache" if cached else Path(tempfile.mkdtemp(dir=folder))
                results[name].append(start(run, path, threads, folder / "feeds.npz", cache))
    figures = {name: np.array(rows[1:]) for name, rows in results.items()}  # the first round fills the caches
    return [
        {
            "start": name,
            "seconds": statistics.median(rows[:, 0]),
            "time_ratio": statistics.median(rows[:, 0] / figures[BASELINE][:, 0]),
            "peak_mb": statistics.median(rows[:, 1]),
            "memory_ratio": statistics.median(rows[:, 1] / figures[BASELINE][:, 1]),
        }
        for name, rows in figures.items()
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("--shape", action="append", default=[], metavar="NAME=1x128")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    pairs = (text.rpartition("=") for text in arguments.shape)
    shapes = {name: tuple(map(int, sizes.split("x"))) for name, _, sizes in pairs}
    rows = measure(arguments.model, shapes, arguments.threads, arguments.rounds)
    cells = [
        [
            row["start"],
            f"{row['seconds']:.2f}",
            f"{row['time_ratio']:.2f}x",
            f"{row['peak_mb']:.0f}",
            f"{row['memory_ratio']:.2f}x",
        ]
        for row in rows
    ]
    table = format_table(["start", "seconds", "ratio", "peak MB", "ratio"], cells, "<>>>>")
    print(json.dumps(rows, indent=2) if arguments.json else table)


if __name__ == "__main__":
    main()
