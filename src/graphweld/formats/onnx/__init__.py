"""Reads and writes ONNX files and their external data, and says what is wrong with one that cannot be read."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import numpy as np

# The location of weights inside the model's own file. No file has this name, since a path cannot hold a NUL.
SAME_FILE = "\0"


@dataclass(frozen=True)
class ExternalData:
    """What the caller gives in place of the files beside a model: tensors by name, files by location, or a folder."""

    tensors: Mapping[str, np.ndarray] = field(default_factory=dict)
    files: Mapping[str, bytes] = field(default_factory=dict)
    folder: str | None = None


class Malformed(Exception):
    """What is wrong with a model. The reader adds the file's name."""


class OutsideFolder(Malformed):
    """The model asks for a file that it has no right to, so no other engine is to be tried either."""
