"""`compile` and `partition`. Importing this module does not import `onnx_ir`."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from graphweld.runtime.session import Session
from graphweld.runtime.settings import as_names, new_store

if TYPE_CHECKING:
    import onnx_ir as ir

    from graphweld.partitioner import Decision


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
) -> Session:
    """Return a session that runs `model`."""
    from graphweld.runtime.interface import select_outputs
    from graphweld.runtime.recipe import Recipe

    disable = as_names(disable, "disable")
    store = new_store(threads, precision, tune, disable)
    loaded = _private_model(model, params=params, epoch=epoch, shapes=shapes)
    unused = () if outputs is None else select_outputs(loaded.graph, as_names(outputs, "outputs"))
    recipe = Recipe(loaded, backend, disable, dict(options or {}), unused)
    engine = recipe.build(store)
    engine.warn_of_reference_tier()
    return Session(engine, lambda given: recipe.build(new_store(store.threads, precision, tune, disable), given))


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
    from graphweld.runtime.recipe import optimize_in_place

    copied = _private_model(model)
    return copied, optimize_in_place(copied, backend, training, as_names(disable, "disable"), options)


def _private_model(source: Any, **arguments: Any) -> ir.Model:
    """Return a model that may be edited."""
    from graphweld.formats import load
    from graphweld.graph.copying import copy_model

    model = load(source, **arguments)
    return copy_model(model) if model is source else model
