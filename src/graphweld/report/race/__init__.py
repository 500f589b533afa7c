"""Races engines fairly on a noisy machine.

Each has a process of its own. They take turns in short rounds, and the verdict is the median of the rounds' ratios,
since load from outside changes more slowly than the rounds do.
"""

import contextlib
import importlib.util
import math
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from graphweld.errors import GraphweldError
from graphweld.formats.arrays import read_arrays, write_arrays
from graphweld.report.difference import difference, finite_or_none
from graphweld.report.race.process import Process
from graphweld.report.table import format_table

_TURN = 0.1  # seconds
_FEWEST_ROUNDS = 3

Comparison = Callable[[Mapping[str, np.ndarray], Mapping[str, np.ndarray]], dict[str, float]]


@dataclass(frozen=True)
class Entrant:
    """`settings` are keywords for `graphweld.compile`. Other engines read `threads`, `precision` and `outputs`."""

    name: str
    engine: str
    model: str
    settings: Mapping[str, Any]
    environment: Mapping[str, str] = field(default_factory=dict)
    imports: Sequence[str] = ()


def check_installed(engines: Sequence[str]) -> None:
    for engine in engines:
        if importlib.util.find_spec(engine) is None:
            raise GraphweldError(f"{engine} is not installed; add it with `pip install {engine}`")


def race(
    entrants: Sequence[Entrant],
    feeds: Sequence[Mapping[str, Any]],
    seconds: float,
    rounds: int | None = None,
    deadline: float | None = None,
    compare: Comparison | None = None,
) -> dict[str, dict[str, Any]]:
    """Each entrant's figures by name, after `rounds` rounds or about `seconds`. One run is a pass over all `feeds`.

    The first entrant is the yardstick: a `ratio` above 1 means that it is the faster of the two. `compare` gets its
    outputs and another's, and gives the errors to report. Past a `deadline`, the race ends with `TimeoutError`.
    """
    check_installed([entrant.engine for entrant in entrants])
    with tempfile.TemporaryDirectory(prefix="graphweld-race-") as folder, contextlib.ExitStack() as stack:
        inputs = [f"{folder}/input-{number}.npz" for number in range(len(feeds))]
        outputs = [[f"{path}.{lane}.npz" for path in inputs] for lane in range(len(entrants))]
        for path, arrays in zip(inputs, feeds, strict=True):
            write_arrays(path, arrays)
        processes, facts = [], []
        tuning = any(entrant.settings.get("tune") for entrant in entrants)
        for entrant, paths in zip(entrants, outputs, strict=True):
            process = stack.enter_context(contextlib.closing(Process(entrant.name, entrant.environment, deadline)))
            process.send(
                engine=entrant.engine,
                model=entrant.model,
                settings=dict(entrant.settings),
                imports=entrant.imports,
                feeds=inputs,
                outputs=paths,
            )
            processes.append(process)
            if tuning:  # it measures as it starts, so start them one at a time
                facts.append(process.receive())
        facts = facts or [process.receive() for process in processes]
        times = _take_turns(processes, seconds, rounds)
        results = {entrant.name: facts[lane] | _latency(times[lane]) for lane, entrant in enumerate(entrants)}
        for lane, entrant in enumerate(entrants[1:], 1):
            results[entrant.name] |= _ratio(times[lane], times[0])
            results[entrant.name] |= _worst(compare or _disagreement, outputs[0], outputs[lane])
    return results


def _take_turns(processes: Sequence[Process], seconds: float, rounds: int | None) -> list[list[list[float]]]:
    """Seconds by entrant, round and run."""

    def take_turn(lane: int, length: float) -> list[float]:
        processes[lane].send(seconds=length)
        return list(processes[lane].receive())

    lanes = list(range(len(processes)))
    turn = min(_TURN, seconds / _FEWEST_ROUNDS / len(lanes))
    warm_up = [take_turn(lane, turn) for lane in lanes]
    if rounds is None:
        rounds = max(_FEWEST_ROUNDS, math.ceil(seconds / sum(sum(times) + times[-1] for times in warm_up)))
    times: list[list[list[float]]] = [[] for _ in lanes]
    for _ in range(rounds):
        for lane in lanes:
            times[lane].append(take_turn(lane, turn))
        lanes = [*lanes[1:], lanes[0]]  # nobody always goes first
    return times


def _latency(rounds: list[list[float]]) -> dict[str, Any]:
    milliseconds = np.concatenate(rounds) * 1e3
    marks = {"min_ms": 0, "p50_ms": 50, "p90_ms": 90, "p99_ms": 99}
    return {"rounds": len(rounds), "runs": len(milliseconds), "mean_ms": float(milliseconds.mean())} | {
        name: float(np.percentile(milliseconds, mark)) for name, mark in marks.items()
    }


def _ratio(theirs: list[list[float]], ours: list[list[float]]) -> dict[str, Any]:
    ratios = [np.median(their) / np.median(our) for their, our in zip(theirs, ours, strict=True)]
    low, middle, high = np.percentile(ratios, [25, 50, 75]).tolist()
    return {"ratio": middle, "ratio_quartiles": [low, high]}


def _worst(compare: Comparison, ours: list[str], theirs: list[str]) -> dict[str, float | None]:
    each = [compare(dict(read_arrays(our)), dict(read_arrays(their))) for our, their in zip(ours, theirs, strict=True)]
    return {name: finite_or_none(max(errors[name] for errors in each)) for name in each[0]}


def _disagreement(ours: Mapping[str, np.ndarray], theirs: Mapping[str, np.ndarray]) -> dict[str, float]:
    # OpenVINO lists an output under each name it has had.
    shared = {name: array for name, array in theirs.items() if name in ours}
    relative, absolute = difference(ours, shared or theirs)
    return {"max_abs_difference": absolute, "max_relative_difference": relative}


def format_race(results: Mapping[str, Mapping[str, Any]]) -> str:
    rows = []
    for name, result in results.items():
        row = [name, result["precision"], *(f"{result[f'{mark}_ms']:.3f}" for mark in ("min", "p50", "p90", "p99"))]
        if "ratio" not in result:
            rows.append([*row, "", "", ""])
            continue
        low, high = result["ratio_quartiles"]
        relative = result["max_relative_difference"]
        gap = "outputs differ" if relative is None else f"{result['max_abs_difference']:.1e} ({relative:.1e} relative)"
        rows.append([*row, f"{result['ratio']:.2f}x", f"{low:.2f}-{high:.2f}", gap])
    header = ["engine", "precision", "min ms", "p50 ms", "p90 ms", "p99 ms", "ratio", "quartiles", "largest difference"]
    columns = len(header) if len(rows) > 1 else 6
    return format_table(header[:columns], [row[:columns] for row in rows], "<<>>>>><<"[:columns])
