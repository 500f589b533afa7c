"""Starts a session for a model that is not compiled yet."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from graphweld.kernels.store import Store
from graphweld.runtime.session import Session

if TYPE_CHECKING:
    import onnx_ir as ir

    from graphweld.formats.mxnet.retranslation import Retranslate
    from graphweld.runtime.recipe import Recipe


class Request(NamedTuple):
    """The arguments of `compile` that decide the graph. A model that it is given gets used up."""

    backend: Any
    disable: tuple[str, ...]
    options: Mapping[str, Any] | None
    shapes: Mapping[str, Sequence[int]] | None
    outputs: tuple[str, ...] | None

    def recipe(self, model: ir.Model) -> Recipe:
        from graphweld.formats import load
        from graphweld.partitioner.options import Options
        from graphweld.runtime.recipe import Recipe

        model = load(model, shapes=self.shapes) if self.shapes else model
        recipe = Recipe(model, self.backend, self.disable, Options(self.options))
        return recipe if self.outputs is None else recipe.with_outputs(self.outputs)

    def start(
        self,
        model: ir.Model,
        store: Store,
        constants: Sequence[str] | None = None,
        retranslate: Retranslate | None = None,
    ) -> Session:
        from graphweld.formats.onnx.tensors import mapped_files
        from graphweld.graph.queries import named_constants
        from graphweld.partitioner.options import Options

        constants = constants or [str(value.name) for value in named_constants(model)]
        files, options = mapped_files(model), Options(self.options)
        engine, kept = self._replace(options=options).recipe(model).build(store)
        at_ranks = None if retranslate is None else lambda ranks: self.recipe(retranslate(ranks, self.outputs or ()))
        session = Session(engine, lambda: kept, files, constants, at_ranks)
        options.warn_of_unread()
        return session
