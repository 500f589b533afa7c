"""GNU OpenMP, which runs oneDNN's threads, and what it takes to share a process with it.

It keeps a team for each thread that has used it. A forked child inherits the forking thread's team without the team's
threads, and would wait on them for ever.
"""

import contextlib
import ctypes
import functools
import os
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import TypeVar

from graphweld.system.affinity import running_on

_Result = TypeVar("_Result")
_FILE = "libgomp.so.1"
_HARD_PAUSE = 2
# Among the flags of a process in /proc: it was forked, and has not started another program since.
_FORKED = 0x40
# By default an idle team spins for milliseconds, on the cores that the next layers need. This is about 50 microseconds.
_SPIN_SETTING, _SPINS = "GOMP_SPINCOUNT", "2000"
# The identity of a thread whose team may be its parent's. It stays the same through further forks.
_stranded: int | None = None


@functools.cache
def load_openmp() -> ctypes.CDLL | None:
    global _stranded
    if sys.platform != "linux":
        return None
    with contextlib.suppress(OSError):
        ctypes.CDLL(_FILE, os.RTLD_NOLOAD)
        _stranded = threading.main_thread().ident if _may_be_forked() else None
    try:
        with running_on(), _spinning_briefly():
            library = ctypes.CDLL(_FILE)
        pause = library.omp_pause_resource_all
    except (OSError, AttributeError):
        return None
    os.register_at_fork(before=lambda: threading.get_ident() == _stranded or pause(_HARD_PAUSE))
    return library


def with_team(work: Callable[[], _Result]) -> _Result:
    """Do work that may start OpenMP's threads, on another thread if this one's team cannot be trusted."""
    if threading.get_ident() != _stranded:
        return work()
    future = _stand_in(os.getpid()).submit(work)
    try:
        return future.result()
    finally:
        wait([future])  # after Ctrl-C too, since the work uses the caller's memory


@functools.cache
def _stand_in(process: int) -> ThreadPoolExecutor:
    """Keyed by process, because a forked child has none of its parent's threads."""
    return ThreadPoolExecutor(1, "graphweld")


def _may_be_forked() -> bool:
    try:
        flags = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6])
    except OSError:
        return True
    return bool(flags & _FORKED) or not flags  # some sandboxes report none


@contextlib.contextmanager
def _spinning_briefly() -> Iterator[None]:
    """The library reads its settings once, as it loads."""
    if _SPIN_SETTING in os.environ or "OMP_WAIT_POLICY" in os.environ:
        yield
        return
    os.environ[_SPIN_SETTING] = _SPINS
    try:
        yield
    finally:
        os.environ.pop(_SPIN_SETTING, None)
