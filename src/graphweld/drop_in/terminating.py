"""Stops a run when its `RunOptions.terminate` is set. ONNX Runtime's own class tells nobody, so a thread looks."""

import contextlib
import os
import threading
import time
from collections.abc import Iterator
from typing import Any

from graphweld.drop_in.options import RunOptions
from graphweld.kernels.threads.cancelling import StopFlag

_SECONDS_BETWEEN_LOOKS = 0.01


class _Watcher:
    def __init__(self) -> None:
        self._runs: dict[StopFlag, Any] = {}
        self._busy = threading.Event()
        threading.Thread(target=self._look, name="graphweld-terminate", daemon=True).start()

    @contextlib.contextmanager
    def watching(self, options: Any) -> Iterator[None]:
        flag = StopFlag()
        self._runs[flag] = options
        self._busy.set()
        try:
            with flag.watched():
                yield
        finally:
            del self._runs[flag]

    def _look(self) -> None:
        while self._busy.wait():
            time.sleep(_SECONDS_BETWEEN_LOOKS)
            self._busy.clear()
            for flag, options in self._runs.copy().items():
                flag.raised |= options.terminate
                self._busy.set()


_watchers: dict[int, _Watcher] = {}  # by process, since a forked child has none of its parent's threads


def obeying(options: Any) -> contextlib.AbstractContextManager[None]:
    if isinstance(options, RunOptions):
        return options._stop.watched()
    if os.getpid() not in _watchers:
        _watchers[os.getpid()] = _Watcher()
    return _watchers[os.getpid()].watching(options)
