"""Saves a session as a .gweld file, and opens one without compiling.

The index has two parts. `portable` is a model and how to compile it, and every later release must read it.
`native` is the Program, packed weights and machine code, for one release on one kind of CPU.
"""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

import graphweld
from graphweld.errors import GraphweldError
from graphweld.kernels.machine import fingerprint
from graphweld.kernels.nodes import every_node
from graphweld.kernels.store import Store
from graphweld.operators import Operator, lookup, record_of
from graphweld.runtime.compiled.arrays import ArrayReader, ArrayWriter
from graphweld.runtime.compiled.codec import decode_program, encode_program
from graphweld.runtime.compiled.container import Draft, Reader
from graphweld.runtime.engine import Engine
from graphweld.system.file_kinds import Kind
from graphweld.system.files import write_atomically
from graphweld.system.sources import source_digest

if TYPE_CHECKING:
    import onnx_ir as ir

    from graphweld.runtime.recipe import Recipe

SUFFIX = ".gweld"


def is_compiled(source: object) -> bool:
    """Only the name counts, so that a file passed off as an ONNX model can never bring machine code in."""
    return isinstance(source, str | os.PathLike) and os.fsdecode(source).lower().endswith(SUFFIX)


def portable_model(path: str | os.PathLike[str]) -> ir.Model:
    """Return the ONNX model inside a compiled file, with weights of its own."""
    compiled = CompiledFile(os.fsdecode(path))
    return compiled.file.guard(lambda: compiled.recipe(copy=True).model)


def save_compiled(
    path: str, recipe: Recipe, engine: Engine, constant_names: Sequence[str], check: Callable[[], None]
) -> None:
    from graphweld.runtime.compiled.portable import encode_model

    writer, store = ArrayWriter(), engine.store
    index: dict[str, Any] = {"native": None}
    # A plug-in is Python code, which only a new compile can find again.
    if not engine.plugins:
        index["native"] = {
            "release": graphweld.__version__,
            "machine": fingerprint(),
            "runtime": source_digest(),
            "operators": _custom_operators(engine),
            **encode_engine(engine, store.packed, writer),
        }
    index["portable"] = {
        "model": writer.add_bytes(encode_model(recipe.model, writer)),
        "precision": store.precision,
        "tune": store.tune,
        "constant_names": list(constant_names),
        "switches": sorted(store.disabled),
        **_encode_recipe(path, recipe),
        "original": None,
    }
    if recipe.original is not None:
        with contextlib.suppress(GraphweldError):  # then the file takes only inputs that agree with its axis names
            fields = _encode_recipe(path, recipe.original)
            model = writer.add_bytes(encode_model(recipe.original.model, writer))
            index["portable"]["original"] = {"model": model, **fields}
    draft = Draft(writer, index)
    with write_atomically(path, Kind.COMPILED) as file:
        draft.write(file)
        check()


def encode_engine(engine: Engine, packed: Mapping[str, np.ndarray], writer: ArrayWriter) -> dict[str, Any]:
    # The tables are copied first, because a run on another thread may add to them.
    return {
        "program": writer.add_bytes(encode_program(engine.program, writer)),
        "packed": {key: writer.add_array(array) for key, array in dict(packed).items()},
        "code": {key: writer.add_bytes(code) for key, code in sorted(dict(engine.store.code).items())},
    }


def decode_engine(fields: Mapping[str, Any], reader: ArrayReader, store: Store) -> Engine:
    store.packed.update((key, reader.array(number)) for key, number in fields["packed"].items())
    store.code.update((key, reader.data(number)) for key, number in fields["code"].items())
    return Engine(decode_program(reader.data(fields["program"]), reader), store, {})


def _custom_operators(engine: Engine) -> dict[str, list[bool]]:
    operators = (record_of(node.op) for node in every_node(engine.program.graph.nodes) if node.body is None)
    return {operator.name: _traits(operator) for operator in operators if operator.is_custom}


def _traits(operator: Operator) -> list[bool]:
    """What decides how the graph around a custom operator is grouped."""
    return [bool(item) for item in (operator.compute, operator.formula, operator.random, operator.data_dependent)]


def _encode_recipe(path: str, recipe: Recipe) -> dict[str, Any]:
    fields = {"backend": recipe.backend, "disable": recipe.disable, "options": recipe.options, "unused": recipe.unused}
    try:
        return json.loads(json.dumps(fields))
    except (TypeError, ValueError) as error:
        raise GraphweldError(
            f"cannot write {path}: with plug-ins or optional inputs, the file must say how to compile the model again. "
            "Give the backend by a name that graphweld.register knows, and only options that JSON can hold"
        ) from error


class CompiledFile:
    """Opening one checks every byte. What `engine` and `recipe` return may be used only under `file.guard`."""

    def __init__(self, path: str) -> None:
        self._path, self._reader = path, Reader(path)
        self._portable, self._native = self._reader.index["portable"], self._reader.index["native"]
        self.precision: str = self._portable["precision"]
        self.tune: bool = self._portable["tune"]
        self.switches = frozenset(self._portable["switches"])
        self.constant_names: list[str] = self._portable.get("constant_names", [])  # not in version 1
        self.has_native = self._native is not None
        self.file = self._reader.file

    def mismatch(self) -> str | None:
        """Say why the native part is of no use here."""
        if self._native["release"] != graphweld.__version__:
            return f"by graphweld {self._native['release']}"
        if self._native.get("runtime") != source_digest():
            return "by another build of graphweld"
        for name, traits in self._native["operators"].items():
            if (operator := lookup(name)) is None:
                raise GraphweldError(f"{self._path} needs the operator {name!r}. Define it with graphweld.define first")
            if _traits(operator) != traits:
                return f"with another definition of {name}"
        return None if self._native["machine"] == fingerprint() else "for another CPU or other kernels"

    def engine(self, store: Store) -> Engine:
        return decode_engine(self._native, self._reader, store)

    def recipe(self, copy: bool = False) -> Recipe:
        from graphweld.graph.axis_names import note_reliance

        self._reader.verify()
        recipe = self._decode_recipe(self._portable, copy)
        if "original" not in self._portable:  # earlier releases did not say whether they had relied on the names
            note_reliance(recipe.model)
        return recipe

    def _decode_recipe(self, fields: Mapping[str, Any], copy: bool) -> Recipe:
        from graphweld.runtime.compiled.portable import decode_model
        from graphweld.runtime.recipe import Recipe

        original = self._decode_recipe(fields["original"], False) if fields.get("original") else None
        model = decode_model(self._reader.data(fields["model"]), self._reader, copy)
        disable, unused = tuple(fields["disable"]), tuple(fields["unused"])
        return Recipe(model, fields["backend"], disable, fields["options"], unused, original)
