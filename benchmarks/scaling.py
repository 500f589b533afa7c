"""Simulates plans on more threads than this machine has. simulation.py says what that can and cannot show.

python benchmarks/scaling.py
python benchmarks/scaling.py bert-1x384 --threads 16 --kernels
"""

import argparse
import collections
import functools
from collections.abc import Callable
from pathlib import Path

import numpy as np
from export_decoders import decoder_folder
from export_models import DEFAULT_FOLDER, model_path
from figures import markdown
from simulation import Recording, measure_barrier, record, replay
from workloads import IMAGE, WORKLOADS, Workload

import graphweld
from graphweld.cli.options import amount, names, positive

MODELS = WORKLOADS | {"resnet50-8": Workload("resnet50", (8, *IMAGE[1:]))}
PROMPTS = {"prompt-128": 128, "prompt-1024": 1024}
DEFAULT = ["bert-1x384", "resnet50-8", "prompt-1024"]


def open_run(name: str, folder: Path, threads: int) -> Callable[[], object]:
    """oneDNN divides its work itself, so it is left out."""
    open_session = functools.partial(graphweld.compile, threads=threads, disable=["onednn"])
    if name in PROMPTS:
        session = open_session(decoder_folder("smollm", "int4", folder, None) / "model.onnx")
        prompt = np.random.default_rng(0).integers(10, 250, (1, PROMPTS[name]))
        return lambda: session.stream().run({"input_ids": prompt})
    path = model_path(MODELS[name].model, folder)
    return functools.partial(open_session(path).run, MODELS[name].feeds(graphweld.load(path)))


def simulate(name: str, arguments: argparse.Namespace) -> dict[int, collections.Counter[str]]:
    """Seconds by threads and kernel. The plans take turns, since the machine's speed drifts."""
    runs = {threads: open_run(name, arguments.models, threads) for threads in (1, *arguments.threads)}
    recordings: dict[int, Recording] = {}
    for run in runs.values():  # plans, and touches the memory
        run()
    for _ in range(arguments.rounds):
        for threads, run in runs.items():
            latest = record(run, threads)
            recordings.setdefault(threads, latest).keep_fastest(latest)
    seconds = {threads: collections.Counter(Python=recording.python) for threads, recording in recordings.items()}
    for threads, recording in recordings.items():
        for stage in recording.stages:
            seconds[threads][stage.kernel] += replay(stage, arguments.barrier / 1e6)
    return seconds


def row(title: str, seconds: dict[int, float]) -> list[str]:
    alone = seconds[1]
    cells = [f"{time * 1e3:.2f} ({alone / threads / time if time else 1:.0%})" for threads, time in seconds.items()]
    return [title, f"{alone * 1e3:.2f}", *cells[1:]]


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("chosen", nargs="*", default=DEFAULT, metavar="WORKLOAD", help=f"any of {', '.join(MODELS | PROMPTS)}")
    add("--models", type=Path, default=DEFAULT_FOLDER, metavar="DIR", help="missing models are exported here")
    add("--threads", type=lambda text: [*map(positive, names(text))], default=[8, 16, 64], metavar="N,M")
    add("--rounds", type=positive, default=3, help="each task counts with its fastest (default: 3)")
    add("--barrier", type=amount, metavar="MICROSECONDS", help="for each worker (default: measured on two threads)")
    add("--kernels", action="store_true", help="add a row for each kernel")
    arguments = parser.parse_args(argv)
    if unknown := set(arguments.chosen).difference(MODELS, PROMPTS):
        parser.error(f"unknown workload {', '.join(sorted(unknown))}")
    if arguments.barrier is None:
        arguments.barrier = measure_barrier() * 1e6
    rows = []
    for name in arguments.chosen:
        seconds = simulate(name, arguments)
        rows.append(row(name, {threads: times.total() for threads, times in seconds.items()}))
        for kernel, _ in seconds[max(seconds)].most_common() if arguments.kernels else ():
            rows.append(row(f"- {kernel}", {threads: times[kernel] for threads, times in seconds.items()}))
    print(f"Milliseconds (parallel efficiency), with a barrier of {arguments.barrier:.2f} microseconds a worker\n")
    print(markdown(["workload", "1 thread", *(f"{threads}, simulated" for threads in seconds if threads > 1)], rows))


if __name__ == "__main__":
    main()
