"""The layout of a .gweld file: a header, tables and weights.

The tables are a JSON index and then the small arrays. They and the header are checked on every load.
The weights start on a page boundary and are mapped. Only `verify` reads them all.
"""

import hashlib
import json
import math
import mmap
import os
import stat
import struct
import weakref
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from graphweld.errors import GraphweldError
from graphweld.operators.dtypes import dtype_named
from graphweld.system.files import write_atomically
from graphweld.system.pages import release

MAGIC = b"\x89GWELD\r\n"
VERSION = 1

_HEADER = struct.Struct("<8sIQQQ32s32s")
_DIGEST_SIZE = 32
_PAGE = 4096
_LINE = 64
_CHUNK = 2**23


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

    def add_array(self, array: np.ndarray, always_checked: bool = False) -> int:
        entry: dict[str, Any] = {"dtype": array.dtype.name, "shape": array.shape}
        if array.dtype.hasobject:
            entry["strings"] = array.ravel().tolist()
        else:
            order = sorted(range(array.ndim), key=lambda axis: -array.strides[axis])
            if not array.flags.c_contiguous and array.transpose(order).flags.c_contiguous:
                array = array.transpose(order)
                entry.update(shape=array.shape, axes=np.argsort(order).tolist())
            entry["section"], entry["offset"] = self._place(np.require(array, requirements="C"), always_checked)
        self._entries.append(entry)
        return len(self._entries) - 1

    def add_bytes(self, data: bytes) -> int:
        return self.add_array(np.frombuffer(data, np.uint8), always_checked=True)

    def write(self, path: str, index: Mapping[str, Any]) -> None:
        text = json.dumps({**index, "arrays": self._entries}, separators=(",", ":")).encode()
        text += b" " * (-(_HEADER.size + len(text)) % _LINE)
        tables = b"".join([text, *self._chunks("tables")])
        tables += bytes(-(_HEADER.size + len(tables)) % _PAGE)
        weights = hashlib.sha256()
        with write_atomically(path) as file:
            file.write(bytes(_HEADER.size) + tables)
            for chunk in self._chunks("weights"):
                weights.update(chunk)
                file.write(chunk)
            sizes = len(text), len(tables), self._sizes["weights"]
            fields = _HEADER.pack(MAGIC, VERSION, *sizes, weights.digest(), b"")[:-_DIGEST_SIZE]
            file.seek(0)
            file.write(fields + hashlib.sha256(fields + tables).digest())

    def _place(self, array: np.ndarray, always_checked: bool) -> tuple[str, int]:
        key = (array.ctypes.data, array.nbytes)
        if key not in self._places:
            section, unit = ("tables", _LINE) if always_checked or array.nbytes < _PAGE else ("weights", _PAGE)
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
    """A mapped file whose header and tables have been checked."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._descriptor, mapping = _map(path)
        weakref.finalize(self, os.close, self._descriptor)
        self._written = os.fstat(self._descriptor).st_mtime_ns
        self._data = data = np.frombuffer(mapping, np.uint8)
        if bytes(data[: len(MAGIC)]) != MAGIC[: len(data)]:
            pointer = bytes(data[:64]).startswith(b"version https://git-lfs")
            raise GraphweldError(f"{path}: {'a Git LFS pointer, ' if pointer else ''}not a compiled graphweld file")
        if len(data) < _HEADER.size:
            raise self.damaged("it is cut short")
        self._header = header = _Header(*_HEADER.unpack_from(data.data))
        if header.version != VERSION:
            raise GraphweldError(
                f"{path}: damaged, or from a later graphweld: its format is {header.version}, and this is {VERSION}"
            )
        weights = _HEADER.size + header.tables_size
        if len(data) != weights + header.weights_size:
            problem = "it is cut short: " if len(data) < weights + header.weights_size else ""
            raise self.damaged(f"{problem}it has {len(data)} bytes instead of {weights + header.weights_size}")
        if not self._tables_match():
            raise self.damaged("the checksum of its tables does not match")
        tables = _HEADER.size + header.index_size
        self.index: dict[str, Any] = json.loads(bytes(data[_HEADER.size : tables]))
        self._sections = {"tables": data[tables:weights], "weights": data[weights:]}

    def array(self, number: int) -> np.ndarray:
        entry = self.index["arrays"][number]
        if "strings" in entry:
            return np.array(entry["strings"], object).reshape(entry["shape"])
        dtype = dtype_named(entry["dtype"])
        data = self._sections[entry["section"]][entry["offset"] :][: math.prod(entry["shape"]) * dtype.itemsize]
        array = data.view(dtype).reshape(entry["shape"])
        return array.transpose(entry["axes"]) if "axes" in entry else array

    def verify_weights(self) -> None:
        if not self._weights_match():
            raise self.damaged("the checksum of its weights does not match")

    def check_unchanged(self) -> None:
        """Refuse to go on after a write into the file: the mapping would give other weights, or crash past its end."""
        status = os.fstat(self._descriptor)
        if status.st_size == len(self._data):
            if status.st_mtime_ns == self._written:
                return
            if self._tables_match() and self._weights_match():  # only touched, or given the same bytes
                self._written = status.st_mtime_ns
                return
        raise GraphweldError(
            f"{self.path} was written into while this session had it open. Compile it again, "
            "and replace such a file by a rename, as session.save does"
        )

    def damaged(self, detail: str) -> GraphweldError:
        return GraphweldError(f"{self.path}: the file is damaged: {detail}")

    def _tables_match(self) -> bool:
        digest = hashlib.sha256(self._data[: _HEADER.size - _DIGEST_SIZE].data)
        digest.update(self._data[_HEADER.size :][: self._header.tables_size].data)
        return digest.digest() == self._header.digest

    def _weights_match(self) -> bool:
        digest, weights = hashlib.sha256(), self._sections["weights"]
        for start in range(0, len(weights), _CHUNK):
            chunk = weights[start : start + _CHUNK]
            digest.update(chunk.data)
            release(chunk)
        return digest.digest() == self._header.weights_digest


def _map(path: str) -> tuple[int, mmap.mmap]:
    """Also return a descriptor, which stays with this file when another takes its name."""
    try:
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode):
            raise GraphweldError(f"{path}: not a regular file")
        if status.st_size == 0:
            raise GraphweldError(f"{path}: the file is empty")
        with open(path, "rb") as file:
            mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            return os.dup(file.fileno()), mapping
    except FileNotFoundError as error:
        raise GraphweldError(f"{path}: no such file") from error
    except (OSError, ValueError) as error:
        raise GraphweldError(f"{path}: cannot read it: {getattr(error, 'strerror', None) or error}") from error
