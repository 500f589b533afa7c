"""Tells the kinds of file apart, so that a slip in a path never costs a model."""

import enum
import os
import re
from pathlib import Path

from graphweld.errors import GraphweldError

COMPILED_MAGIC = b"\x89GWELD\r\n"


class Kind(enum.Enum):
    COMPILED = "a compiled file"
    ONNX = "an ONNX model"
    EXTERNAL_DATA = "external data"
    MXNET_SYMBOL = "an MXNet symbol file"
    MXNET_PARAMS = "an MXNet params file"
    ARRAYS = "a file of arrays"
    CALIBRATION = "a calibration table"
    REPORT = "a report"


_MODEL_ENDINGS = {
    ".gweld": Kind.COMPILED,
    ".onnx": Kind.ONNX,
    ".params": Kind.MXNET_PARAMS,
    "-symbol.json": Kind.MXNET_SYMBOL,
}
_ENDINGS = {**_MODEL_ENDINGS, ".data": Kind.EXTERNAL_DATA, ".onnx_data": Kind.EXTERNAL_DATA, ".npz": Kind.ARRAYS}
_STARTS = {
    re.escape(COMPILED_MAGIC): Kind.COMPILED,
    rb"\x12\x01\0{14}": Kind.MXNET_PARAMS,
    rb"\x93NUMPY|PK\x03\x04.{26}[^\0]*?\.npy|PK\x05\x06": Kind.ARRAYS,
    rb"\x08[\x01-\x3f][\x12\x1a\x22\x28\x32\x3a\x42]": Kind.ONNX,  # the IR version, and the tag of a later field
}
_JSON_KEYS = {rb'"arg_nodes"\s*:': Kind.MXNET_SYMBOL, rb'"format"\s*:\s*"graphweld.calibration': Kind.CALIBRATION}


def refuse_other_kind(path: str | os.PathLike[str], kind: Kind) -> None:
    """Raise unless `kind` may be written at `path`."""
    named = _by_name(path, _MODEL_ENDINGS)
    if named not in (None, kind):
        hint = ". Its name should end in .gweld" if kind is Kind.COMPILED else ""
        raise GraphweldError(f"cannot write {kind.value} to {path}: that name is for {named.value}{hint}")
    try:
        found = _describe(Path(path), kind) if os.path.isfile(path) else None
    except OSError as error:
        raise GraphweldError(f"cannot write {path}: cannot read the file that is there: {error.strerror}") from error
    if found is not None:
        raise GraphweldError(f"cannot write {kind.value} over {path}, which is {found}. Choose another name")


def _by_name(path: str | os.PathLike[str], endings: dict[str, Kind]) -> Kind | None:
    return next((kind for ending, kind in endings.items() if os.fspath(path).lower().endswith(ending)), None)


def _describe(path: Path, wanted: Kind) -> str | None:
    """What the file is, or None if it may be replaced: it is of the kind wanted, empty, or other text."""
    with path.open("rb") as file:
        start = file.read(4096)
        named = _by_name(os.path.realpath(path), _ENDINGS)
        if not start or named is wanted is Kind.EXTERNAL_DATA:  # which may start with any bytes
            return None
        found = next((kind for pattern, kind in _STARTS.items() if re.match(pattern, start, re.DOTALL)), None)
        if found is None and re.match(rb"(\xef\xbb\xbf|\xff\xfe)?\s*{", start):
            text = (start + file.read()).replace(b"\0", b"")  # it may be in UTF-16
            found = next((kind for pattern, kind in _JSON_KEYS.items() if re.search(pattern, text)), None)
    if found := found or named:
        return None if found is wanted else found.value
    return "a binary file of another kind" if re.search(rb"[\0-\x08\x0e-\x1a]", start) else None
