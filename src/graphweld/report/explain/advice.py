"""Races each option against the present settings, within a time budget."""

import dataclasses
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphweld.errors import GraphweldError
from graphweld.report.difference import cosine_error, difference
from graphweld.report.explain.records import Advice
from graphweld.report.race import Entrant, race

_RACE_SECONDS = 3.0
# Two processes with the same settings differ by a few hundredths, from where their memory happens to lie.
_SMALLEST_GAIN = 1.05
_LARGEST_COSINE_ERROR = 0.1
_OUTCOMES = ("faster", "too lossy", "no gain", "not measured")


@dataclass(frozen=True)
class Option:
    """`preparation` holds the words of a graphweld command that writes the entrant's model.

    An option that `blanks` some of the outputs on purpose is judged by the rest.
    """

    title: str
    command: str
    entrant: Entrant
    preparation: Sequence[str] = ()
    note: str = ""
    blanks: bool = False


def try_options(
    present: Entrant,
    options: Sequence[Option],
    feeds: Mapping[str, Any],
    is_random: bool,
    seconds: float,
    progress: Callable[[int, str], None],
) -> list[Advice]:
    """Return the best first. `progress` gets the number of options tried, and the title of the next."""
    end, tried = time.monotonic() + seconds, []
    for done, option in enumerate(options):
        progress(done, option.title)
        left, waiting = end - time.monotonic(), len(options) - done
        advice = Advice(option.title, option.command, "not measured", option.note)
        try:
            # One that is slow to prepare must leave time for the others.
            deadline = end - (left / 3 if waiting > 1 else 0)
            _prepare(option.preparation, deadline)
            length = min(_RACE_SECONDS, left / waiting / 3)
            _fill_in(advice, _race(present, option, feeds, length, deadline), is_random)
        except (TimeoutError, subprocess.TimeoutExpired):
            advice.note = "the time ran out; raise --seconds"
        except GraphweldError as error:
            advice.note = " ".join(str(error).split())
        tried.append(advice)
    progress(len(options), "")
    return sorted(tried, key=lambda advice: (_OUTCOMES.index(advice.outcome), -(advice.gain or 0)))


def _prepare(words: Sequence[str], deadline: float) -> None:
    left = deadline - time.monotonic()
    if left <= 0:
        raise TimeoutError
    if words:
        command = [sys.executable, "-P", "-m", "graphweld", *words]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=left)
        if done.returncode:
            raise GraphweldError(done.stderr.rpartition("error: ")[2] or f"it ended with status {done.returncode}")


def _race(
    present: Entrant, option: Option, feeds: Mapping[str, Any], seconds: float, deadline: float
) -> dict[str, Any]:
    def compare(before: Mapping[str, np.ndarray], after: Mapping[str, np.ndarray]) -> dict[str, float]:
        kept = {name: array for name, array in before.items() if name in after}
        if option.blanks:
            kept = {name: _blanked_like(after[name], array) for name, array in kept.items()}
        return {"relative_error": difference(after, kept).relative, "cosine_error": cosine_error(after, kept)}

    entrant = dataclasses.replace(option.entrant, name="the option")
    return race([present, entrant], [feeds], seconds, deadline=deadline, compare=compare)[entrant.name]


def _blanked_like(blanked: np.ndarray, whole: np.ndarray) -> np.ndarray:
    return np.where(blanked == 0, blanked, whole) if blanked.shape == whole.shape else whole


def _fill_in(advice: Advice, result: Mapping[str, Any], is_random: bool) -> None:
    advice.time_ms, advice.gain = result["p50_ms"], 1 / result["ratio"]
    advice.gain_quartiles = sorted(1 / ratio for ratio in result["ratio_quartiles"])
    advice.outcome = "faster" if advice.gain >= _SMALLEST_GAIN and advice.gain_quartiles[0] > 1 else "no gain"
    if is_random:
        advice.note = "; ".join(filter(None, ["the model's outputs are random, so the error is unknown", advice.note]))
        return
    advice.relative_error, advice.cosine_error = result["relative_error"], result["cosine_error"]
    if advice.relative_error is None or advice.cosine_error is None:
        advice.note = "the outputs differ in shape, or in which are finite"
    if advice.outcome == "faster" and (advice.cosine_error is None or advice.cosine_error > _LARGEST_COSINE_ERROR):
        advice.outcome = "too lossy"
