"""What calibration learns about each tensor, and the file that keeps it."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from graphweld.errors import GraphweldError
from graphweld.quantization.fingerprints import fingerprint, layers_fingerprint
from graphweld.quantization.layers import as_layer
from graphweld.quantization.scales import Range
from graphweld.system.file_kinds import Kind
from graphweld.system.files import write_atomically

_FORMAT = "graphweld-calibration"
_VERSION = 2


@dataclass(frozen=True)
class Entry:
    """The range is that of the tensor over its divisors. The means are those of its channels, undivided."""

    range: Range
    means: np.ndarray | None = None
    divisors: np.ndarray | None = None


@dataclass(frozen=True)
class Table:
    method: str
    samples: int
    entries: dict[str, Entry]
    origin: tuple[int, str] | None = None  # a file's version and fingerprint, which saving it again must not improve


def save_table(table: Table, model: ir.Model, path: str | os.PathLike[str]) -> None:
    tensors = {
        name: {"range": list(entry.range)}
        | {key: array.tolist() for key in ("means", "divisors") if (array := getattr(entry, key)) is not None}
        for name, entry in table.entries.items()
    }
    version, made_for = table.origin or (_VERSION, fingerprint(model))
    head = {"format": _FORMAT, "version": version, "model": made_for}
    text = json.dumps(head | {"method": table.method, "samples": table.samples, "tensors": tensors})
    with write_atomically(path, Kind.CALIBRATION) as file:
        file.write(text.encode() + b"\n")


def load_table(path: str | os.PathLike[str], model: ir.Model, folded: ir.Model) -> Table:
    """Read a table, and check that it was made for `model`, from which `folded` was derived."""
    try:
        stored = json.loads(Path(path).read_bytes())
    except OSError as error:
        raise GraphweldError(f"cannot read {path}: {error.strerror or error}") from error
    except (ValueError, RecursionError) as error:
        raise GraphweldError(f"{path} is not a calibration table: {error}") from error
    if not isinstance(stored, dict) or stored.get("format") != _FORMAT:
        raise GraphweldError(f"{path} is not a calibration table")
    if (version := stored.get("version")) not in (1, _VERSION):
        raise GraphweldError(f"{path} is a table of version {version!r}; this release reads 1 and {_VERSION}")
    if stored.get("model") != (layers_fingerprint(folded) if version == 1 else fingerprint(model)):
        raise GraphweldError(f"{path} was calibrated for another model")
    try:
        entries = {name: _read_entry(name, entry) for name, entry in stored["tensors"].items()}
        table = Table(str(stored["method"]), int(stored["samples"]), entries, (version, stored["model"]))
        _check_channels(table, folded)
    except KeyError as error:
        raise GraphweldError(f"calibration table {path} is damaged: it lacks the field {error}") from error
    except (AttributeError, OverflowError, TypeError, ValueError) as error:
        raise GraphweldError(f"calibration table {path} is damaged: {error}") from error
    return table


def checked_range(bounds: Any) -> Range:
    """Raise ValueError or TypeError unless this is a low and a high number that float32 can hold."""
    low, high = (float(bound) for bound in bounds)
    largest = float(np.finfo(np.float32).max)
    if not -largest <= low <= high <= largest:
        raise ValueError(f"({low}, {high}) is not a finite range")
    return low, high


def _read_entry(name: str, stored: dict[str, Any]) -> Entry:
    means, divisors = (np.array(stored[key], np.float32) if key in stored else None for key in ("means", "divisors"))
    finite = all(array is None or np.isfinite(array).all() for array in (means, divisors))
    if not finite or (divisors is not None and (divisors <= 0).any()):
        raise ValueError(f"tensor {name} has impossible means or divisors")
    return Entry(checked_range(stored["range"]), means, divisors)


def _check_channels(table: Table, model: ir.Model) -> None:
    for layer in filter(None, map(as_layer, model.graph)):
        if (entry := table.entries.get(layer.data.name or "")) is not None:
            for array in (entry.means, entry.divisors):
                if array is not None and array.shape != (layer.input_channels,):
                    raise ValueError(f"tensor {layer.data.name} has {layer.input_channels} channels")
