"""Mappings of files that somebody may write into.

A mapping shows every later write, and reading past the end of a file that was cut ends the process. A lease makes the
writer wait until the mapping is out of use, or has been moved into memory at the same address.
"""

import contextlib
import ctypes
import functools
import mmap
import os
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Self, TypeAlias, TypeVar

import numpy as np

from graphweld.errors import GraphweldError
from graphweld.system.files import Stamp, settled_stamp, stamp_of
from graphweld.system.leases import Lease, Listener

Read: TypeAlias = Callable[[int, int], bytes]  # takes a size and an offset
_Result = TypeVar("_Result")

MAP_FIXED = 0x10
_SECONDS_TO_FINISH = 1.0
_ATTEMPTS = 5


class MappedFile(mmap.mmap):
    """A read-only mapping of a whole file. Arrays that view it keep it alive, and its lease with it."""

    def __new__(cls, descriptor: int, path: str) -> Self:
        return super().__new__(cls, descriptor, 0, access=mmap.ACCESS_READ)  # type: ignore[call-arg]

    def __init__(self, descriptor: int, path: str) -> None:
        self.path = path
        self._descriptor = os.dup(descriptor)  # stays with this file when another takes its name
        weakref.finalize(self, os.close, self._descriptor).atexit = False
        self._lease: Lease | None = None
        self._in_memory = self._lost = False
        with _lock:
            _files.add(self)

    def guard(self, work: Callable[[], _Result]) -> _Result:
        """Return the result of `work`, which reads the mapping, or raise if a write may have reached it."""
        raise NotImplementedError

    def check(self) -> None:
        """Within `guard`, raise if what has been read so far may be wrong."""
        raise NotImplementedError

    def _admit_writer(self) -> None:
        """Give up the lease."""
        raise NotImplementedError

    def _enter_child(self, lease: Lease | None, stamp: Stamp) -> None:
        """Go on in a forked child, with the lease that the parent took for it, if it could."""
        self._lease = lease

    def _move_into_memory(self) -> None:
        # Shared memory, since `pages.release` would wipe private pages.
        copy, size = os.memfd_create("graphweld"), len(self)
        try:
            os.ftruncate(copy, size)
            done = 0
            while done < size and (count := os.sendfile(copy, self._descriptor, done, size - done)):
                done += count
            address = np.frombuffer(self, np.uint8).ctypes.data
            if _mmap()(address, size, mmap.PROT_READ, mmap.MAP_SHARED | MAP_FIXED, copy, 0) != address:
                raise OSError(ctypes.get_errno(), "cannot map the copy")
            self._in_memory = True
        finally:
            os.close(copy)

    def _written_into(self) -> GraphweldError:
        return GraphweldError(
            f"{self.path} was written into while it was in use. Open it again, "
            "and replace such a file by a rename, as graphweld's own saves do"
        )


class PreservedFile(MappedFile):
    """Keeps the bytes that the file had, by copying them before a writer gets in. Raises `OSError` without a lease."""

    def __init__(self, descriptor: int, path: str) -> None:
        super().__init__(descriptor, path)
        with _lock:
            self._lease = Lease(descriptor, _listener)
        if os.fstat(descriptor).st_size != len(self):
            raise OSError("the file changed before the lease was taken")

    def guard(self, work: Callable[[], _Result]) -> _Result:
        self.check()
        try:
            return work()
        finally:
            self.check()

    def check(self) -> None:
        lease = self._lease
        if lease is not None and not lease.holds():
            _admit_writers()
        if self._lost:
            raise self._written_into()

    def _admit_writer(self) -> None:
        assert self._lease is not None
        with contextlib.suppress(OSError):
            self._move_into_memory()
        self._lost = not (self._lease.release() and self._in_memory)
        self._lease = None

    def _enter_child(self, lease: Lease | None, stamp: Stamp) -> None:
        if self._lease is not None and lease is None:
            with contextlib.suppress(OSError):
                self._move_into_memory()
            self._lost = not (self._in_memory and stamp_of(self._descriptor) == stamp)
        self._lease = lease


class CheckedFile(MappedFile):
    """Stays shared with other processes, and refuses work while the file does not pass `matches`.

    The bytes are checked again after a writer has had the file open or, where there is no lease, when its stamp moves.
    """

    matches: Callable[[Read], bool]
    prepare_for_cutting: Callable[["CheckedFile"], None]  # called if no lease is to be had; it may set `was_cut`
    was_cut: Callable[[], bool] | None = None

    def __init__(self, descriptor: int, path: str) -> None:
        super().__init__(descriptor, path)
        self._stamp: Stamp | None = None
        self._readers: list[None] = []  # one item for each `guard` in flight

    def read_file(self, size: int, offset: int) -> bytes:
        """Unlike the mapping, this adds nothing to the resident memory, and survives a file that was cut."""
        if not hasattr(os, "pread"):  # Windows, which lets nobody cut a mapped file
            return self._read_mapping(size, offset)
        return os.pread(self._descriptor, size, offset)

    def guard(self, work: Callable[[], _Result]) -> _Result:
        # A stamp cannot tell a chmod from a write that was undone, so work that overlaps either is done again.
        for _ in range(_ATTEMPTS):
            self._readers.append(None)
            try:
                proof = self._lease or self._stamp
                if self._holds(proof):
                    try:
                        result = work()
                    except Exception:
                        if self._holds(proof):
                            raise
                    else:
                        if self._holds(proof):
                            return result
                    if isinstance(proof, Stamp) and not self._in_memory:  # the work may have cached what it read
                        self._lost |= stamp_of(self._descriptor).modified != proof.modified
            finally:
                self._readers.pop()
            if not self.settle():
                break
        raise self._written_into()

    def check(self) -> None:
        if not self._holds(self._lease or self._stamp):
            raise self._written_into()

    def settle(self) -> bool:
        """Return whether the file has the right bytes, and if so, get the means to tell that it still does."""
        matches = self._verify()
        if matches and self._lease is None and not self._in_memory:
            self.prepare_for_cutting(self)  # outside the lock, as it takes others that a fork also takes
        return matches

    def _verify(self) -> bool:
        with _lock:
            _admit_writers()
            if self._holds(self._lease or self._stamp):
                return True
            self._stamp, lease, has_writer = None, None, False
            if not self._in_memory:
                try:
                    lease = Lease(self._descriptor, _listener)
                except OSError as error:
                    has_writer = isinstance(error, BlockingIOError)
            try:
                stamp = stamp_of(self._descriptor) if lease else settled_stamp(self._descriptor)
                if self._lost or stamp.size != len(self) or not self.matches(self.read_file):
                    return False
                if has_writer:  # who may write through a mapping of their own, which moves no stamp
                    self._lost = True
                    self._move_into_memory()
                    self._lost = not self.matches(self._read_mapping)
            except OSError as error:
                raise GraphweldError(f"{self.path}: cannot read it: {error.strerror or error}") from error
            self._lease, self._stamp = lease, None if lease else stamp
            return not self._lost

    def _holds(self, proof: Lease | Stamp | None) -> bool:
        if isinstance(proof, Lease):
            return proof.holds() and not self._lost
        if self.was_cut is not None and self.was_cut():
            self._lost = True
        return not self._lost and stamp_of(self._descriptor) == proof

    def _read_mapping(self, size: int, offset: int) -> bytes:
        return self[offset : offset + size]

    def _admit_writer(self) -> None:
        assert self._lease is not None
        deadline = time.monotonic() + _SECONDS_TO_FINISH
        while self._readers and time.monotonic() < deadline:
            time.sleep(0.001)
        if busy := bool(self._readers):
            with contextlib.suppress(OSError):
                self._move_into_memory()
        in_time = self._lease.release()
        self._lost |= busy and not (in_time and self._in_memory)
        self._lease = None


def guarded(files: Sequence[MappedFile], work: Callable[[], _Result]) -> _Result:
    """Do `work` under the guard of each of `files`."""
    for file in files[1:]:
        work = functools.partial(file.guard, work)
    return files[0].guard(work) if files else work()


def _mmap() -> Callable[..., int]:
    pointer, integer = ctypes.c_void_p, ctypes.c_int
    signature = ctypes.CFUNCTYPE(pointer, pointer, ctypes.c_size_t, *[integer] * 3, ctypes.c_int64, use_errno=True)
    return signature(("mmap", ctypes.CDLL(None)))


def _admit_writers() -> None:
    with _lock:
        for file in list(_files):
            if file._lease is not None and not file._lease.holds():
                file._admit_writer()


def _before_fork() -> None:
    """A child needs leases of its own. They are taken now, so that no writer gets in before the child first runs."""
    _lock.acquire()
    for file in list(_files):
        lease = None
        if file._lease is not None:
            with contextlib.suppress(OSError):
                lease = Lease(file._descriptor, _listener)
            _for_child.append((file, lease, stamp_of(file._descriptor)))


def _after_fork_in_parent() -> None:
    _for_child.clear()
    _lock.release()


def _after_fork_in_child() -> None:
    global _lock
    _lock = threading.RLock()
    while _for_child:
        file, lease, stamp = _for_child.pop()
        file._enter_child(lease, stamp)
        if lease is not None:
            lease.report_to(_listener)
    _admit_writers()


_lock = threading.RLock()
_listener = Listener(_admit_writers)
_files: weakref.WeakSet[MappedFile] = weakref.WeakSet()
_for_child: list[tuple[MappedFile, Lease | None, Stamp]] = []
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork_in_parent, after_in_child=_after_fork_in_child)
