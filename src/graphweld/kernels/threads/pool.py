"""The process's workers: native threads that all sessions share, and that start when a run first needs them.

Threads and semaphores come from CPython's portable C layer, whose functions need neither the GIL nor a thread state.
"""

import contextlib
import ctypes
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator

from graphweld.kernels.language.jit import native_function
from graphweld.kernels.memory import round_up
from graphweld.kernels.store import Store
from graphweld.kernels.threads.records import MOST_THREADS, ROSTER_WORDS, WORKER_WORDS, Roster, Seat
from graphweld.kernels.threads.runner import Stretch, run_table
from graphweld.kernels.threads.waiting import BUSY_SPINNING, QUIET_SPINNING, pause_often
from graphweld.kernels.threads.worker import serve
from graphweld.system.affinity import running_on, usable_cpus
from graphweld.system.contention import Contention
from graphweld.system.topology import cores_of, homes

Words = ctypes.Array[ctypes.c_int64]
# CPUs fetch cache lines in pairs.
_ALIGNMENT = 128
_TIMED_PAUSES = 1000
# In seconds. A look at the host takes about 20 microseconds.
_BETWEEN_LOOKS = 0.03
_WORKER_COUNT, _WANTED = int(Roster.WORKER_COUNT), int(Roster.WANTED)

_ADDRESS, _SIZE = ctypes.c_void_p, ctypes.c_size_t
_calloc = ctypes.PYFUNCTYPE(_ADDRESS, _SIZE, _SIZE)(("PyMem_RawCalloc", ctypes.pythonapi))
_new_lock = ctypes.PYFUNCTYPE(_ADDRESS)(("PyThread_allocate_lock", ctypes.pythonapi))
_acquire = ctypes.PYFUNCTYPE(ctypes.c_int, _ADDRESS, ctypes.c_int)(("PyThread_acquire_lock", ctypes.pythonapi))
_start_thread = ctypes.PYFUNCTYPE(ctypes.c_long, _ADDRESS, _ADDRESS)(("PyThread_start_new_thread", ctypes.pythonapi))


def address_of(library: ctypes.CDLL, name: str) -> int:
    return ctypes.cast(getattr(library, name), ctypes.c_void_p).value or 0


def _lasting_words(count: int) -> Words:
    """Zeroed memory that is never freed, since workers outlive the interpreter."""
    address = _calloc(8 * count + _ALIGNMENT, 1)
    if not address:
        raise MemoryError("cannot allocate a worker")
    return (ctypes.c_int64 * count).from_address(round_up(address, _ALIGNMENT))


_roster = _lasting_words(ROSTER_WORDS)
_roster[Roster.ACQUIRE_LOCK] = address_of(ctypes.pythonapi, "PyThread_acquire_lock")
_roster[Roster.RELEASE_LOCK] = address_of(ctypes.pythonapi, "PyThread_release_lock")
_roster[Roster.YIELD_CORE] = address_of(ctypes.CDLL(None), "sched_yield") if os.name == "posix" else 0
_roster[Roster.SPINNING] = QUIET_SPINNING
_roster_address = ctypes.addressof(_roster)
_growing = threading.RLock()
_most_workers = MOST_THREADS
_contention, _next_look = Contention(), 0.0


def _forget_workers() -> None:
    """A forked child has none of its parent's workers, and none of its runs."""
    global _growing
    _growing = threading.RLock()
    _roster[Roster.WORKER_COUNT] = _roster[Roster.WANTED] = _roster[Roster.BUSY] = 0


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_workers)


class Pool:
    """A session's way to the workers. Its runs hire them only while fewer than `cores` threads are busy."""

    def __init__(self, store: Store, cores: int) -> None:
        self.cores, self._threads = max(cores, store.threads), store.threads
        self._run = native_function(store.routine(run_table), Stretch.word_count())
        self._serve, self._pause = store.routine(serve), native_function(store.routine(pause_often), 1)

    def run(self, frame: int, threads: int, first_stage: int, end_stage: int, stop: int) -> int:
        """Run stages of the frame's table with the GIL released. Returns what `run_table` does."""
        if threads > 1:
            self._ready_workers(threads)
        return self._run(_roster_address, frame, first_stage, end_stage, stop)

    def run_through(
        self, routine: Callable[..., int], job: int, frame: int, threads: int, stages: int, stop: int
    ) -> int:
        """Like `run`, by a routine that takes `job` beside the arguments that it hands on to `run_table`."""
        if threads > 1:
            self._ready_workers(threads)
        return routine(_roster_address, frame, 0, stages, stop, job)

    def _ready_workers(self, threads: int) -> None:
        if _roster[_WORKER_COUNT] < (wanted := max(threads - 1, _roster[_WANTED])):
            self._grow(wanted)
        if time.monotonic() > _next_look:
            _adapt_spinning()

    def _grow(self, wanted: int) -> None:
        """Where the system refuses more threads, runs make do with those that there are."""
        global _most_workers
        if _roster[_WORKER_COUNT] >= _most_workers:
            return
        cpus = usable_cpus() | usable_cpus(os.getpid())
        places = homes(cores_of(frozenset(cpus)), max(wanted + 1, self._threads))
        with _growing, _signals_blocked():
            _roster[Roster.CPUS] = len(cpus)
            _roster[Roster.PAUSES] = _roster[Roster.PAUSES] or self._pauses_per_microsecond()
            while (count := _roster[_WORKER_COUNT]) < min(wanted, _most_workers):
                seat = _roster[Roster.WORKERS + count] = _new_seat()
                with running_on(set(places[count + 1])):
                    started = _start_thread(self._serve, seat)
                if started == -1:
                    _most_workers = count
                    break
                _roster[_WORKER_COUNT] = count + 1

    def _pauses_per_microsecond(self) -> int:
        def nanoseconds() -> int:
            began = time.perf_counter_ns()
            self._pause(_TIMED_PAUSES)
            return time.perf_counter_ns() - began

        return max(1, 1000 * _TIMED_PAUSES // max(1, min(nanoseconds() for _ in range(5))))


def _adapt_spinning() -> None:
    global _next_look
    _next_look = time.monotonic() + _BETWEEN_LOOKS
    if (is_busy := _contention.measure()) is not None:
        _roster[Roster.SPINNING] = BUSY_SPINNING if is_busy else QUIET_SPINNING


def _new_seat() -> int:
    words = _lasting_words(WORKER_WORDS)
    words[Seat.ROSTER] = _roster_address
    for seat in (0, Seat.OWN_TEAM):
        if not (lock := _new_lock()):
            raise MemoryError("cannot allocate a worker")
        _acquire(lock, 0)
        words[seat + Seat.LOCK] = lock
    return ctypes.addressof(words)


@contextlib.contextmanager
def _signals_blocked() -> Iterator[None]:
    """New threads inherit this, so a signal that is sent to the process goes to a thread that can act on it."""
    if not hasattr(signal, "pthread_sigmask"):
        yield
        return
    faults = {signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE, signal.SIGABRT}
    before = signal.pthread_sigmask(signal.SIG_BLOCK, ())
    try:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals() - faults)
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
