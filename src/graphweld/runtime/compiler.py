"""`compile` and `partition`. Importing this module does not import `onnx_ir`."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from graphweld.errors import GraphweldError, warn
from graphweld.kernels.store import Store
from graphweld.runtime.cached.model_file import ModelFile, open_model_file
from graphweld.runtime.cached.sessions import start_from_file
from graphweld.runtime.compiled import CompiledFile, is_compiled
from graphweld.runtime.request import Request
from graphweld.runtime.session import Session
from graphweld.runtime.settings import as_names, new_store, warn_if_unavailable
from graphweld.system.collector import collector_paused

if TYPE_CHECKING:
    import onnx_ir as ir

    from graphweld.formats.mxnet.retranslation import Retranslate
    from graphweld.partitioner import Decision


@collector_paused()
def compile(
    model: Any,
    backend: Any = "cpu",
    precision: str = "f32",
    threads: int | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    outputs: Iterable[str] | None = None,
    disable: Iterable[str] = (),
    tune: bool = False,
    options: Mapping[str, Any] | None = None,
    *,
    params: Any = None,
    epoch: int | None = None,
    cache: bool = True,
) -> Session:
    """Return a session that runs `model`: anything that `load` takes, or the path of a compiled file.

    backend: the name of a backend, a property, or a list of either. `[]` fuses nothing.
    precision: "f32" or "bf16".
    threads: by default, one for each core that the process's affinity and CPU quota allow.
    shapes: fixes the shapes of inputs, as in `{"x": (1, 128)}`.
    outputs: the values to return, which may be inner ones. Nothing else is computed.
    disable: names of properties or of kernel families to leave out.
    tune: time the candidate kernels instead of choosing by rule.
    options: passed to each property's `pre_partition`. One that no property reads gets a warning.
    params, epoch: choose the weights of an MXNet model.
    cache: whether the program of an ONNX file is looked for in the user's cache, and added to it.
    """
    disable = as_names(disable, "disable")
    store = new_store(threads, precision, tune, disable)
    if options is not None and not isinstance(options, Mapping):
        raise GraphweldError(f"options must be a dict, not {options!r}")
    outputs = None if outputs is None else as_names(outputs, "outputs")
    is_mxnet = params is not None or epoch is not None
    if is_compiled(model):
        path = os.fsdecode(model)
        if backend != "cpu" or options or set(disable) - store.disabled or is_mxnet:
            raise GraphweldError(f"{path} is already partitioned. To change its backend, compile the original model")
        return _open(path, store, shapes, outputs)

    backend = list(backend) if isinstance(backend, Iterable) and not isinstance(backend, str) else backend
    file = model if isinstance(model, ModelFile) else open_model_file(model) if cache and not is_mxnet else None
    if file is not None:
        return start_from_file(file, Request(backend, disable, options, shapes, outputs), store)
    loaded, retranslate = _private_model(model, outputs or (), params=params, epoch=epoch, shapes=shapes)
    return Request(backend, disable, options, None, outputs).start(loaded, store, retranslate=retranslate)


def _emptied(store: Store) -> Store:
    """A guard may do its work again, and nothing of the first attempt must be left."""
    return dataclasses.replace(store, packed={}, code={})


def _open(
    path: str, asked: Store, shapes: Mapping[str, Sequence[int]] | None, outputs: Sequence[str] | None
) -> Session:
    file = CompiledFile(path)
    precision = file.precision if asked.precision == "f32" else asked.precision
    if precision != asked.precision:
        warn_if_unavailable(precision)
    store = Store(asked.threads, precision, asked.tune or file.tune, asked.disabled | file.switches)
    as_saved = (store.precision, store.tune, store.disabled) == (file.precision, file.tune, file.switches)
    if as_saved and file.has_native and not shapes and outputs is None:
        mismatch = file.mismatch()
        if mismatch is None:
            return Session(
                file.file.guard(lambda: file.engine(_emptied(store))), file.recipe, [file.file], file.constant_names
            )
        warn(f"{path} was compiled {mismatch}, so it is being compiled again. Save it here to start sooner")

    def compile_again() -> Session:
        recipe = file.recipe()
        constants = file.constant_names or list(recipe.model.graph.initializers)
        if shapes:
            recipe = recipe.with_shapes(shapes)
        engine, kept = (recipe if outputs is None else recipe.with_outputs(outputs)).build(_emptied(store))
        return Session(engine, lambda: kept, [file.file], constants)

    return file.file.guard(compile_again)


def partition(
    model: Any, backend: Any = "cpu", training: bool = False, disable: Iterable[str] = (), **options: Any
) -> ir.Model:
    """Return a new model in which each group that `backend` finds is a function and a call to it."""
    return optimize(model, backend, training, disable, options)[0]


def optimize(
    model: Any,
    backend: Any = "cpu",
    training: bool = False,
    disable: Iterable[str] = (),
    options: Mapping[str, Any] | None = None,
) -> tuple[ir.Model, list[Decision]]:
    """Return a partitioned copy of the model, and what each property decided."""
    from graphweld.runtime.recipe import partition_in_place

    copied, _ = _private_model(model)
    return copied, partition_in_place(copied, backend, training, as_names(disable, "disable"), options)


def _private_model(source: Any, outputs: Sequence[str] = (), **arguments: Any) -> tuple[ir.Model, Retranslate | None]:
    """Return a model that may be edited and, if the ranks of its inputs were inferred, how to get it for others."""
    from graphweld.formats import ExternalData, load_with
    from graphweld.formats.mxnet.retranslation import forget_retranslation, inferred_ranks, retranslation_of
    from graphweld.graph.copying import copy_model

    model = load_with(ExternalData(), source, outputs=outputs, **arguments)
    private = copy_model(model) if model is source else model
    retranslate = retranslation_of(model) if inferred_ranks(model) else None
    forget_retranslation(private)
    return private, retranslate
