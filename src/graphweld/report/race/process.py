"""Starts, pauses and ends the process of one entrant."""

import contextlib
import json
import os
import select
import signal
import subprocess
import sys
import time
from collections.abc import Mapping
from typing import Any

from graphweld.errors import GraphweldError

_PAUSES = hasattr(signal, "SIGSTOP")


class Process:
    """Paused except while it works on a request, so that its thread pool cannot spin on another's time."""

    def __init__(self, name: str, environment: Mapping[str, str], deadline: float | None = None) -> None:
        """Past the `deadline` on the monotonic clock, waiting for an answer raises `TimeoutError`."""
        self._name, self._deadline = name, deadline
        self._child = subprocess.Popen(
            [sys.executable, "-P", "-m", "graphweld.report.race.worker"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env={**os.environ, **environment},
            process_group=0 if _PAUSES else None,  # Ctrl-C is for the race, which ends its processes itself
        )

    def send(self, **request: Any) -> None:
        assert self._child.stdin is not None
        if _PAUSES:
            self._child.send_signal(signal.SIGCONT)
        with contextlib.suppress(BrokenPipeError):  # `receive` reports it
            print(json.dumps(request), file=self._child.stdin, flush=True)

    def receive(self) -> Any:
        assert self._child.stdout is not None
        left = None if self._deadline is None else max(self._deadline - time.monotonic(), 0)
        if left is not None and not select.select([self._child.stdout], [], [], left)[0]:
            raise TimeoutError
        line = self._child.stdout.readline()
        if not line:
            raise GraphweldError(f"{self._name} crashed, with exit status {self._child.wait()}")
        reply = json.loads(line)
        if "error" in reply:
            raise GraphweldError(f"{self._name} failed: {reply['error']}")
        if _PAUSES:
            self._child.send_signal(signal.SIGSTOP)
        return reply["answer"]

    def close(self) -> None:
        self._child.kill()
        self._child.communicate()
