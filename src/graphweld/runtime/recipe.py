"""From a model to an Engine. This half of the runtime needs `onnx_ir`; a compiled file runs without it."""

import dataclasses
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import onnx_ir as ir

from graphweld.graph.copying import copy_model
from graphweld.graph.prepare import prepare
from graphweld.kernels.store import Store
from graphweld.partitioner import Decision, apply_backend
from graphweld.runtime.engine import Engine
from graphweld.runtime.interface import bind_defaults
from graphweld.runtime.lowering import describe, lower
from graphweld.runtime.program import Port, Program
from graphweld.runtime.settings import kernel_switches


def optimize_in_place(
    model: ir.Model, backend: Any, training: bool, disable: Collection[str], options: Mapping[str, Any] | None
) -> list[Decision]:
    switches = kernel_switches(disable)
    prepare(model)
    return apply_backend(model, backend, training, [name for name in disable if name not in switches], options)


@dataclass(eq=False)
class Recipe:
    """A model and how to compile it. Building leaves `model` as it is."""

    model: ir.Model
    backend: Any
    disable: Collection[str] = ()
    options: Mapping[str, Any] = field(default_factory=dict)
    unused: tuple[str, ...] = ()

    def build(self, store: Store, given: Iterable[str] = ()) -> Engine:
        """Compile for a caller who gives these of the optional inputs."""
        model = copy_model(self.model)
        optional = {value.name for value in model.graph.inputs if value.is_initializer()}
        inputs = [describe(value) for value in bind_defaults(model, frozenset(given))]
        inputs = [dataclasses.replace(port, optional=port.optional or port.name in optional) for port in inputs]
        declared = [describe(value) for value in model.graph.outputs]
        optimize_in_place(model, self.backend, False, self.disable, self.options)
        outputs = [_merge(port, describe(value)) for port, value in zip(declared, model.graph.outputs, strict=True)]
        graph, plugins = lower(model)
        return Engine(Program(graph, tuple(inputs), tuple(outputs), self.unused, _metadata(model)), store, plugins)


def _merge(declared: Port, inferred: Port) -> Port:
    typed = inferred if declared.dtype is None else declared
    shape = inferred.shape if declared.shape is None else declared.shape
    return Port(declared.name, typed.dtype, shape, False, typed.containers)


def _metadata(model: ir.Model) -> dict[str, Any]:
    return {
        "producer_name": model.producer_name or "",
        "graph_name": model.graph.name or "",
        "graph_description": model.graph.doc_string or "",
        "domain": model.domain or "",
        "description": model.doc_string or "",
        "version": model.model_version or 0,
        "custom_metadata_map": dict(model.metadata_props),
    }
