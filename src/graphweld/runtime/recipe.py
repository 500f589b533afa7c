"""From a model to an Engine. This half of the runtime needs `onnx_ir`; a compiled file runs without it."""

import contextlib
import dataclasses
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import onnx_ir as ir

from graphweld import kernels
from graphweld.backends.cpu_quantize import backend_for
from graphweld.backends.cpu_quantize.qlinear import ExpandQLinear, needs_qlinear_expansion
from graphweld.formats.onnx.shapes import with_input_shapes
from graphweld.graph.axis_names import branch_inputs, pruned_axes, relies_on_names, set_apart, shares_names
from graphweld.graph.copying import copy_model
from graphweld.graph.opsets import update_opset
from graphweld.graph.queries import defined_values
from graphweld.graph.weight_reads import noting_rewritten_weights
from graphweld.kernels.store import Store
from graphweld.partitioner import Decision, apply_backend
from graphweld.partitioner.checkable import open_opaque_regions
from graphweld.partitioner.expanding import ExpandOperators
from graphweld.partitioner.options import Options
from graphweld.partitioner.registry import name_of, resolve
from graphweld.partitioner.sharing import share_functions
from graphweld.runtime.engine import Engine
from graphweld.runtime.interface import bind_defaults, optional_inputs, select_outputs
from graphweld.runtime.lowering import describe, lower
from graphweld.runtime.program import Port, Program
from graphweld.runtime.shared_axes import Apart


def optimize_in_place(
    model: ir.Model, backend: Any, training: bool, disable: Collection[str], options: Mapping[str, Any] | None
) -> list[Decision]:
    """Partition a model that is to be run, so whatever no property took is expanded."""
    stages = resolve(backend_for(model, backend))
    added: list[Any] = [] if any(isinstance(stage, ExpandOperators) for stage in stages) else [ExpandOperators()]
    if not any(isinstance(stage, ExpandQLinear) for stage in stages) and needs_qlinear_expansion(model):
        added += [update_opset, ExpandQLinear(), ExpandOperators()]
    decisions = apply_backend(model, [*stages, *added], training, disable, options, kernels.SWITCHES)
    unasked = set(map(name_of, added))
    return [item for item in decisions if item.property not in unasked]


def partition_in_place(
    model: ir.Model, backend: Any, training: bool, disable: Collection[str], options: Mapping[str, Any] | None
) -> list[Decision]:
    tracked = Options(options)
    with contextlib.nullcontext() if training else noting_rewritten_weights(model):
        backend = backend_for(model, backend)
        decisions = apply_backend(model, backend, training, disable, tracked, kernels.SWITCHES, annotated=False)
    tracked.warn_of_unread()
    open_opaque_regions(model)
    share_functions(model)
    return decisions


@dataclass(frozen=True, eq=False)
class Recipe:
    """A model and how to compile it. `unused` names the inputs that went with pruned outputs.

    Once the model has been rewritten on the strength of its axis names, `original` is the recipe from before.
    """

    model: ir.Model
    backend: Any
    disable: tuple[str, ...] = ()
    options: Mapping[str, Any] = field(default_factory=dict)
    unused: tuple[str, ...] = ()
    original: "Recipe | None" = None

    def with_outputs(self, names: Sequence[str]) -> "Recipe":
        """This edits the model."""
        original = self.original
        if original is not None:  # which lacks the values that rewrites made
            known = {value.name for value in defined_values(original.model.graph)}
            original = original.with_outputs(names) if names and known.issuperset(names) else None
        unused = (*self.unused, *select_outputs(self.model, names))
        if original is not None and set(unused) - set(original.unused):  # one input stands in for another's size
            return original
        return dataclasses.replace(self, unused=unused, original=original)

    def with_shapes(self, shapes: Mapping[str, Sequence[int]]) -> "Recipe":
        original = self.original and self.original.with_shapes(shapes)
        if original and any(isinstance(axis, str) for shape in shapes.values() for axis in shape):
            return original  # a new name may set apart what the rewrites took to be equal
        return dataclasses.replace(self, model=with_input_shapes(self.model, shapes), original=original)

    def with_axes_apart(self, apart: Apart) -> "Recipe | None":
        """None if there is no model left that does not rely on the names."""
        source = self.original or self
        if relies_on_names(source.model):
            return None
        model = copy_model(source.model)
        set_apart(model, apart)
        return dataclasses.replace(source, model=model)

    def build(self, store: Store, given: Collection[str] = ()) -> tuple[Engine, "Recipe"]:
        """Compile for a caller who gives these of the optional inputs. Also return a recipe to keep.

        Without optional inputs, this uses up the model. The recipe to keep then has the partitioned model,
        whose weights are the engine's own.
        """
        optional = optional_inputs(self.model)
        original = self.original
        if not optional and shares_names(self.model) and not relies_on_names(self.model):
            original = dataclasses.replace(self, model=copy_model(self.model))
        model = copy_model(self.model) if optional else self.model
        inputs = [describe(value) for value in bind_defaults(model, given)]
        inputs = [dataclasses.replace(port, optional=port.optional or port.name in optional) for port in inputs]
        declared = [describe(value) for value in model.graph.outputs]
        optimize_in_place(model, self.backend, False, self.disable, self.options)
        outputs = [
            _merge(port, describe(value), inputs) for port, value in zip(declared, model.graph.outputs, strict=True)
        ]
        graph, plugins, origins = lower(model, store, self.options)
        program = Program(
            graph,
            tuple(inputs),
            tuple(outputs),
            self.unused,
            origins,
            _metadata(model),
            branch_inputs(model),
            pruned_axes(model),
        )
        engine = Engine(program, store, plugins)
        if optional:
            return engine, self
        for value, port in zip((*model.graph.inputs, *model.graph.outputs), (*inputs, *outputs), strict=True):
            value.shape = None if port.shape is None else ir.Shape(port.shape)  # inference renames axes
        if plugins:  # only the backend can give the groups their kernels again
            return engine, dataclasses.replace(self, model=model, original=original)
        return engine, Recipe(model, [], unused=self.unused, original=original)


def _merge(declared: Port, inferred: Port, inputs: Sequence[Port]) -> Port:
    """Describe an output by what inference proved, and for the rest by what the model says."""
    typed = inferred if declared.dtype is None else declared
    shape = declared.shape
    if inferred.shape is not None:
        named = {axis for port in inputs for axis in port.shape or ()}
        said = shape if shape is not None and len(shape) == len(inferred.shape) else (None,) * len(inferred.shape)
        shape = tuple(
            proven if isinstance(proven, int) or (axis is None and proven in named) else axis
            for axis, proven in zip(said, inferred.shape, strict=True)
        )
    return Port(declared.name, typed.dtype, shape, False, typed.containers, key_dtype=typed.key_dtype)


def _metadata(model: ir.Model) -> dict[str, Any]:
    return {
        "producer_name": model.producer_name or "",
        "graph_name": model.graph.name or "",
        "graph_description": model.graph.doc_string or "",
        "domain": model.domain or "",
        "description": model.doc_string or "",
        "version": model.model_version,
        "custom_metadata_map": dict(model.metadata_props),
    }
