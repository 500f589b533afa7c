"""Refuses, before any work is done, to write a command's results over what it reads or over each other."""

import argparse
import os

from graphweld.errors import GraphweldError
from graphweld.system.file_kinds import Kind, refuse_other_kind

_READ = ("model", "params", "input", "data", "validation", "calibration")
_WRITTEN = {"json": Kind.REPORT, "html": Kind.REPORT, "save_calibration": Kind.CALIBRATION}
_OUTPUTS = {"run": Kind.ARRAYS, "convert": Kind.ONNX, "optimize": Kind.ONNX, "quantize": Kind.ONNX}


def check_destinations(arguments: argparse.Namespace) -> None:
    """`compile` may replace the compiled file that it reads, which loses nothing, and `batch` wants an empty folder."""
    given = {name: value for name, value in vars(arguments).items() if isinstance(value, str)}
    taken = {name: given[name] for name in _READ if name in given}
    for name, kind in (*_WRITTEN.items(), ("output", _OUTPUTS.get(arguments.command))):
        path = given.get(name, "-")
        if kind is None or path == "-":
            continue
        for other, used in taken.items():
            if _is_same_file(path, used):
                raise GraphweldError(f"{_spelled(name)} and {_spelled(other)} both name {path}. Choose another name")
        refuse_other_kind(path, kind)
        taken[name] = path


def _is_same_file(first: str, second: str) -> bool:
    if os.path.exists(first) and os.path.exists(second):
        return os.path.isfile(first) and os.path.samefile(first, second)
    return os.path.realpath(first) == os.path.realpath(second)


def _spelled(name: str) -> str:
    return "MODEL" if name == "model" else f"--{name.replace('_', '-')}"
