"""A GatherND that picks every element in its order, which is how PyTorch exports mask[batch_index, key_index]."""

import numpy as np
import onnx_ir as ir

from graphweld.backends.cpu.common.operands import operand, operands, scalar_of
from graphweld.backends.cpu.common.rules import Rewrite
from graphweld.backends.cpu.common.sizes import same_sizes
from graphweld.rules import (
    Builder,
    Chain,
    Dim,
    Step,
    Subgraph,
    constant_of,
    integers_at,
    producer_of,
    rank_of,
    remove_dead_nodes,
    sizes_of,
)


class GatherView(Rewrite):
    """Turns a GatherND that only adds axes of size 1 into Unsqueeze, which is a view."""

    name = "gather_view"
    inference_only = False

    def create_selector(self) -> Chain:
        return Chain(Step("GatherND", where=_keeps_the_order))

    def create_node(self, subgraph: Subgraph) -> ir.Value:
        (node,) = subgraph.nodes
        value, build = operand(node, 0), Builder(node)
        before, after = sizes_of(value) or (), sizes_of(node.outputs[0]) or ()
        return build.unsqueeze(build.squeeze(value, _axes(before, True)), _axes(after, True))

    def post_partition(self, model: ir.Model) -> None:
        remove_dead_nodes(model.graph)


def _axes(sizes: tuple[Dim | None, ...], of_one: bool) -> list[int]:
    return [axis for axis, size in enumerate(sizes) if (size == 1) == of_one]


def _keeps_the_order(node: ir.Node) -> bool:
    before, indices, after = (sizes_of(value) for value in (*node.inputs, node.outputs[0]))
    if not before or not indices or after is None or indices[-1] != len(before):
        return False
    sources, targets = _axes(before, False), _axes(after, False)
    if node.attributes.get_int("batch_dims", 0) or not sources:
        return False
    if not same_sizes([before[axis] for axis in sources], [after[axis] for axis in targets]):
        return False
    pairs = zip(sources, targets, strict=True)
    if (table := constant_of(node.inputs[1])) is not None:
        return all(_array_counts(table[..., source], target) for source, target in pairs)
    concat = producer_of(node.inputs[1], "Concat")
    if concat is None or concat.attributes.get_int("axis") not in (-1, len(after)):
        return False
    columns = operands(concat)
    if not all(same_sizes(sizes_of(column), (*after, 1)) for column in columns):
        return False
    return all(_counts(columns[source], target) for source, target in pairs)


def _counts(value: ir.Value, axis: int) -> bool:
    """Whether each element is its own position along the axis."""
    while (array := constant_of(value)) is None:
        if counter := producer_of(value, "Range"):
            return scalar_of(counter.inputs[0]) == 0 and scalar_of(counter.inputs[2]) == 1
        view = producer_of(value, "Expand", "Unsqueeze")
        before, after = None if view is None else sizes_of(view.inputs[0]), sizes_of(value)
        if view is None or before is None or after is None:
            return False
        added = range(len(after) - len(before)) if view.op_type == "Expand" else _inserted_axes(view)
        if added is None or axis in added:
            return False
        earlier = axis - sum(other < axis for other in added)
        if not same_sizes([before[earlier]], [after[axis]]):
            return False
        value, axis = operand(view, 0), earlier
    return _array_counts(array, axis)


def _inserted_axes(unsqueeze: ir.Node) -> list[int] | None:
    axes, rank = integers_at(unsqueeze, 1), rank_of(unsqueeze.outputs[0])
    return [axis % rank for axis in axes] if axes and rank else None


def _array_counts(array: np.ndarray, axis: int) -> bool:
    return bool((np.moveaxis(array, axis, -1) == np.arange(array.shape[axis])).all())
