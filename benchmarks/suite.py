"""Races graphweld against ONNX Runtime and OpenVINO, or against itself with one technique switched off.

python benchmarks/suite.py --json results.json --markdown table.md --chart chart.svg
python benchmarks/suite.py --quick minilm resnet50
python benchmarks/suite.py --ablate winograd,onednn resnet18 resnet50
python benchmarks/suite.py --busy 2 minilm-1x16 mobilenetv2
"""

import argparse
import contextlib
import json
import os
import platform
import re
import statistics
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from export_models import DEFAULT_FOLDER, model_path
from figures import ablation_table, chart, race_table
from workloads import WORKLOADS

import graphweld
from graphweld.cli.options import amount, names, positive
from graphweld.graph.prepare import prepare
from graphweld.kernels.peak import measure_peak
from graphweld.report.arithmetic import count_operations
from graphweld.report.race import Entrant, format_race, race

TOLERANCE = {"f32": 1e-4, "bf16": 1e-1}


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("chosen", nargs="*", metavar="WORKLOAD", help=f"a model, or any of {', '.join(WORKLOADS)} (default: all)")
    add("--models", type=Path, default=DEFAULT_FOLDER, metavar="DIR", help="missing models are exported here")
    add("--against", type=names, default=["onnxruntime", "openvino"], metavar="A,B", help="default: both peers")
    add("--ablate", type=names, metavar="A,B+C", help="race against graphweld without A, and without B and C")
    add("--disable", type=names, default=[], metavar="A,B", help="switch these off throughout")
    add("--threads", type=positive, default=2)
    add("--busy", type=positive, metavar="N", help="race beside N busy processes, and compare mean times")
    add("--precision", choices=list(TOLERANCE), default="f32")
    add("--seconds", type=amount, default=15.0, help="for each workload (default: 15)")
    add("--quick", action="store_const", const=2.0, dest="seconds", help="two seconds for each workload")
    add("--json", type=Path, metavar="FILE", help="store the results, after every workload")
    add("--resume", action="store_true", help="keep what --json's file holds, and run only the other workloads")
    add("--markdown", type=Path, metavar="FILE", help="write the table")
    add("--chart", type=Path, metavar="FILE", help="write an SVG chart")
    arguments = parser.parse_args(argv)
    for word in arguments.chosen:
        if not any(word in (name, workload.model) for name, workload in WORKLOADS.items()):
            parser.error(f"unknown workload {word}")
    if not arguments.against or not set(arguments.against) <= {"onnxruntime", "openvino"}:
        parser.error("--against takes onnxruntime, openvino or both")
    if arguments.resume and not arguments.json:
        parser.error("--resume needs --json")
    if (arguments.ablate or arguments.busy) and arguments.chart:
        parser.error("--ablate and --busy have no chart")
    return arguments


@contextlib.contextmanager
def busy_processes(count: int) -> Iterator[None]:
    """Each also ends by itself if this process is killed."""
    spin = f"import os\nwhile os.getppid() == {os.getpid()}: sum(range(100_000))"
    with contextlib.ExitStack() as stack:
        for _ in range(count):
            stack.callback(stack.enter_context(subprocess.Popen([sys.executable, "-c", spin])).kill)
        yield


def measure(name: str, arguments: argparse.Namespace) -> dict:
    workload = WORKLOADS[name]
    path = str(model_path(workload.model, arguments.models))
    model = graphweld.load(path)
    feeds = workload.feeds(model)
    settings = {"threads": arguments.threads, "precision": arguments.precision, "disable": arguments.disable}
    entrants = [Entrant("graphweld", "graphweld", path, settings)]
    for switches in arguments.ablate or ():
        disable = [*arguments.disable, *switches.split("+")]
        entrants.append(Entrant(f"without {switches}", "graphweld", path, settings | {"disable": disable}))
    if not arguments.ablate:
        entrants += [Entrant(peer, peer, path, settings) for peer in arguments.against]
    with busy_processes(arguments.busy or 0):
        engines = race(entrants, [feeds], arguments.seconds)
    print(f"\n{name}\n{format_race(engines)}", file=sys.stderr)

    prepare(sized := graphweld.load(path, shapes={name: array.shape for name, array in feeds.items()}))
    gigaflops = sum(map(count_operations, sized.graph)) / 1e9
    ours, *others = engines.values()
    for other in others if arguments.busy else ():  # a median would leave out the runs that lost their core
        other["ratio"] = other["mean_ms"] / ours["mean_ms"]
    # Measured beside each race, since the machine's speed drifts.
    peak = measure_peak(arguments.threads)
    differences = [other["max_relative_difference"] for other in others]
    return {
        "shape": workload.shape,
        "gigaflops": gigaflops,
        "peak_gigaflops_per_second": peak,
        "share_of_peak": gigaflops / (ours["p50_ms"] / 1e3) / peak,
        "ratio": min(other["ratio"] for other in others),
        "agrees": None not in differences and max(differences) <= TOLERANCE[arguments.precision],
        "engines": engines,
    }


def processor() -> str:
    description = Path("/proc/cpuinfo")
    match = re.search(r"model name\s*: (.+)", description.read_text()) if description.exists() else None
    return match[1] if match else platform.processor() or platform.machine()


def main(argv: list[str] | None = None) -> None:
    arguments = parse_arguments(argv)
    compared = "threads", "precision", "against", "ablate", "disable", "busy"
    setup = {name: getattr(arguments, name) for name in compared}
    results = {"version": 1, "processor": processor(), **setup, "workloads": {}}
    if arguments.resume and arguments.json.exists():
        results = json.loads(arguments.json.read_text())
        if any(results.get(name) != value for name, value in setup.items()):
            sys.exit(f"{arguments.json} was measured with other settings")
    measured = results["workloads"]
    for name, workload in WORKLOADS.items():
        if name in measured or (arguments.chosen and not {name, workload.model} & set(arguments.chosen)):
            continue
        measured[name] = measure(name, arguments)
        results["workloads"] = {name: measured[name] for name in WORKLOADS if name in measured}
        results["geometric_mean"] = statistics.geometric_mean(result["ratio"] for result in measured.values())
        if arguments.json:
            arguments.json.write_text(json.dumps(results, indent=2) + "\n")

    table = ablation_table(results) if arguments.ablate else race_table(results)
    print(f"\n{table}")
    if arguments.markdown:
        arguments.markdown.write_text(table + "\n")
    if arguments.chart:
        arguments.chart.write_text(chart(results))
    if wrong := [name for name, result in measured.items() if not result["agrees"]]:
        sys.exit(f"outputs differ by more than {TOLERANCE[arguments.precision]:g}: {', '.join(wrong)}")


if __name__ == "__main__":
    try:
        main()
    except graphweld.GraphweldError as error:
        sys.exit(str(error))
