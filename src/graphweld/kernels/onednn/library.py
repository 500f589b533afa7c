"""Finds and loads oneDNN, and says so once where it is missing."""

import contextlib
import ctypes
import functools
import os
import platform
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from graphweld.errors import GraphweldWarning
from graphweld.kernels.onednn.openmp import load_openmp

_PACKAGE, _FILE = "onednn-cpu-gomp", "libdnnl.so.3"
_CPU_ENGINE, _OPENMP_RUNTIME = 1, 2
_RESULTS = {
    "dnnl_memory_desc_get_size": ctypes.c_size_t,
    "dnnl_primitive_desc_query_md": ctypes.c_void_p,
    "dnnl_version": ctypes.c_void_p,
}
_warned: set[str] = set()


class Refused(Exception):
    """oneDNN returned an error, or has only slow code for the job."""


class _Version(ctypes.Structure):
    _fields_ = (("numbers", ctypes.c_int * 3), ("hash", ctypes.c_char_p), ("cpu_runtime", ctypes.c_uint))


class Handle:
    """An object of oneDNN's, destroyed with this one."""

    def __init__(self, address: int, destroy: Any) -> None:
        self.address, self._as_parameter_, self._destroy = address, ctypes.c_void_p(address), destroy

    def __del__(self) -> None:
        self._destroy(self._as_parameter_)


class Library:
    def __init__(self, path: str) -> None:
        self.api = ctypes.CDLL(path)
        for name, result in _RESULTS.items():
            getattr(self.api, name).restype = result
        version = _Version.from_address(self.api.dnnl_version())
        if version.numbers[0] != 3 or version.cpu_runtime != _OPENMP_RUNTIME:
            raise OSError("it is not a build of oneDNN 3 for OpenMP")
        # Packed weights and timings hold only where this is equal.
        self.identity = f"{list(version.numbers)} {version.hash} {self.api.dnnl_get_effective_cpu_isa()}"
        self.engine = ctypes.c_void_p()
        self.call("engine_create", ctypes.byref(self.engine), _CPU_ENGINE, ctypes.c_size_t(0))
        # Plans share primitives already, and oneDNN's own cache would keep their code after the last plan is gone.
        if "ONEDNN_PRIMITIVE_CACHE_CAPACITY" not in os.environ:
            self.call("set_primitive_cache_capacity", 0)

    def call(self, name: str, *arguments: Any) -> None:
        if status := getattr(self.api, f"dnnl_{name}")(*arguments):
            raise Refused(f"dnnl_{name} returned the status {status}")

    def create(self, kind: str, name: str, *arguments: Any) -> Handle:
        """Call a function whose first parameter receives a new object of this kind."""
        created = ctypes.c_void_p()
        self.call(name, ctypes.byref(created), *arguments)
        return Handle(created.value or 0, getattr(self.api, f"dnnl_{kind}_destroy"))

    def granted(self, threads: int) -> int:
        """How many of them OpenMP allows. Some of oneDNN's kernels skip the work of a thread that does not come."""
        return min(threads, self.api.omp_get_thread_limit()) if self.api.omp_get_max_active_levels() else 1

    @contextlib.contextmanager
    def using_threads(self, threads: int) -> Iterator[None]:
        """oneDNN divides its work by OpenMP's settings for the calling thread, which the caller gets back."""
        before, was_dynamic = self.api.omp_get_max_threads(), self.api.omp_get_dynamic()
        self.api.omp_set_num_threads(threads)
        self.api.omp_set_dynamic(0)
        try:
            yield
        finally:
            self.api.omp_set_num_threads(before)
            self.api.omp_set_dynamic(was_dynamic)


def is_preferred() -> bool:
    return os.environ.get("GRAPHWELD_PREFER", "").lower() == "onednn"


def find_library() -> str | None:
    """The path of the library, without the cost of loading it. None if it is switched off or missing."""
    setting = os.environ.get("GRAPHWELD_ONEDNN", "")
    if setting == "0" or os.environ.get("GRAPHWELD_OPENMP") == "0":
        return None
    path = _installed() if setting in ("", "1") else setting
    if path is None and (sys.platform, platform.machine()) != ("linux", "x86_64"):
        _warn(f"its package, {_PACKAGE}, is not built for this platform")
    elif path is None:
        _warn(f"the package {_PACKAGE} is not installed")
    elif os.sep in path and not os.path.isfile(path):
        _warn(f"GRAPHWELD_ONEDNN names {path}, which is not a file (the package {_PACKAGE} has one)")
    elif load_openmp() is None:
        _warn("it needs libgomp.so.1, from the package libgomp1 (Debian, Ubuntu) or libgomp (Fedora, conda)")
    else:
        return path
    return None


def load_library() -> Library | None:
    path = find_library()
    return None if path is None else _load(path)


@functools.cache
def _load(path: str) -> Library | None:
    try:
        return Library(path)
    except (OSError, AttributeError, Refused) as error:
        _warn(f"{path} cannot be used: {error} (the package {_PACKAGE} has a build that can)")
        return None


@functools.cache
def _installed() -> str | None:
    if (usual := Path(sys.prefix, "lib", _FILE)).is_file():
        return str(usual)
    from importlib import metadata  # slow to import

    with contextlib.suppress(metadata.PackageNotFoundError):
        distribution = metadata.distribution(_PACKAGE)
        listed = [distribution.locate_file(file) for file in distribution.files or () if file.name == _FILE]
        # `pip install --target` moves the file without correcting the list.
        paths = map(str, (*listed, distribution.locate_file(f"lib/{_FILE}")))
        return next(filter(os.path.isfile, paths), None)
    return None


def _warn(problem: str) -> None:
    if problem not in _warned:
        _warned.add(problem)
        message = f"oneDNN is missing, so generated kernels run every layer: {problem}. GRAPHWELD_ONEDNN=0 hides this"
        warnings.warn(message, GraphweldWarning, stacklevel=2)
