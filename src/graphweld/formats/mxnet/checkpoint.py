"""Finds the two files of a checkpoint, PREFIX-symbol.json and PREFIX-NNNN.params."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from graphweld.errors import GraphweldError

_SYMBOL_ENDING = re.compile(r"(-symbol)?\.json$", re.IGNORECASE)
_PARAMS_NAME = re.compile(r"(?P<prefix>.*?)(-(?P<epoch>[0-9]+))?\.params", re.IGNORECASE | re.DOTALL)


@dataclass(frozen=True)
class Checkpoint:
    symbol: Path
    params: Path | None  # None if there is none, which is fine for a graph without weights


def is_mxnet_source(path: str | os.PathLike[str]) -> bool:
    """Whether `path` is named like a symbol file or a params file, or is the prefix of a checkpoint."""
    name = os.fspath(path)
    if name.lower().endswith((".json", ".params")):
        return True
    return not os.path.isfile(name) and os.path.isfile(f"{name}-symbol.json")


def find_checkpoint(
    path: str | os.PathLike[str], params: str | os.PathLike[str] | None, epoch: int | None
) -> Checkpoint:
    if epoch is not None and (isinstance(epoch, bool) or not hasattr(epoch, "__index__") or epoch < 0):
        raise GraphweldError(f"epoch must be a whole number from 0 up, not {epoch!r}")
    if params is not None and epoch is not None:
        raise GraphweldError("params and epoch both choose the weights; give only one of them")
    name = os.fspath(path)
    if name.lower().endswith(".params"):
        if params is not None or epoch is not None:
            raise GraphweldError(f"{name} is itself a params file; name the symbol file to choose other weights")
        return Checkpoint(_symbol_beside(_existing(name)), Path(name))
    symbol = _existing(name if name.lower().endswith(".json") else f"{name}-symbol.json")
    return Checkpoint(symbol, _existing(params) if params is not None else _params_beside(symbol, epoch))


def _existing(path: str | os.PathLike[str]) -> Path:
    if not os.path.isfile(path):
        raise GraphweldError(f"{path}: {'not a file' if os.path.exists(path) else 'no such file'}")
    return Path(path)


def files_beside(path: Path, suffix: str) -> list[Path]:
    try:
        return sorted(file for file in path.parent.iterdir() if file.suffix.lower() == suffix and file.is_file())
    except OSError as error:
        raise GraphweldError(f"{path.parent}: cannot list the folder: {error.strerror}") from error


def _split_params_name(path: Path) -> tuple[str, int]:
    """The prefix and the epoch, which is -1 for a plain PREFIX.params."""
    match = _PARAMS_NAME.fullmatch(path.name)
    assert match is not None
    return match["prefix"], int(match["epoch"] or -1)


def _symbol_beside(params: Path) -> Path:
    prefix, _ = _split_params_name(params)
    for name in (f"{prefix}-symbol.json", f"{params.stem}-symbol.json", f"{prefix}.json", f"{params.stem}.json"):
        if (params.parent / name).is_file():
            return params.parent / name
    raise GraphweldError(
        f"{params} holds only weights, and {prefix}-symbol.json is not beside it; "
        "load the symbol file and name this one with params= (--params)"
    )


def _params_beside(symbol: Path, epoch: int | None) -> Path | None:
    prefix = _SYMBOL_ENDING.sub("", symbol.name)
    epochs = {}
    for file in files_beside(symbol, ".params"):
        its_prefix, its_epoch = _split_params_name(file)
        if file.stem == prefix:
            epochs[-1] = file
        elif its_prefix == prefix:
            epochs[its_epoch] = file
    if epoch is None:
        return epochs[max(epochs)] if epochs else None
    if epoch not in epochs:
        present = ", ".join(str(number) for number in sorted(epochs) if number >= 0) or "none"
        raise GraphweldError(f"{symbol.parent / prefix}-{epoch:04d}.params: no such file (epochs present: {present})")
    return epochs[epoch]
