"""Writing a file whole or not at all."""

import contextlib
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from graphweld.errors import GraphweldError


@contextlib.contextmanager
def write_atomically(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Yield a file that takes the place of `path` only if the block finishes."""
    target = Path(os.path.realpath(path))
    partial = target.parent / f".{secrets.token_hex(8)}.partial"
    try:
        if target.exists() and not target.is_file():  # a device or pipe must not be replaced by a file
            with target.open("wb") as file:
                yield file
            return
        with partial.open("xb") as file:
            with contextlib.suppress(OSError):  # a file that is replaced keeps its permissions
                shutil.copymode(target, partial)
            yield file
        partial.replace(target)
    except OSError as error:
        raise GraphweldError(f"cannot write {path}: {error.strerror or error}") from error
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()
