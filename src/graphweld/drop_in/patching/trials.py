"""How each model did in graphweld beside ONNX Runtime, reported when the process ends."""

import math
import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from multiprocessing.util import Finalize
from typing import Any

import numpy as np

_MOST_NOTES = 3


@dataclass
class Trial:
    """`first` and `later` each hold ONNX Runtime's seconds and graphweld's. A session's first run warms it up."""

    runs: int = 0
    difference: float = 0.0
    magnitude: float = 0.0  # of the output that differed most
    first: np.ndarray = field(default_factory=lambda: np.zeros(2))
    later: np.ndarray = field(default_factory=lambda: np.zeros(2))
    notes: list[str] = field(default_factory=list)

    def note(self, text: str) -> None:
        if text not in self.notes and len(self.notes) < _MOST_NOTES:
            self.notes.append(text)

    def add_run(self, actual: Any, expected: Any, theirs: float, ours: float, is_first: bool) -> None:
        self.difference, self.magnitude = max((self.difference, self.magnitude), _difference(actual, expected))
        self.runs += 1
        seconds = self.first if is_first else self.later
        seconds += theirs, ours

    def __str__(self) -> str:
        summary = "no runs compared"
        if self.runs:
            theirs, ours = self.later if self.later.all() else self.first
            summary = (
                f"{self.runs} run{'s' * (self.runs > 1)}, largest difference {self.difference:.2g} "
                f"in values up to {self.magnitude:.3g}, {theirs / ours:.2f}x ONNX Runtime's speed"
                f"{'' if self.later.all() else ' on a first run'}"
            )
        return "\n    ".join([summary, *self.notes])


def _difference(actual: Any, expected: Any) -> tuple[float, float]:
    """The largest absolute difference, infinite for another shape or type, and that tensor's largest value."""
    if isinstance(expected, Mapping):
        if not isinstance(actual, Mapping) or actual.keys() != expected.keys():
            return math.inf, 0.0
        return _difference([actual[key] for key in expected], list(expected.values()))
    if isinstance(expected, list):
        if not isinstance(actual, list) or len(actual) != len(expected):
            return math.inf, 0.0
        return max(map(_difference, actual, expected), default=(0.0, 0.0))
    ours, theirs = np.asarray(actual), np.asarray(expected)
    if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
        return math.inf, 0.0
    if theirs.dtype.kind not in "biuf":
        return 0.0 if np.array_equal(ours, theirs) else math.inf, 0.0
    unequal = (ours != theirs) & ((ours == ours) | (theirs == theirs))
    with np.errstate(all="ignore"):
        gap = float(np.abs(ours[unequal].astype(float) - theirs[unequal]).max(initial=0))
    finite = np.isfinite(theirs)
    largest = max(float(theirs.max(initial=0, where=finite)), -float(theirs.min(initial=0, where=finite)))
    return math.inf if math.isnan(gap) else gap, largest


_trials: dict[str, Trial] = {}
_reporters: list[Finalize] = []


def trial_of(name: str) -> Trial:
    # Unlike `atexit`, this also runs in a worker of `multiprocessing`, which drops those from before it began.
    if not (_reporters and _reporters[-1].still_active()):
        _reporters.append(Finalize(None, _report, exitpriority=0))
    return _trials.setdefault(name, Trial())


def _report() -> None:
    lines = [f"  {name}: {trial}" for name, trial in _trials.items()]
    if lines:
        sys.stderr.write("\n".join([f"graphweld beside ONNX Runtime, in process {os.getpid()}:", *lines, ""]))
    _trials.clear()


def _forget_parent() -> None:
    _trials.clear()
    _reporters.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_parent)
