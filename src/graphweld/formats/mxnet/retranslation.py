"""Translates a symbol again: for inputs of other ranks than were inferred, or for inner outputs that were left out."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol

from graphweld.errors import GraphweldError

if TYPE_CHECKING:
    import onnx_ir as ir

INFERRED_RANK = "graphweld.inferred_rank"  # marks an input
_KEY = "graphweld.retranslate"


class Retranslate(Protocol):
    def __call__(self, ranks: Mapping[str, int], outputs: Sequence[str] = ()) -> ir.Model:
        """A new model whose inputs have these ranks, and which has these values besides its outputs."""


def offer_retranslation(model: ir.Model, retranslate: Retranslate) -> None:
    model.meta[_KEY] = retranslate, _parts(model)


def retranslation_of(model: ir.Model) -> Retranslate | None:
    """None unless the model is as the loader left it, since a new translation would lack the edits."""
    retranslate, parts = model.meta.get(_KEY, (None, None))
    return retranslate if retranslate is not None and parts == _parts(model) else None


def forget_retranslation(model: ir.Model) -> None:
    model.meta.pop(_KEY, None)


def inferred_ranks(model: ir.Model) -> dict[str, int]:
    inputs = [value for value in model.graph.inputs if INFERRED_RANK in value.metadata_props]
    return {str(value.name): len(value.shape) for value in inputs if value.shape is not None}


def fitted_to_shapes(model: ir.Model, shapes: Mapping[str, Any]) -> ir.Model:
    """The model itself, unless the shapes overturn a rank that was inferred and it can be translated for theirs."""
    inferred = inferred_ranks(model)
    if not inferred or not isinstance(shapes, Mapping):
        return model
    ranks = {name: len(shapes[name]) for name in inferred if isinstance(shapes.get(name), tuple | list)}
    changed = [f"input {name!r} has rank {rank}" for name, rank in ranks.items() if rank != inferred[name]]
    if not changed or (retranslate := retranslation_of(model)) is None:
        return model
    try:
        return retranslate(ranks)
    except GraphweldError as error:
        raise GraphweldError(f"{' and '.join(changed)}, which the model does not take; {error}") from error


def fitted_to_feeds(model: ir.Model, feeds: Mapping[str, Any]) -> ir.Model:
    import numpy as np

    shapes = {}
    for name in inferred_ranks(model).keys() & feeds.keys():
        with contextlib.suppress(ValueError):  # a ragged list, which the run will refuse
            shapes[name] = np.shape(feeds[name])
    return fitted_to_shapes(model, shapes)


def with_inner_outputs(model: ir.Model, names: Sequence[str]) -> ir.Model:
    """The model itself, unless it lacks values of these names and can be translated so that it keeps them.

    A weight counts as lacking, since the model may hold it transposed.
    """
    from graphweld.graph.names import other_names

    if not names or _KEY not in model.meta:
        return model
    values = [*model.graph.inputs, *(value for node in model.graph for value in node.outputs)]
    if {name for value in values for name in (value.name, *other_names(value))}.issuperset(names):
        return model
    retranslate = retranslation_of(model)
    return model if retranslate is None else retranslate({}, names)


def _parts(model: ir.Model) -> list[object]:
    """Values, attributes and tensors compare by identity."""
    graph = model.graph
    return [
        *((node.op_type, *node.inputs, *node.attributes.values()) for node in graph.all_nodes()),
        *(value.name for node in graph for value in node.outputs),
        *((value, value.name, value.dtype, str(value.shape)) for value in (*graph.inputs, *graph.outputs)),
        *((name, value.const_value) for name, value in graph.initializers.items()),
    ]
