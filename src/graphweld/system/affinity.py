"""The CPUs that threads may run on."""

import contextlib
import ctypes
import os
import re
from collections.abc import Iterator
from pathlib import Path

_BINDING_SETTINGS = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY")


def usable_cpus(thread: int = 0) -> set[int]:
    """The affinity mask of a thread, by default this one, as it was before OpenMP bound the thread.

    GNU OpenMP, when told to bind its threads, confines whichever thread loads it to the first of its places.
    """
    if not hasattr(os, "sched_getaffinity"):
        return set(range(os.cpu_count() or 1))
    cpus = os.sched_getaffinity(thread)
    for places in _openmp_places():
        if places and cpus == places[0]:
            cpus = cpus.union(*places)
    return cpus


@contextlib.contextmanager
def running_on(cpus: set[int] | None = None) -> Iterator[None]:
    """Give this thread, and those that it starts meanwhile, these CPUs. Afterwards it has the mask that it had."""
    if not hasattr(os, "sched_setaffinity"):
        yield
        return
    before = os.sched_getaffinity(0)
    try:
        _move_to(cpus or before)
        yield
    finally:
        _move_to(before)


def _move_to(cpus: set[int]) -> None:
    if cpus != os.sched_getaffinity(0):
        with contextlib.suppress(OSError):  # a sandbox may forbid it
            os.sched_setaffinity(0, cpus)


def _openmp_places() -> Iterator[list[set[int]]]:
    """Of each copy of GNU OpenMP in the process. Wheels bring their own, under names of their own."""
    if not any(name in os.environ for name in _BINDING_SETTINGS):
        return
    with contextlib.suppress(OSError, AttributeError):
        for path in set(re.findall(r"/.*/libgomp[^/\n]*$", Path("/proc/self/maps").read_text(errors="replace"), re.M)):
            library = ctypes.CDLL(path, os.RTLD_NOLOAD)
            yield [_place(library, number) for number in range(library.omp_get_num_places())]


def _place(library: ctypes.CDLL, number: int) -> set[int]:
    cpus = (ctypes.c_int * library.omp_get_place_num_procs(number))()
    library.omp_get_place_proc_ids(number, cpus)
    return set(cpus)
