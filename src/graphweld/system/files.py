"""Reading and writing a file whole or not at all."""

import contextlib
import os
import secrets
import stat
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple, TypeVar

from graphweld.errors import GraphweldError
from graphweld.system.file_kinds import Kind, refuse_other_kind

if sys.platform != "win32":
    import fcntl

_Result = TypeVar("_Result")

_CLOCK_TICK = 0.02  # seconds; file times may move in steps of up to half of this
_PARTIAL_NAMES = f".{'[0-9a-f]' * 16}.partial"


class Stamp(NamedTuple):
    """A write moves `changed` even if `modified` is put back. So do chmod, link and rename."""

    size: int
    modified: int
    changed: int


def stamp_of(descriptor: int) -> Stamp:
    status = os.fstat(descriptor)
    return Stamp(status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def settled_stamp(descriptor: int) -> Stamp:
    """A stamp that any later write moves. One within the same tick of the clock would not."""
    stamp = stamp_of(descriptor)
    if 0 <= (age := time.time() - stamp.changed / 1e9) < _CLOCK_TICK:
        time.sleep(_CLOCK_TICK - age)
    return stamp


def read_whole(file: BinaryIO, read: Callable[[BinaryIO], _Result]) -> _Result:
    """Call `read` again if the file changed meanwhile, so that the result never mixes two versions."""
    if not file.seekable():
        return read(file)
    for _ in range(3):
        before = stamp_of(file.fileno())
        file.seek(0)
        result = read(file)
        if stamp_of(file.fileno()) == before:
            return result
    raise OSError("it is being written into")


@contextlib.contextmanager
def write_atomically(
    path: str | os.PathLike[str], kind: Kind | None = None, like: str | None = None
) -> Iterator[BinaryIO]:
    """Yield a file that takes the place of `path` only if the block finishes, and only once it is on the disk.

    It never replaces a file of another `kind`. None is for what can be made again, such as a cache entry:
    that is neither checked nor synced. It gets the permissions of the file `like`, or of the one that it replaces.
    """
    target = Path(os.path.realpath(path))
    partial = target.parent / f".{secrets.token_hex(8)}.partial"
    try:
        if os.path.exists(path) and not os.path.isfile(path):  # a device or pipe must not be replaced by a file
            with open(path, "wb") as file:
                yield file
            return
        if kind is not None:
            refuse_other_kind(path, kind)
            _remove_abandoned(target.parent)
        nameless = _open_nameless(target.parent)
        with nameless or partial.open("xb") as file:
            with contextlib.suppress(OSError):  # some file systems have no locks
                _lock(file)
            with contextlib.suppress(OSError):
                os.chmod(file.fileno() if nameless else partial, stat.S_IMODE(os.stat(like or target).st_mode))
            yield file
            file.flush()
            if kind is not None:
                os.fsync(file.fileno())
            if nameless:  # given a descriptor, Python calls linkat, which can follow the link; the path ignores it
                os.link(f"/proc/self/fd/{file.fileno()}", partial, src_dir_fd=file.fileno())
            if sys.platform == "win32":  # which cannot rename an open file
                file.close()
            partial.replace(target)
        if kind is not None:
            _sync_folder(target.parent)
    except OSError as error:
        raise GraphweldError(f"cannot write {path}: {error.strerror or error}") from error
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def _open_nameless(folder: Path) -> BinaryIO | None:
    """A file that the system removes if this process is killed, where the file system has such files."""
    if hasattr(os, "O_TMPFILE") and os.path.isdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            return open(os.open(folder, os.O_TMPFILE | os.O_WRONLY, 0o666), "wb")
    return None


def _lock(file: BinaryIO) -> None:
    """Windows needs no lock, as it removes no open file."""
    if sys.platform != "win32":
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)


def _remove_abandoned(folder: Path) -> None:
    """Remove the partial files of writers that were killed. A live writer holds a lock before its first byte."""
    for partial in folder.glob(_PARTIAL_NAMES):
        with contextlib.suppress(OSError):
            status = partial.lstat()
            if stat.S_ISREG(status.st_mode) and (status.st_size or time.time() - status.st_mtime > 60):
                with partial.open("r+b") as file:
                    _lock(file)
                partial.unlink()


def _sync_folder(folder: Path) -> None:
    with contextlib.suppress(OSError):  # the file is whole either way, and not every system can sync a folder
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
