"""Edits a model's inputs and outputs before it is optimized."""

from collections.abc import Collection, Sequence

import onnx_ir as ir

from graphweld.errors import GraphweldError
from graphweld.graph.axis_names import note_pruning
from graphweld.graph.cleanup import remove_dead_nodes
from graphweld.graph.names import other_names
from graphweld.graph.queries import defined_values, is_read


def select_outputs(model: ir.Model, names: Sequence[str]) -> tuple[str, ...]:
    """Make these values the outputs and drop what they do not need. Return the names of the inputs dropped."""
    graph = model.graph
    values = {value.name: value for value in defined_values(graph) if value.name}
    if not names:
        raise GraphweldError("outputs must name at least one value")
    also_called = {name: value for value in values.values() for name in other_names(value)}
    for name in names:
        if name not in values and name in also_called:
            source = also_called[name]
            values[name] = ir.Value(name=name, type=source.type, shape=source.shape)
            graph.append(ir.node("Identity", [source], outputs=[values[name]], name=name))
        if name not in values:
            known = ", ".join(str(value.name) for value in graph.outputs)
            raise GraphweldError(f"outputs names {name!r}, but the model has no such value. Its outputs are: {known}")
    graph.outputs.clear()
    graph.outputs.extend(values[name] for name in names)

    remove_dead_nodes(graph)
    unused = [value for value in graph.inputs if not is_read(value)]
    note_pruning(model, unused)
    for value in unused:
        graph.inputs.remove(value)
    return tuple(value.name or "" for value in unused)


def optional_inputs(model: ir.Model) -> set[str | None]:
    """Before IR version 4 every initializer had to be listed as an input, so there it is a constant."""
    return {value.name for value in model.graph.inputs if value.is_initializer() and model.ir_version >= 4}


def bind_defaults(model: ir.Model, given: Collection[str]) -> list[ir.Value]:
    """Turn inputs that have an initializer into constants, unless `given`. Return all the inputs that count."""
    graph = model.graph
    inputs = [value for value in graph.inputs if model.ir_version >= 4 or not value.is_initializer()]
    for value in list(graph.inputs):
        if not value.is_initializer():
            continue
        if value.name is not None and value.name in given:
            del graph.initializers[value.name]
            value.const_value = None
        else:
            graph.inputs.remove(value)
    return inputs
