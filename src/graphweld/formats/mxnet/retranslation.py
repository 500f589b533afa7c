"""Lets a session translate a symbol again, when a run shows that its inputs have other ranks than were inferred."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import onnx_ir as ir

# From the ranks of inputs, by name, to a new model.
Retranslate = Callable[[Mapping[str, int]], "ir.Model"]

_KEY = "graphweld.retranslate"


def offer_retranslation(model: ir.Model, retranslate: Retranslate) -> None:
    model.meta[_KEY] = retranslate, _parts(model)


def retranslation_of(model: ir.Model) -> Retranslate | None:
    """None unless the model is as the loader left it, since a new translation would lack the edits."""
    retranslate, parts = model.meta.get(_KEY, (None, None))
    return retranslate if retranslate is not None and parts == _parts(model) else None


def forget_retranslation(model: ir.Model) -> None:
    model.meta.pop(_KEY, None)


def _parts(model: ir.Model) -> list[object]:
    """Values, attributes and tensors compare by identity."""
    graph = model.graph
    return [
        *((node.op_type, *node.inputs, *node.attributes.values()) for node in graph.all_nodes()),
        *((value, value.name, value.dtype, str(value.shape)) for value in (*graph.inputs, *graph.outputs)),
        *(value.const_value for value in graph.initializers.values()),
    ]
