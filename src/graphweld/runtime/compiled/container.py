"""The layout of a .gweld file: a header, tables and weights.

The tables are a JSON index and then the small arrays and indices, and are read. The weights start on a page boundary,
and are mapped. Every byte is checked on every load. The two versions differ only in the hash of the weights.
"""

import functools
import hashlib
import json
import os
import stat
import struct
from collections.abc import Callable, Mapping, Sequence
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import xxhash

from graphweld.errors import GraphweldError
from graphweld.kernels.memory import allocate
from graphweld.runtime.compiled.arrays import LINE, PAGE, ArrayReader, ArrayWriter
from graphweld.runtime.compiled.bus_errors import survive_cutting
from graphweld.system.file_kinds import COMPILED_MAGIC
from graphweld.system.mapped_files import CheckedFile, Read

VERSION = 2

_WEIGHT_HASHES: dict[int, Callable[[], Any]] = {1: hashlib.sha256, 2: xxhash.xxh3_128}
_HEADER = struct.Struct("<8sIQQQ32s32s")
_DIGEST_SIZE = 32
_CHUNK = 2**18  # stays in the cache between reading and hashing


class _Header(NamedTuple):
    magic: bytes
    version: int
    index_size: int
    tables_size: int
    weights_size: int
    weights_digest: bytes
    digest: bytes  # of the fields before it and of the tables


class Draft:
    """A file that is ready to be written."""

    def __init__(self, arrays: ArrayWriter, index: Mapping[str, Any]) -> None:
        text = json.dumps({**index, "arrays": arrays.entries}, separators=(",", ":")).encode()
        text += b" " * (-(_HEADER.size + len(text)) % LINE)
        tables = b"".join([text, *arrays.chunks("tables")])
        self._arrays, self._tables = arrays, tables + bytes(-(_HEADER.size + len(tables)) % PAGE)
        self._sizes = len(text), len(self._tables), arrays.sizes["weights"]
        self.size = _HEADER.size + len(self._tables) + arrays.sizes["weights"]

    def write(self, file: BinaryIO) -> None:
        weights = _WEIGHT_HASHES[VERSION]()
        file.write(bytes(_HEADER.size) + self._tables)
        for chunk in self._arrays.chunks("weights"):
            weights.update(chunk)
            file.write(chunk)
        fields = _HEADER.pack(COMPILED_MAGIC, VERSION, *self._sizes, weights.digest(), b"")[:-_DIGEST_SIZE]
        file.seek(0)
        file.write(fields + hashlib.sha256(fields + self._tables).digest())


def read_into_memory(file: BinaryIO, sources: Sequence[memoryview]) -> ArrayReader | None:
    """None if it is damaged. The weights get huge pages, as those that were just packed do, and need no guard."""
    try:
        header = _Header(*_HEADER.unpack(file.read(_HEADER.size)))
        if os.fstat(file.fileno()).st_size != _HEADER.size + header.tables_size + header.weights_size:
            return None
        tables = file.read(header.tables_size)
        if header.version != VERSION or not _tables_match(header, tables):
            return None
        weights, digest = allocate(header.weights_size), _WEIGHT_HASHES[VERSION]()
        for start in range(0, weights.size, _CHUNK):
            file.readinto(chunk := weights[start : start + _CHUNK])  # type: ignore[attr-defined]
            digest.update(chunk)
    except (OSError, struct.error):
        return None
    if digest.digest().ljust(_DIGEST_SIZE, b"\0") != header.weights_digest:
        return None
    weights.flags.writeable = False
    return ArrayReader(*_contents(header, tables, weights), sources)


class Reader(ArrayReader):
    """A file whose every byte has been checked. Its large arrays may be read only under `file.guard`."""

    def __init__(self, path: str) -> None:
        self.file = file = _map(path)
        start = file.read_file(_HEADER.size, 0)
        if not COMPILED_MAGIC.startswith(start[: len(COMPILED_MAGIC)]):
            pointer = start.startswith(b"version https://git-lfs")
            raise GraphweldError(f"{path}: {'a Git LFS pointer, ' if pointer else ''}not a compiled graphweld file")
        if len(start) < _HEADER.size:
            raise self._damaged("it is cut short")
        header = _Header(*_HEADER.unpack(start))
        if header.version not in _WEIGHT_HASHES:
            raise GraphweldError(
                f"{path}: damaged, or from a later graphweld: its format is {header.version}, and this is {VERSION}"
            )
        weights = _HEADER.size + header.tables_size
        if len(file) != weights + header.weights_size:
            problem = "it is cut short: " if len(file) < weights + header.weights_size else ""
            raise self._damaged(f"{problem}it has {len(file)} bytes instead of {weights + header.weights_size}")
        tables = file.read_file(header.tables_size, _HEADER.size)
        if not _tables_match(header, tables):
            raise self._damaged("the checksum of its tables does not match")
        file.matches = functools.partial(_file_matches, header)
        file.prepare_for_cutting = survive_cutting
        if not file.settle():
            raise self._damaged("the checksum of its weights does not match")
        super().__init__(*_contents(header, tables, np.frombuffer(file, np.uint8)[weights:]))

    def verify(self) -> None:
        """Read the whole file again. A disk can lose bytes without any write."""
        if not self.file.matches(self.file.read_file):
            raise self._damaged("its checksums no longer match")

    def _damaged(self, detail: str) -> GraphweldError:
        return GraphweldError(f"{self.file.path}: the file is damaged: {detail}")


def _contents(header: _Header, tables: bytes, weights: np.ndarray) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    sections = {"tables": _aligned(memoryview(tables)[header.index_size :]), "weights": weights}
    return json.loads(tables[: header.index_size]), sections


def _tables_match(header: _Header, tables: bytes) -> bool:
    digest = hashlib.sha256(_HEADER.pack(*header)[:-_DIGEST_SIZE])
    digest.update(tables)
    return digest.digest() == header.digest


def _file_matches(header: _Header, read: Read) -> bool:
    if read(_HEADER.size, 0) != _HEADER.pack(*header):
        return False
    if not _tables_match(header, read(header.tables_size, _HEADER.size)):
        return False
    digest, start = _WEIGHT_HASHES[header.version](), _HEADER.size + header.tables_size
    for offset in range(start, start + header.weights_size, _CHUNK):
        digest.update(read(_CHUNK, offset))
    return digest.digest().ljust(_DIGEST_SIZE, b"\0") == header.weights_digest


def _aligned(data: memoryview) -> np.ndarray:
    padded = np.empty(len(data) + LINE, np.uint8)
    copy = padded[-padded.ctypes.data % LINE :][: len(data)]
    copy[:] = np.frombuffer(data, np.uint8)
    copy.flags.writeable = False
    return copy


def _map(path: str) -> CheckedFile:
    try:
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode):
            raise GraphweldError(f"{path}: not a regular file")
        if status.st_size == 0:
            raise GraphweldError(f"{path}: the file is empty")
        with open(path, "rb") as file:
            return CheckedFile(file.fileno(), path)
    except FileNotFoundError as error:
        raise GraphweldError(f"{path}: no such file") from error
    except (OSError, ValueError) as error:
        raise GraphweldError(f"{path}: cannot read it: {getattr(error, 'strerror', None) or error}") from error
