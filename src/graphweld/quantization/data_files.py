"""Reads samples from NumPy files, one at a time."""

import contextlib
import math
import os
import warnings
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO

import numpy as np
import onnx_ir as ir

from graphweld.errors import GraphweldError, GraphweldWarning
from graphweld.formats.arrays import array_name, blaming_file, read_arrays

_SUFFIXES = (".npy", ".npz")


class DataFiles:
    """A folder with a file for each sample, or one file whose arrays run over the samples along their first axis."""

    def __init__(self, path: str | os.PathLike[str], model: ir.Model) -> None:
        self._path = Path(path)
        self._inputs = {value.name or "": value for value in model.graph.inputs}
        self._files = [self._path]
        self._rows: int | None = None  # that each sample takes; 0 if they have one axis fewer, None for a whole file
        if self._path.is_dir():
            self._files = _sample_files(self._path)
            self._count = len(self._files)
        else:
            with self._streams() as streams:
                self._rows, self._count = self._division({name: stream.shape for name, stream in streams.items()})
            if self._rows and (left := next(iter(streams.values())).shape[0] % self._rows):
                message = f"{path}: the last {left} rows are left out, since the model takes {self._rows} at a time"
                warnings.warn(message, GraphweldWarning, stacklevel=2)
        if self._count == 0:
            what = "it has no .npz or .npy files" if self._path.is_dir() else "its arrays hold no samples"
            raise GraphweldError(f"{path} is empty: {what}")

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[dict[str, np.ndarray]]:
        if self._rows is None:
            for file in self._files:
                arrays = read_arrays(file)
                yield arrays if isinstance(arrays, dict) else {self._only_input(file): arrays}
            return
        with self._streams() as streams:
            for _ in range(self._count):
                batch = {name: stream.read(self._rows or 1) for name, stream in streams.items()}
                yield batch if self._rows else {name: array[0, ...] for name, array in batch.items()}

    def describe(self, index: int) -> str:
        """Name a sample in an error."""
        return str(self._files[index]) if self._rows is None else f"{self._path}, sample {index}"

    def _only_input(self, file: Path) -> str:
        names = [name for name, value in self._inputs.items() if not value.is_initializer()]
        if len(names) != 1:
            raise GraphweldError(f"{file} holds one array, but the inputs are {', '.join(names)}; name them in an .npz")
        return names[0]

    def _division(self, shapes: Mapping[str, tuple[int, ...]]) -> tuple[int | None, int]:
        """Return how many rows a sample takes, and how many samples there are."""
        lengths = {shape[0] if shape else None for shape in shapes.values()}
        if len(lengths) != 1 or (length := lengths.pop()) is None or not shapes.keys() <= self._inputs.keys():
            return None, int(bool(shapes))
        wanted = [self._inputs[name].shape for name in shapes]
        known = [(shape, given) for shape, given in zip(wanted, shapes.values(), strict=True) if shape is not None]
        if known and all(len(given) == len(shape) + 1 for shape, given in known):
            return 0, length
        if known and all(len(shape) < 2 for shape, _ in known):
            return None, 1
        leading = [size for shape, _ in known for size in shape[:1]]
        others = {str(size) for shape, _ in known for size in shape[1:] if not isinstance(size, int) and size.value}
        if any(str(size) in others for size in leading):  # so it is not a batch axis
            return None, 1
        rows = max((size for size in leading if isinstance(size, int)), default=1) or 1
        return (rows, length // rows) if length >= rows or length == 0 else (None, 1)

    @contextlib.contextmanager
    def _streams(self) -> Iterator[dict[str, "_Rows"]]:
        with blaming_file(self._path), contextlib.ExitStack() as stack:
            file = stack.enter_context(self._path.open("rb"))
            is_archive = file.read(2) == b"PK"
            file.seek(0)
            if not is_archive:
                rows = _Rows(file)
                yield {self._only_input(self._path): rows}
                return
            archive = stack.enter_context(zipfile.ZipFile(file))
            members = {name: stack.enter_context(archive.open(name)) for name in archive.namelist()}
            yield {array_name(name): _Rows(member) for name, member in members.items()}


def _sample_files(folder: Path) -> list[Path]:
    entries = sorted(entry for entry in folder.iterdir() if not entry.name.startswith("."))
    files = [entry for entry in entries if entry.suffix.lower() in _SUFFIXES and not entry.is_dir()]
    if files and (others := sorted(set(entries) - set(files))):
        more = f" and {len(others) - 1} more" if len(others) > 1 else ""
        message = f"{folder}: skipping {others[0].name}{more}, since only .npz and .npy files are samples"
        warnings.warn(message, GraphweldWarning, stacklevel=3)
    return files


class _Rows:
    """Reads an .npy stream a few rows at a time."""

    def __init__(self, file: IO[bytes]) -> None:
        formats = np.lib.format
        read_header = (
            formats.read_array_header_1_0 if formats.read_magic(file)[0] == 1 else formats.read_array_header_2_0
        )
        self.shape, self._by_column, self._dtype = read_header(file)
        self._file = file
        self._whole: np.ndarray | None = None

    def read(self, rows: int) -> np.ndarray:
        if not self._by_column:
            return self._take((rows, *self.shape[1:]))
        if self._whole is None:  # its rows are not stored one after another
            self._whole = self._take(self.shape[::-1]).T
        taken, self._whole = self._whole[:rows], self._whole[rows:]
        return taken

    def _take(self, shape: tuple[int, ...]) -> np.ndarray:
        return np.frombuffer(self._file.read(math.prod(shape) * self._dtype.itemsize), self._dtype).reshape(shape)
