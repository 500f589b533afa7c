"""An ONNX file that is known by its contents."""

from __future__ import annotations

import json
import os
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import xxhash

from graphweld.errors import GraphweldError
from graphweld.formats import hub
from graphweld.formats.mxnet import is_mxnet_source
from graphweld.formats.onnx import SAME_FILE, Malformed
from graphweld.formats.onnx.storage import Storage
from graphweld.runtime.cached.keys import key_of
from graphweld.runtime.compiled import is_compiled
from graphweld.system.cache import read_entry, size_limit, write_entry
from graphweld.system.caching import cached_property
from graphweld.system.mapped_files import PreservedFile
from graphweld.system.pages import release

if TYPE_CHECKING:
    import onnx_ir as ir

_CHUNK = 8 << 20
# Files here are in memory, which may be where their owner wants them to stay.
_NOT_ON_DISK = ("/dev/", "/run/")


class Outline(NamedTuple):
    """What is asked of a model before it is compiled."""

    constants: list[str]
    axes: dict[str, list[tuple[str, str] | None]]  # of each input: the name and the denotation of each free axis
    operators: list[str]  # those outside the standard domain


def outline_of(model: ir.Model) -> Outline:
    from graphweld.graph.queries import all_graphs, named_constants

    axes = {
        str(value.name): [
            None if isinstance(axis, int) else (axis.value or "", shape.get_denotation(index) or "")
            for index, axis in enumerate(shape)
        ]
        for value in model.graph.inputs
        if (shape := value.shape) is not None
    }
    operators = {f"{node.domain}::{node.op_type}" for graph in all_graphs(model) for node in graph if node.domain}
    return Outline([str(value.name) for value in named_constants(model)], axes, sorted(operators))


def open_model_file(source: object) -> ModelFile | None:
    """None for a source whose program is not kept. That includes whatever came from memory, as it may be a secret."""
    setting = os.environ.get("GRAPHWELD_CACHE_PROGRAMS", "")
    if setting not in ("", "0", "1"):
        raise GraphweldError(f"GRAPHWELD_CACHE_PROGRAMS is {setting!r}, but must be 0 or 1")
    if setting == "0" or not isinstance(source, str | os.PathLike) or not size_limit():
        return None
    path = os.fsdecode(source)
    if is_compiled(path) or is_mxnet_source(path):
        return None
    if not hub.is_address(path):
        real = os.path.realpath(path) if os.path.isfile(path) else ""
        if not os.path.isfile(real) or real.startswith(_NOT_ON_DISK):
            return None
    return ModelFile(path)


class ModelFile:
    """The file and its external data are opened once, so what is hashed is what is compiled, whoever writes to them."""

    def __init__(self, path: str) -> None:
        self._path, self._storage = path, Storage()
        self._loaded: list[ir.Model] = []
        try:
            self._own_digest = _digest(self._storage.open_model(path))
        except Malformed as error:
            raise GraphweldError(f"{path}: {error}") from error
        name = f"{key_of(self._own_digest)}.gw-outline"
        if (recalled := self._recall(name)) is None:
            self._loaded.append(self._read(merged := list[str]()))
            outline = outline_of(self._loaded[0])
            outline.constants.extend(merged)
            recalled = outline, [key for key in self._storage.files if key != SAME_FILE]
            self.check()
            text = json.dumps(recalled).encode()
            write_entry(name, _seal(name, text) + text)
        self.outline, locations = recalled
        self.contents = [self._storage.files[key] for key in (SAME_FILE, *locations)]

    @cached_property
    def digests(self) -> list[str]:
        return [self._own_digest, *map(_digest, self.contents[1:])]

    @property
    def mappings(self) -> list[PreservedFile]:
        return [data.obj for data in self._storage.files.values() if isinstance(data.obj, PreservedFile)]

    def load(self, as_written: bool = True) -> ir.Model:
        """Return a model that the caller may edit. Unless it is `as_written`, repeated constants are merged."""
        if as_written:
            self.forget_model()
            return self._read(None)
        try:
            return self._loaded.pop()
        except IndexError:
            return self._read([])

    def forget_model(self) -> None:
        self._loaded.clear()

    def check(self) -> None:
        for mapping in self.mappings:
            mapping.check()

    def _read(self, merged: list[str] | None) -> ir.Model:
        from graphweld.formats.onnx.reader import read_stored

        self.check()
        return read_stored(self._storage, self._path, merged)

    def _recall(self, name: str) -> tuple[Outline, list[str]] | None:
        content = read_entry(name) or b""
        if content[:16] != _seal(name, content[16:]):
            return None
        (constants, axes, operators), locations = json.loads(content[16:])
        try:
            for location in locations:
                self._storage.read(location, 0, 0)
        except Malformed:  # the reader will say what is wrong
            return None
        axes = {key: [axis and tuple(axis) for axis in shape] for key, shape in axes.items()}
        return Outline(constants, axes, operators), locations


def _seal(name: str, text: bytes) -> bytes:
    return xxhash.xxh3_128_digest(name.encode() + text)


def _digest(data: memoryview) -> str:
    digest = xxhash.xxh3_128()
    for start in range(0, len(data), _CHUNK):
        digest.update(chunk := data[start : start + _CHUNK])
        release(np.frombuffer(chunk, np.uint8))
    return digest.hexdigest()
