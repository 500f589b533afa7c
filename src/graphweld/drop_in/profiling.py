"""A trace of runs in the form of ONNX Runtime's, which Perfetto and chrome://tracing open."""

import json
import os
import threading
import time
from collections.abc import Iterable
from datetime import datetime
from typing import Any

from graphweld.drop_in.options import CPU_PROVIDER
from graphweld.runtime.placement import PlacedStep
from graphweld.system.files import write_atomically

_MOST_EVENTS = 1_000_000


class Profile:
    """Times are those of `time.time_ns`."""

    def __init__(self, prefix: str) -> None:
        self.began = time.time_ns()
        self._path = f"{prefix}_{datetime.now():%Y-%m-%d_%H-%M-%S_%f}.json"
        self._events: list[dict[str, Any]] = []

    def add_span(self, name: str, began: int, ended: int) -> None:
        self._add("Session", name, began, ended - began, {})

    def add_steps(self, began: int, steps: Iterable[tuple[PlacedStep, float]]) -> None:
        """They are laid end to end, though some ran side by side."""
        for step, seconds in steps:
            facts = {"op_name": step.kernel, "provider": CPU_PROVIDER, "tier": step.tier, "nodes": list(step.nodes)}
            self._add("Node", f"{next(iter(step.nodes), step.kernel)}_kernel_time", began, int(seconds * 1e9), facts)
            began += int(seconds * 1e9)

    def write(self) -> str:
        with write_atomically(self._path) as file:
            file.write(json.dumps(self._events).encode())
        return self._path

    def _add(self, category: str, name: str, began: int, duration: int, facts: dict[str, Any]) -> None:
        if len(self._events) < _MOST_EVENTS:
            place = {"pid": os.getpid(), "tid": threading.get_native_id()}
            times = {"ts": (began - self.began) // 1000, "dur": duration // 1000}
            self._events.append({"cat": category, "name": name, "ph": "X", **place, **times, "args": facts})
