"""The threads that run native tables: OpenMP's, shared with oneDNN, or else a few Python threads."""

import ctypes
import functools
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from graphweld.kernels.store import Store
from graphweld.kernels.threads.runner import FIELD, join_team, run_table

_NATIVE = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p)
_HARD_PAUSE = 2


@functools.cache
def _load_openmp() -> ctypes.CDLL | None:
    try:
        library = ctypes.CDLL("libgomp.so.1")
        pause = library.omp_pause_resource_all
    except (OSError, AttributeError):
        return None
    # A forked child would wait for ever on pool threads that it does not have.
    os.register_at_fork(before=lambda: pause(_HARD_PAUSE))
    return library


def openmp() -> ctypes.CDLL | None:
    """GNU OpenMP, unless it is missing or `GRAPHWELD_OPENMP=0`."""
    return None if os.environ.get("GRAPHWELD_OPENMP") == "0" or sys.platform != "linux" else _load_openmp()


def address_of(library: ctypes.CDLL | None, name: str) -> int:
    return 0 if library is None else ctypes.cast(getattr(library, name), ctypes.c_void_p).value or 0


@functools.cache
def _helpers(process: int) -> ThreadPoolExecutor:
    """Keyed by process, because a forked child has none of its parent's threads."""
    return ThreadPoolExecutor(os.cpu_count(), "graphweld")


class Pool:
    def __init__(self, store: Store) -> None:
        library, team = openmp(), store.routine(join_team)
        self._run, self._join, self._has_openmp = _NATIVE(store.routine(run_table)), _NATIVE(team), bool(library)
        self._fields = {
            FIELD.team: team,
            FIELD.parallel: address_of(library, "GOMP_parallel"),
            FIELD.thread_number: address_of(library, "omp_get_thread_num"),
            FIELD.sched_yield: address_of(ctypes.CDLL(None) if os.name == "posix" else None, "sched_yield"),
        }

    def equip(self, frame: Any) -> None:
        for field, address in self._fields.items():
            frame[field] = address

    def run(self, frame: Any, threads: int) -> int:
        """Run the frame's table with the GIL released. Returns the number of a call that failed, or 0."""
        failed: int = self._run(frame)
        if self._has_openmp or threads == 1:
            return failed
        helpers = [_helpers(os.getpid()).submit(self._join, frame) for _ in range(threads - 1)]
        try:
            self._join(frame)
        finally:
            for helper in helpers:
                if not helper.cancel():
                    helper.result()
        return int(frame[FIELD.failed_call])
