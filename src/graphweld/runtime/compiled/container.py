"""The layout of a .gweld file: a header, tables and weights.

The tables are a JSON index and then the small arrays and indices, and are read. The weights start on a page boundary,
and are mapped. Every byte is checked on every load. The two versions differ only in the hash of the weights.
"""

import functools
import hashlib
import json
import math
import os
import stat
import struct
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import xxhash

from graphweld.errors import GraphweldError
from graphweld.operators.dtypes import dtype_named
from graphweld.runtime.compiled.bus_errors import survive_cutting
from graphweld.system.file_kinds import COMPILED_MAGIC, Kind
from graphweld.system.files import write_atomically
from graphweld.system.mapped_files import CheckedFile, Read
from graphweld.system.pages import release

VERSION = 2

_WEIGHT_HASHES: dict[int, Callable[[], Any]] = {1: hashlib.sha256, 2: xxhash.xxh3_128}
_HEADER = struct.Struct("<8sIQQQ32s32s")
_DIGEST_SIZE = 32
_PAGE = 4096
_LINE = 64
_CHUNK = 2**18  # stays in the cache between reading and hashing


class _Header(NamedTuple):
    magic: bytes
    version: int
    index_size: int
    tables_size: int
    weights_size: int
    weights_digest: bytes
    digest: bytes  # of the fields before it and of the tables


class Writer:
    """Collects arrays and gives each a number. Views of the same bytes are stored once."""

    def __init__(self) -> None:
        self._entries: list[dict[str, Any]] = []
        self._sections: dict[str, list[tuple[int, np.ndarray]]] = {"tables": [], "weights": []}
        self._sizes = {"tables": 0, "weights": 0}
        self._places: dict[tuple[int, int], tuple[str, int]] = {}

    def add_array(self, array: np.ndarray, in_tables: bool = False) -> int:
        entry: dict[str, Any] = {"dtype": array.dtype.name, "shape": array.shape}
        if array.dtype.hasobject:
            entry["strings"] = array.ravel().tolist()
        else:
            order = sorted(range(array.ndim), key=lambda axis: -array.strides[axis])
            if not array.flags.c_contiguous and array.transpose(order).flags.c_contiguous:
                array = array.transpose(order)
                entry.update(shape=array.shape, axes=np.argsort(order).tolist())
            entry["section"], entry["offset"] = self._place(np.require(array, requirements="C"), in_tables)
        self._entries.append(entry)
        return len(self._entries) - 1

    def add_bytes(self, data: bytes) -> int:
        return self.add_array(np.frombuffer(data, np.uint8), in_tables=True)

    def write(self, path: str, index: Mapping[str, Any], check: Callable[[], None] = lambda: None) -> None:
        """`check` is called once the arrays have been read, and may still stop the file by raising."""
        text = json.dumps({**index, "arrays": self._entries}, separators=(",", ":")).encode()
        text += b" " * (-(_HEADER.size + len(text)) % _LINE)
        tables = b"".join([text, *self._chunks("tables")])
        tables += bytes(-(_HEADER.size + len(tables)) % _PAGE)
        weights = _WEIGHT_HASHES[VERSION]()
        with write_atomically(path, Kind.COMPILED) as file:
            file.write(bytes(_HEADER.size) + tables)
            for chunk in self._chunks("weights"):
                weights.update(chunk)
                file.write(chunk)
            sizes = len(text), len(tables), self._sizes["weights"]
            fields = _HEADER.pack(COMPILED_MAGIC, VERSION, *sizes, weights.digest(), b"")[:-_DIGEST_SIZE]
            file.seek(0)
            file.write(fields + hashlib.sha256(fields + tables).digest())
            check()

    def _place(self, array: np.ndarray, in_tables: bool) -> tuple[str, int]:
        key = (array.ctypes.data, array.nbytes)
        if key not in self._places:
            # Wide integers are often indices, which native code must never see change.
            in_tables |= array.nbytes < _PAGE or array.dtype in (np.int32, np.int64)
            section, unit = ("tables", _LINE) if in_tables else ("weights", _PAGE)
            offset = self._sizes[section] + -self._sizes[section] % unit
            self._sections[section].append((offset, array))  # which also keeps its address from being reused
            self._sizes[section] = offset + array.nbytes
            self._places[key] = section, offset
        return self._places[key]

    def _chunks(self, section: str) -> Iterator[memoryview]:
        end = 0
        for offset, array in self._sections[section]:
            yield memoryview(bytes(offset - end))
            yield array.reshape(-1).view(np.uint8).data
            release(array)
            end = offset + array.nbytes


class Reader:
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
        self.index: dict[str, Any] = json.loads(tables[: header.index_size])
        self._sections = {
            "tables": _aligned(memoryview(tables)[header.index_size :]),
            "weights": np.frombuffer(file, np.uint8)[weights:],
        }

    def array(self, number: int) -> np.ndarray:
        entry = self.index["arrays"][number]
        if "strings" in entry:
            return np.array(entry["strings"], object).reshape(entry["shape"])
        dtype = dtype_named(entry["dtype"])
        data = self._sections[entry["section"]][entry["offset"] :][: math.prod(entry["shape"]) * dtype.itemsize]
        array = data.view(dtype).reshape(entry["shape"])
        return array.transpose(entry["axes"]) if "axes" in entry else array

    def verify(self) -> None:
        """Read the whole file again. A disk can lose bytes without any write."""
        if not self.file.matches(self.file.read_file):
            raise self._damaged("its checksums no longer match")

    def _damaged(self, detail: str) -> GraphweldError:
        return GraphweldError(f"{self.file.path}: the file is damaged: {detail}")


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
    padded = np.empty(len(data) + _LINE, np.uint8)
    copy = padded[-padded.ctypes.data % _LINE :][: len(data)]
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
