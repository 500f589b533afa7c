"""Inference takes input axes of one name to be of one size. This records that it did, and undoes the hint."""

import itertools
import json
from collections import Counter
from collections.abc import Collection

import onnx_ir as ir

from graphweld.graph.groups import is_group
from graphweld.graph.inference import NOT_NAMES
from graphweld.graph.queries import graphs_within, is_op

# On a graph that may have been rewritten on the strength of its names. It holds `branch_inputs` as JSON.
_RELIED_ON = "graphweld.equal_axes"
# On such a graph once inputs were pruned from it. It holds `pruned_axes` as JSON.
_PRUNED = "graphweld.pruned_axes"


def shares_names(model: ir.Model) -> bool:
    counts = Counter(_names(model))
    return any(count > 1 for count in counts.values())


def relies_on_names(model: ir.Model) -> bool:
    return _RELIED_ON in model.graph.metadata_props or any(map(is_group, model.functions.values()))


def note_reliance(model: ir.Model) -> None:
    """Call before any rewrite."""
    if shares_names(model):
        model.graph.metadata_props[_RELIED_ON] = json.dumps(branch_inputs(model))


def note_pruning(model: ir.Model, inputs: Collection[ir.Value]) -> None:
    """Call before these inputs are removed. A rewrite may have read their sizes from those that stay."""
    if relies_on_names(model):
        placeholders = json.loads(model.graph.metadata_props.get(_RELIED_ON, "{}"))
        axes = {
            value.name: [None if isinstance(axis, int) or axis.value in NOT_NAMES else axis.value for axis in shape]
            for value in inputs
            if (shape := value.shape) is not None and value.name not in placeholders
        }
        model.graph.metadata_props[_PRUNED] = json.dumps(pruned_axes(model) | axes)


def pruned_axes(model: ir.Model) -> dict[str | None, list[str | None]]:
    """The names of the axes of pruned inputs, which must still agree with the others where they are given."""
    return json.loads(model.graph.metadata_props.get(_PRUNED, "{}"))


def branch_inputs(model: ir.Model) -> dict[str, tuple[str, bool]]:
    """The inputs that only one branch of an If reads, each with the input that is the condition and its value there.

    A merged decoder is given placeholders for these. Their sizes cannot matter on a run that takes the other branch,
    provided that this held before each rewrite too, since a rewrite may read a size from another input.
    """
    graph = model.graph
    branches: dict[ir.Graph | None, tuple[str, bool]] = {}
    for node in graph:
        if is_op(node, "If") and node.inputs and (condition := node.inputs[0]) and condition in graph.inputs:
            for name, taken in ("then_branch", True), ("else_branch", False):
                if (body := node.attributes.get_graph(name)) is not None:
                    branches.update(dict.fromkeys(graphs_within(body), (str(condition.name), taken)))
    found = {}
    for value in graph.inputs if branches else ():
        places = {branches.get(use.node.graph) for use in value.uses()}
        if len(places) == 1 and (place := places.pop()) and not value.is_graph_output():
            found[str(value.name)] = place
    if not relies_on_names(model):
        return found
    before = json.loads(graph.metadata_props.get(_RELIED_ON, "{}"))
    return {name: place for name, place in found.items() if before.get(name) == list(place)}


def set_apart(model: ir.Model, groups: Collection[Collection[tuple[str, int]]]) -> None:
    """Give each group of axes, as pairs of an input and a position, a name of its own."""
    taken = set(_names(model))
    fresh = (name for number in itertools.count() if (name := f"apart_{number}") not in taken)
    inputs = {value.name: value for value in model.graph.inputs}
    for group, name in zip(sorted(map(sorted, groups)), fresh, strict=False):
        for owner, axis in group:
            shape = inputs[owner].shape or ()
            inputs[owner].shape = ir.Shape([name if at == axis else dim for at, dim in enumerate(shape)])


def _names(model: ir.Model) -> list[str]:
    dims = (dim for value in model.graph.inputs for dim in value.shape or ())
    return [str(dim) for dim in dims if not isinstance(dim, int) and dim.value not in NOT_NAMES]
