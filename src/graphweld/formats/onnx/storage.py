"""The bytes of a model's file and of its external data."""

import contextlib
import mmap
import os
import stat
import threading
from collections.abc import Callable
from pathlib import Path

from graphweld.formats import hub
from graphweld.formats.onnx import SAME_FILE, Malformed
from graphweld.formats.onnx.snapshot import snapshot

# Below this, the memory that a mapping saves is not worth a file descriptor and a snapshot.
SMALLEST_MAPPED_FILE = 16 * 2**20

_LOOKALIKES = {
    (b"version https://git-lfs",): "a Git LFS pointer, not the file itself; fetch that with `git lfs pull`",
    (b"<!doctype", b"<html", b"<head", b"<?xml"): "an HTML or XML page, not a model; the download probably failed",
    (b"pk\x03\x04",): "a zip archive, such as a PyTorch checkpoint, not an ONNX model",
    (b"\x1f\x8b",): "a gzip archive, not an ONNX model; unpack it first",
}


def read_file(path: str | Path) -> memoryview:
    try:
        with open(path, "rb") as file:
            status = os.fstat(file.fileno())
            if stat.S_ISCHR(status.st_mode):
                raise Malformed("a device, not a file")
            if status.st_size < SMALLEST_MAPPED_FILE:
                return memoryview(file.read())
            with snapshot(file, status.st_size) or file as mapped:
                return memoryview(mmap.mmap(mapped.fileno(), 0, access=mmap.ACCESS_READ))
    except FileNotFoundError as error:
        raise Malformed("no such file") from error
    except IsADirectoryError as error:
        raise Malformed("a folder, not a file") from error
    except (OSError, ValueError) as error:
        raise Malformed(f"cannot read it: {getattr(error, 'strerror', None) or error}") from error


def read_ahead(path: str) -> Callable[[], memoryview]:
    """Begin to read a large file on another thread. Return the function that waits for it."""
    done: list[memoryview] = []

    def work() -> None:
        with contextlib.suppress(Malformed):  # reading it again reports that
            done.append(read_file(path))

    def wait() -> memoryview:
        if thread.is_alive():
            thread.join()
        return done.pop() if done else read_file(path)

    thread = threading.Thread(target=work, daemon=True)
    with contextlib.suppress(OSError, ValueError, RuntimeError):  # the last if no thread can be started
        if os.path.getsize(path) >= SMALLEST_MAPPED_FILE:
            thread.start()
    return wait


def forget_pages(data: memoryview) -> None:
    """Stop counting a mapping against this process. The system maps far more than the headers that were read."""
    if isinstance(data.obj, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED"):
        data.obj.madvise(mmap.MADV_DONTNEED)


def refuse_lookalike(data: memoryview) -> None:
    """Say what a file is, if it is one of those often found in place of a model."""
    if not data:
        raise Malformed("the file is empty")
    start = bytes(data[:256]).removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    for signatures, description in _LOOKALIKES.items():
        if start.startswith(signatures):
            raise Malformed(description)


class Storage:
    """Opens each file once, however many tensors it holds."""

    def __init__(self, data: memoryview | None = None, path: str | None = None, address: str | None = None) -> None:
        self._files = {} if data is None else {SAME_FILE: data}
        self._path = path
        self._address = address

    def read(self, location: str, offset: int, length: int) -> memoryview:
        try:
            if location not in self._files:
                self._files[location] = read_file(self._find(location))
            data = self._files[location]
            if offset + length > len(data) or len(data) < 256:
                refuse_lookalike(data)
            if offset < 0 or offset + length > len(data):
                raise Malformed(f"cut short: it has {len(data)} bytes, and {length} are needed at offset {offset}")
        except Malformed as error:
            raise Malformed(f"external data {location}: {error}") from error
        return data[offset : offset + length]

    def _find(self, location: str) -> Path:
        if self._path is None:
            raise Malformed("a model in memory has no folder to look in; load it from its path instead")
        if not location or "\0" in location:
            raise Malformed("not a file name")
        if os.path.isabs(location) or Path(os.path.normpath(location)).parts[:1] == ("..",):
            raise Malformed("it is outside the model's folder")
        if self._address is not None:
            return Path(hub.fetch_beside(self._address, location))
        # If the model is a link, its data may be beside the link or beside the target.
        folders = [Path(os.path.realpath(os.path.dirname(self._path))), Path(os.path.realpath(self._path)).parent]
        found = next((folder / location for folder in folders if os.path.exists(folder / location)), None)
        if found is None:
            raise Malformed(f"no such file in {folders[0]}")
        target = Path(os.path.realpath(found))
        if not any(target.is_relative_to(folder) for folder in [*folders, *_hub_blob_folders(folders[0])]):
            raise Malformed(f"it links to {target}, which is outside the model's folder")
        if not target.is_file():
            raise Malformed("not a regular file")
        return target


def _hub_blob_folders(folder: Path) -> list[Path]:
    """In a Hugging Face cache, every file of a snapshot is a link to a blob of its repository or of the cache."""
    repositories = [parent.parent for parent in folder.parents if parent.name == "snapshots"]
    return [Path(os.path.realpath(home / "blobs")) for found in repositories for home in (found, found.parent)]
