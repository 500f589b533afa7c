"""NumPy's .npz and .npy files."""

import contextlib
import os
import zipfile
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from graphweld.errors import GraphweldError
from graphweld.system.file_kinds import Kind
from graphweld.system.files import write_atomically


def read_arrays(path: str | os.PathLike[str]) -> dict[str, np.ndarray] | np.ndarray:
    """The named arrays of an .npz file, or the one array of an .npy file."""
    with blaming_file(path), open(path, "rb") as file:
        start = file.read(6)
        if not (is_archive := start.startswith(b"PK")) and start != b"\x93NUMPY":
            raise GraphweldError(f"{path}: not an .npz or .npy file")
        file.seek(0)
        if not is_archive:
            return np.lib.format.read_array(file)
        with zipfile.ZipFile(file) as archive:
            return {array_name(name): np.lib.format.read_array(archive.open(name)) for name in archive.namelist()}


def array_name(member: str) -> str:
    """The name of the array in this member of an .npz file."""
    return member[:-4] if member.lower().endswith(".npy") else member


@contextlib.contextmanager
def blaming_file(path: str | os.PathLike[str]) -> Iterator[None]:
    """Turn whatever goes wrong while reading arrays into an error that names the file."""
    try:
        yield
    except GraphweldError:
        raise
    except OSError as error:
        raise GraphweldError(f"{path}: {error.strerror or error}") from error
    except Exception as error:  # zipfile, zlib and NumPy's header parser each have their own
        raise GraphweldError(f"{path}: cannot read its arrays: {error}") from error


def write_arrays(path: str | os.PathLike[str], values: Mapping[str, Any]) -> None:
    """Write an .npz file. Unlike `np.savez`, this takes any name, such as `file`, and leaves `path` as it is."""
    with write_atomically(path, Kind.ARRAYS) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in flatten(values):
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array)


def flatten(values: Mapping[str, Any]) -> Iterator[tuple[str, np.ndarray]]:
    """Plain NumPy arrays: a sequence or map becomes NAME.0, NAME.1 and so on, and an empty optional is left out."""
    for name, value in values.items():
        if isinstance(value, list | tuple | dict):
            items = value.items() if isinstance(value, dict) else enumerate(value)
            yield from flatten({f"{name}.{key}": item for key, item in items})
        elif value is not None:
            array = np.asarray(value)
            if array.dtype == object:
                array = array.astype(str)
            elif array.dtype.type.__module__ == "ml_dtypes":  # bfloat16 and narrower; the format has no name for them
                array = array.astype(np.float32)
            yield name, array
