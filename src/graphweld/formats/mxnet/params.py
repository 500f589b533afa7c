"""Reads params files: MXNet's own container in every version, and the .npz form of MXNet 2."""

import math
import os
import struct
import zipfile
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from tokenize import TokenError
from typing import IO, TypeVar

import numpy as np

from graphweld.errors import GraphweldError
from graphweld.formats.arrays import array_name
from graphweld.formats.mxnet.attributes import DTYPES
from graphweld.system.files import read_whole

_LIST_MAGIC = 0x112
_V1, _V2, _V3 = 0xF993FAC8, 0xF993FAC9, 0xF993FACA
_DENSE, _ROW_SPARSE, _CSR = range(3)
_HIGHEST_RANK = 32
_LARGEST_EXPANSION = 2**33  # bytes; a few bytes of sparse data can claim any dense size
_SMALLEST_RECORD = 4  # a null array of version 0

T = TypeVar("T")
Shape = tuple[int, ...]


def read_params(path: Path) -> dict[str, np.ndarray]:
    """The file's arrays, all dense, by name without `arg:` or `aux:`. Arrays without names are called #0, #1..."""
    try:
        with path.open("rb") as file:
            stored = read_whole(file, _read_either)
    except OSError as error:
        raise GraphweldError(f"{path}: cannot read the file: {error.strerror or error}") from error
    except ValueError as error:
        raise GraphweldError(f"{path}: {error}") from error
    return {name[4:] if name.startswith(("arg:", "aux:")) else name: array for name, array in stored.items()}


def _read_either(file: IO[bytes]) -> dict[str, np.ndarray]:
    is_zip = file.read(2) == b"PK"
    file.seek(0)
    return _read_zip(file) if is_zip else _Container(file).read()


@dataclass(frozen=True)
class _Block:
    """Where a run of elements lies in the file."""

    offset: int
    dtype: np.dtype
    shape: Shape


@dataclass(frozen=True)
class _Record:
    storage: int
    shape: Shape
    blocks: list[_Block]  # the values, then any index arrays


class _Container:
    """Walks all the headers before it reads any data, so that a damaged file is refused at once."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._size = os.fstat(file.fileno()).st_size

    def read(self) -> dict[str, np.ndarray]:
        if self._size < 24 or self._unpack("<QQ")[0] != _LIST_MAGIC:
            self._file.seek(0)
            if self._file.read(23) == b"version https://git-lfs":
                raise ValueError("this is a Git LFS pointer, not the weights; run `git lfs pull`")
            raise ValueError("not an MXNet params file, or one cut short within its header")
        (count,) = self._unpack("<Q")
        if count * _SMALLEST_RECORD > self._size:
            raise ValueError(f"it claims {count} arrays, more than its {self._size} bytes can hold")
        # The names come last, so until then an array has only its number.
        records = [_naming(f"array {index + 1} of {count}", self._record) for index in range(count)]
        names = _naming("the list of array names", self._names, count)
        return {
            name: _naming(f"array {name}", self._array, record)
            for name, record in zip(names, records, strict=True)
            if record is not None
        }

    def _take(self, length: int) -> bytes:
        self._require(length)
        return self._file.read(length)

    def _require(self, length: int, what: str = "it") -> None:
        left = self._size - self._file.tell()
        if length > left:
            raise ValueError(f"{what} needs {length} bytes and only {left} are left; the file is cut short or damaged")

    def _unpack(self, layout: str) -> tuple[int, ...]:
        return struct.unpack(layout, self._take(struct.calcsize(layout)))

    def _shape(self, rank: int | None = None, code: str = "q") -> Shape | None:
        """None is a shape that is not known."""
        if rank is None:
            (rank,) = self._unpack("<i")
        if not -1 <= rank <= _HIGHEST_RANK:
            raise ValueError(f"its rank of {rank} is impossible")
        shape = self._unpack(f"<{max(rank, 0)}{code}")
        if min(shape, default=0) < -1:
            raise ValueError(f"its shape {shape} has a negative size")
        return None if rank == -1 or -1 in shape else shape

    def _known_shape(self) -> Shape:
        shape = self._shape()
        if shape is None:
            raise ValueError("a part of it has no shape")
        return shape

    def _dtype(self) -> np.dtype:
        (code,) = self._unpack("<i")
        if not 0 <= code < len(DTYPES):
            raise ValueError(f"its type code {code} is unknown")
        return DTYPES[code]

    def _record(self) -> _Record | None:
        (magic,) = self._unpack("<I")
        storage = self._unpack("<i")[0] if magic in (_V2, _V3) else _DENSE
        if storage not in (_DENSE, _ROW_SPARSE, _CSR):
            raise ValueError(f"its storage type {storage} is unknown")
        values_shape = None if storage == _DENSE else self._known_shape()
        shape = self._shape() if magic in (_V1, _V2, _V3) else self._shape(magic, "I")
        if shape is None or (not shape and magic != _V3):
            return None
        self._take(8)  # the device it was saved from
        parts = [(self._dtype(), shape if values_shape is None else values_shape)]
        parts += [(self._dtype(), self._known_shape()) for _ in range(storage)]  # row-sparse has one index, CSR two
        return _Record(storage, shape, [self._skip_block(*part) for part in parts])

    def _skip_block(self, dtype: np.dtype, shape: Shape) -> _Block:
        block = _Block(self._file.tell(), dtype, shape)
        length = math.prod(shape) * dtype.itemsize
        self._require(length, f"its shape {shape} of {dtype}")
        self._file.seek(length, os.SEEK_CUR)
        return block

    def _names(self, count: int) -> list[str]:
        (listed,) = self._unpack("<Q")
        if listed == 0:
            return [f"#{index}" for index in range(count)]
        if listed != count:
            raise ValueError(f"it has {listed} names for {count} arrays")
        return [self._take(self._unpack("<Q")[0]).decode(errors="replace") for _ in range(count)]

    def _array(self, record: _Record) -> np.ndarray:
        parts = []
        for block in record.blocks:
            part = np.empty(math.prod(block.shape), block.dtype)
            self._file.seek(block.offset)
            if self._file.readinto(part.view(np.uint8)) != part.nbytes:  # type: ignore[attr-defined]
                raise ValueError("the file shrank while it was being read")
            parts.append(part.reshape(block.shape))
        if record.storage == _DENSE:
            return parts[0]
        return _from_rows(record.shape, *parts) if record.storage == _ROW_SPARSE else _from_csr(record.shape, *parts)


def _naming(subject: str, read: Callable[..., T], *arguments: object) -> T:
    try:
        return read(*arguments)
    except (ValueError, MemoryError) as error:
        raise ValueError(f"{subject}: {error}") from error


def _zeros(shape: Shape, dtype: np.dtype) -> np.ndarray:
    if math.prod(shape) * dtype.itemsize > _LARGEST_EXPANSION:
        raise ValueError(f"its shape {shape} is too large to make dense")
    return np.zeros(shape, dtype)


def _check_indices(indices: np.ndarray, count: int, limit: int) -> None:
    if indices.dtype.kind not in "iu" or indices.shape != (count,):
        raise ValueError("its sparse indices do not match its values")
    if count and not 0 <= indices.min() <= indices.max() < limit:
        raise ValueError("a sparse index is out of range")


def _from_rows(shape: Shape, values: np.ndarray, rows: np.ndarray) -> np.ndarray:
    dense = _zeros(shape, values.dtype)
    if values.size:
        if not shape or values.ndim != len(shape) or values.shape[1:] != shape[1:]:
            raise ValueError(f"its stored rows {values.shape} do not fit its shape {shape}")
        _check_indices(rows, len(values), shape[0])
        dense[rows] = values
    return dense


def _from_csr(shape: Shape, values: np.ndarray, pointers: np.ndarray, columns: np.ndarray) -> np.ndarray:
    if len(shape) != 2:
        raise ValueError(f"a CSR array is a matrix, not of shape {shape}")
    dense = _zeros(shape, values.dtype)
    if values.size:
        _check_indices(pointers, shape[0] + 1, values.size + 1)
        _check_indices(columns, values.size, shape[1])
        counts: np.ndarray = np.diff(pointers.astype(np.int64))
        if counts.min(initial=0) < 0 or counts.sum() != values.size:
            raise ValueError("its row pointers do not match its values")
        dense[np.repeat(np.arange(shape[0]), counts), columns] = values.ravel()
    return dense


def _read_zip(file: IO[bytes]) -> dict[str, np.ndarray]:
    try:
        with zipfile.ZipFile(file) as archive:
            members = {}
            for member in archive.infolist():
                name = array_name(member.filename)
                members[name] = _naming(f"array {name}", _read_member, archive, member)
    except (zipfile.BadZipFile, NotImplementedError) as error:
        raise ValueError(f"its zip archive is cut short or damaged: {error}") from error
    # A sparse array is a folder of members, one of which is its format.
    for name in [key.removesuffix("/format") for key in members if key.endswith("/format")]:
        parts = {key[len(name) + 1 :]: members.pop(key) for key in list(members) if key.startswith(f"{name}/")}
        members[name] = _naming(f"array {name}", _from_members, parts)
    return members


def _read_member(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> np.ndarray:
    try:
        with archive.open(member) as stream:
            is_first_version = np.lib.format.read_magic(stream) == (1, 0)
            read_header = (
                np.lib.format.read_array_header_1_0 if is_first_version else np.lib.format.read_array_header_2_0
            )
            shape, _, dtype = read_header(stream)
            if math.prod(shape) * dtype.itemsize > member.file_size:
                raise ValueError(f"its shape {shape} of {dtype} exceeds the {member.file_size} bytes stored")
            stream.seek(0)
            array = np.lib.format.read_array(stream, allow_pickle=False)
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, SyntaxError, TokenError, TypeError) as error:
        raise ValueError(f"it is damaged: {error}") from error
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def _from_members(parts: dict[str, np.ndarray]) -> np.ndarray:
    try:
        shape = tuple(int(size) for size in parts["shape"].ravel())
        if "indptr" in parts:
            return _from_csr(shape, parts["data"], parts["indptr"], parts["indices"])
        return _from_rows(shape, parts["data"], parts["indices"])
    except KeyError as error:
        raise ValueError(f"it is sparse and has no member {error}") from error
