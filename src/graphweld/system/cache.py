"""The user's cache folder: private files, of which the least recently used go when it is full.

Entries hold machine code, so only a file that nobody else could have written is opened. Every failure is a miss.
"""

import contextlib
import os
import re
import shutil
import stat
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import platformdirs

from graphweld.errors import GraphweldError

_USUAL_SIZE = "4G"
_UNITS = {"": 1, "k": 1 << 10, "m": 1 << 20, "g": 1 << 30, "t": 1 << 40}
_MOST_FILES = 10_000  # listing as many takes about 50 ms
# The folder may hold other files too, which are never touched.
_OURS = re.compile(
    r"[\w<>]+_[0-9a-f]{24}\.o|tuning_[0-9a-f]{32}\.json|[0-9a-f]{32}\.gw-(program|outline)|\.graphweld-\w+\.partial"
)
_ABANDONED_AFTER = 3600  # seconds

# For each folder, the bytes and files that it had when it was last listed, plus what this process has added.
_usage: dict[Path, tuple[int, int]] = {}


def cache_folder() -> Path:
    return Path(os.environ.get("GRAPHWELD_CACHE") or platformdirs.user_cache_dir("graphweld", appauthor=False))


def size_limit() -> int:
    """In bytes. Zero switches the cache off."""
    setting = os.environ.get("GRAPHWELD_CACHE_SIZE") or _USUAL_SIZE
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?) *([kmgt]?)i?b?", setting.strip().lower())):
        raise GraphweldError(f"GRAPHWELD_CACHE_SIZE is {setting!r}, but must be a size such as 500M or 8G, or 0")
    return int(float(match[1]) * _UNITS[match[2]])


def open_entry(name: str) -> BinaryIO | None:
    """The entry, which now counts as just used. Whether it is damaged is for the caller to check."""
    if not size_limit():
        return None
    flags = os.O_RDONLY | sum(getattr(os, flag, 0) for flag in ("O_NOFOLLOW", "O_NONBLOCK", "O_BINARY"))
    path = cache_folder() / name
    try:
        descriptor = os.open(path, flags)
    except OSError:
        return None
    status = os.fstat(descriptor)
    if not _is_own(status) or (os.name == "posix" and status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)):
        os.close(descriptor)
        return None
    with contextlib.suppress(OSError):
        os.utime(descriptor if os.utime in os.supports_fd else path)
    return open(descriptor, "rb")


def read_entry(name: str) -> bytes | None:
    if (file := open_entry(name)) is not None:
        with contextlib.suppress(OSError), file:
            return file.read()
    return None


def write_entry(name: str, content: bytes) -> None:
    with contextlib.suppress(OSError), new_entry(name, len(content)) as file:
        file.write(content)


@contextlib.contextmanager
def new_entry(name: str, size: int, folder: Path | None = None, limit: int | None = None) -> Iterator[BinaryIO]:
    """Yield a file for `size` bytes, which becomes the entry if the block finishes. Raises `OSError` without room."""
    folder, limit = folder or cache_folder(), size_limit() if limit is None else limit
    if not 0 < size <= limit:
        raise OSError(f"the cache has no room for {size} bytes")
    folder.mkdir(0o700, parents=True, exist_ok=True)
    used, count = _usage.get(folder, (limit, 0))
    is_large = size > limit // _MOST_FILES  # others may be adding as much
    if is_large or used + size > limit or count >= _MOST_FILES:
        used, count = _evict(folder, limit - size)
    if is_large and shutil.disk_usage(folder).free < 2 * size:
        raise OSError("the disk is nearly full")
    descriptor, partial = tempfile.mkstemp(".partial", ".graphweld-", folder)
    try:
        with open(descriptor, "wb") as file:
            yield file
        os.replace(partial, folder / name)
    except BaseException:
        with contextlib.suppress(OSError):
            os.unlink(partial)
        raise
    _usage[folder] = _evict(folder, limit) if is_large else (used + size, count + 1)


def _is_own(status: os.stat_result) -> bool:
    return stat.S_ISREG(status.st_mode) and (os.name != "posix" or status.st_uid == os.geteuid())


def _evict(folder: Path, most_bytes: int) -> tuple[int, int]:
    """Return the bytes and the number of the files that are left. Whoever has an entry open can go on reading it."""
    entries = []
    with os.scandir(folder) as listing:
        for item in listing:
            with contextlib.suppress(OSError):  # another process removed it
                if _OURS.fullmatch(item.name) and _is_own(status := item.stat(follow_symlinks=False)):
                    if item.name.endswith(".partial") and time.time() - status.st_mtime > _ABANDONED_AFTER:
                        os.unlink(item.path)
                    else:
                        entries.append((status.st_mtime_ns, status.st_size, item.path))
    entries.sort(reverse=True)
    used = sum(size for _, size, _ in entries)
    most_files = _MOST_FILES if len(entries) < _MOST_FILES else _MOST_FILES * 9 // 10
    while entries and (used > most_bytes or len(entries) > most_files):
        _, size, path = entries.pop()
        with contextlib.suppress(FileNotFoundError):
            os.unlink(path)
        used -= size
    return used, len(entries)
