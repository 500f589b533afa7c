"""The bytes of a model's file and of its external data."""

import mmap
import os
import stat
from pathlib import Path
from typing import BinaryIO

import numpy as np

from graphweld.formats import hub
from graphweld.formats.onnx import SAME_FILE, ExternalData, Malformed, OutsideFolder
from graphweld.system.files import read_whole
from graphweld.system.mapped_files import PreservedFile

# Below this, the memory that a mapping saves is not worth its file descriptors.
SMALLEST_MAPPED_FILE = 16 * 2**20

_LOOKALIKES = {
    (b"version https://git-lfs",): "a Git LFS pointer, not the file itself; fetch that with `git lfs pull`",
    (b"<!doctype", b"<html", b"<head", b"<?xml"): "an HTML or XML page, not a model; the download probably failed",
    (b"pk\x03\x04",): "a zip archive, such as a PyTorch checkpoint, not an ONNX model",
    (b"\x1f\x8b",): "a gzip archive, not an ONNX model; unpack it first",
}


def _read_file(path: str | Path) -> memoryview:
    """Return bytes that no later write into the file changes."""
    try:
        with open(path, "rb") as file:
            status = os.fstat(file.fileno())
            if stat.S_ISCHR(status.st_mode):
                raise Malformed("a device, not a file")
            if status.st_size < SMALLEST_MAPPED_FILE:
                return memoryview(read_whole(file, lambda file: file.read()))
            try:
                return memoryview(PreservedFile(file.fileno(), str(path)))
            except OSError:  # without a lease, only a copy is safe
                return read_whole(file, _read_large)
    except FileNotFoundError as error:
        raise Malformed("no such file") from error
    except IsADirectoryError as error:
        raise Malformed("a folder, not a file") from error
    except (OSError, ValueError) as error:
        raise Malformed(f"cannot read it: {getattr(error, 'strerror', None) or error}") from error


def _read_large(file: BinaryIO) -> memoryview:
    """NumPy asks for huge pages, which fill faster than those of `bytes`."""
    return np.fromfile(file, np.uint8).data.toreadonly()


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

    def __init__(self, external: ExternalData | None = None) -> None:
        self.external = external or ExternalData()
        self.files = {os.path.normpath(name): memoryview(data) for name, data in self.external.files.items()}
        self._path: str | None = None
        self._origin: hub.Download | None = None

    def open_model(self, source: str | bytes) -> memoryview:
        if isinstance(source, str):
            self._origin = hub.fetch(source) if hub.is_address(source) else None
            self._path = self._origin.path if self._origin else source
            self.files[SAME_FILE] = _read_file(self._path)
        else:
            self.files[SAME_FILE] = memoryview(source)
        return self.files[SAME_FILE]

    def read(self, location: str, offset: int, length: int) -> memoryview:
        try:
            if (key := os.path.normpath(location) if location != SAME_FILE else location) not in self.files:
                self.files[key] = _read_file(self._find(location))
            data = self.files[key]
            if offset + length > len(data) or len(data) < 256:
                refuse_lookalike(data)
            if offset < 0 or offset + length > len(data):
                raise Malformed(f"cut short: it has {len(data)} bytes, and {length} are needed at offset {offset}")
        except Malformed as error:
            raise type(error)(f"external data {location}: {error}") from error
        return data[offset : offset + length]

    def _find(self, location: str) -> Path:
        model = (
            os.path.join(self.external.folder, "model") if self._path is None and self.external.folder else self._path
        )
        if model is None:
            raise Malformed("a model in memory has no folder to look in; load it from its path instead")
        if not location or "\0" in location:
            raise Malformed("not a file name")
        if os.path.isabs(location) or Path(os.path.normpath(location)).parts[:1] == ("..",):
            raise OutsideFolder("it is outside the model's folder")
        if self._origin is not None:
            return Path(self._origin.beside(location))
        # If the model is a link, its data may be beside the link or beside the target.
        folders = [Path(os.path.realpath(os.path.dirname(model))), Path(os.path.realpath(model)).parent]
        found = next((folder / location for folder in folders if os.path.exists(folder / location)), None)
        if found is None:
            raise Malformed(f"no such file in {folders[0]}")
        target = Path(os.path.realpath(found))
        if not any(target.is_relative_to(folder) for folder in [*folders, *_hub_blob_folders(folders[0])]):
            raise OutsideFolder(f"it links to {target}, which is outside the model's folder")
        if not target.is_file():
            raise Malformed("not a regular file")
        return target


def _hub_blob_folders(folder: Path) -> list[Path]:
    """In a Hugging Face cache, every file of a snapshot is a link to a blob of its repository or of the cache."""
    repositories = [parent.parent for parent in folder.parents if parent.name == "snapshots"]
    return [Path(os.path.realpath(home / "blobs")) for found in repositories for home in (found, found.parent)]
