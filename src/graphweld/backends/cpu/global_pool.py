"""Gives the many spellings of global average pooling one form."""

import onnx_ir as ir

from graphweld.backends.cpu.common.copies import inverse, transposed
from graphweld.backends.cpu.common.operands import FLOAT, axes_of, keeps_axes, operand, scalar_of
from graphweld.backends.cpu.common.rules import Rewrite
from graphweld.rules import Builder, Chain, Dim, Step, Subgraph, is_op, sizes_of


class GlobalPool(Rewrite):
    """Turns a mean over every spatial axis, or a window as large as the image, into GlobalAveragePool."""

    name = "global_pool"
    inference_only = False

    def create_selector(self) -> Chain:
        return Chain(
            Step("AveragePool", "ReduceMean", "ReduceSum"),
            Step("ReduceMean", "Div", at=0, optional=True),
            where=lambda chain: _averaged_axes(chain.nodes) is not None,
        )

    def create_node(self, subgraph: Subgraph) -> ir.Value:
        first = subgraph.nodes[0]
        value, found = operand(first, 0), _averaged_axes(subgraph.nodes)
        sizes = sizes_of(value)
        assert found is not None and sizes is not None
        averaged, dropped = found
        kept = [axis for axis in range(len(sizes)) if axis not in averaged]
        order = [*kept, *averaged]
        is_channels_first, build = kept == [0, 1], Builder(first)
        value = value if is_channels_first else transposed(build, value, order)
        value = build.op("GlobalAveragePool", value, name=first.name)
        value = value if is_channels_first else transposed(build, value, inverse(order))
        return build.squeeze(value, dropped)


def _averaged_axes(nodes: list[ir.Node]) -> tuple[list[int], list[int]] | None:
    """The axes of the input that the nodes average over, and those of them that the result lacks."""
    first, last = nodes[0], nodes[-1]
    sizes = sizes_of(first.inputs[0])
    if sizes is None or first.outputs[0].dtype != FLOAT:
        return None
    if first.op_type == "AveragePool":
        return (list(range(2, len(sizes))), []) if first is last and _spans_the_image(first) else None
    averaged: set[int] = set()
    remaining = list(range(len(sizes)))
    for node in nodes[:-1] if last.op_type == "Div" else nodes:
        axes = axes_of(node)
        if axes is None:
            return None
        averaged.update(remaining[axis] for axis in axes)
        remaining = [axis for index, axis in enumerate(remaining) if keeps_axes(node) or index not in axes]
    if is_op(first, "ReduceSum") != is_op(last, "Div"):
        return None
    if is_op(last, "Div") and not _divides_by_count(last, [sizes[axis] for axis in averaged], len(remaining)):
        return None
    # A mean over one axis is left to the properties for norms.
    if len(averaged) < 2 or len(sizes) - len(averaged) != 2 or 0 in averaged:
        return None
    return sorted(averaged), sorted(averaged.difference(remaining))


def _spans_the_image(pool: ir.Node) -> bool:
    attributes = pool.attributes
    return (
        tuple(attributes.get_ints("kernel_shape", ())) == (sizes_of(pool.inputs[0]) or ())[2:]
        and attributes.get_string("auto_pad", "NOTSET") in ("NOTSET", "VALID")
        and not any(attributes.get_ints("pads", ()))
        and all(step == 1 for step in attributes.get_ints("dilations", ()))
    )


def _divides_by_count(division: ir.Node, sizes: list[Dim | None], rank: int) -> bool:
    count = 1
    for size in sizes:
        if not isinstance(size, int):
            return False
        count *= size
    return scalar_of(division.inputs[1]) == count and len(sizes_of(division.inputs[1]) or ()) <= rank
