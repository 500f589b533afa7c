"""Rotary position embedding: x * cos + Concat(-x[half:], x[:half]) * sin.

With the last axis viewed as [2, half], swapping the halves is a view too, and the rest is one element-wise pass.
"""

import numpy as np
import onnx_ir as ir

from graphweld.backends.cpu.common.copies import rebuilt
from graphweld.backends.cpu.common.operands import FLOAT, is_elementwise, operand, operands
from graphweld.backends.cpu.common.rules import QuietChain, Rewrite
from graphweld.backends.cpu.common.sizes import is_single, same_sizes
from graphweld.rules import (
    Builder,
    Chain,
    Feature,
    Grow,
    Step,
    Subgraph,
    allows,
    constant_of,
    input_at,
    is_op,
    producer_of,
    remove_dead_nodes,
    sizes_of,
)


class RotateHalf(Rewrite):
    """Replaces the Neg and Concat of a rotary embedding by a view, so that the whole is one element-wise chain."""

    name = "rotate_half"
    inference_only = False

    def create_selector(self) -> Chain:
        tail = Grow(lambda node: is_op(node, "Add", "Mul") and is_elementwise(node), upstream=True)
        return QuietChain(Step("Neg", name="negate"), Step("Concat", name="join", at=0), tail, where=_can_swap)

    def create_node(self, subgraph: Subgraph) -> ir.Value:
        negate, join = (next(node for node in subgraph.nodes if node.op_type == name) for name in ("Neg", "Concat"))
        source = _split_value(negate, join)
        assert source is not None
        *leading, size = sizes_of(source) or ()
        assert isinstance(size, int)
        build = Builder(join)

        def in_halves(value: ir.Value) -> ir.Value:
            if value is join.outputs[0]:
                swapped = build.op("Slice", in_halves(source), [1], [-3], [len(leading)], [-1], name=join.name)
                return build.op("Mul", swapped, np.array([[-1], [1]], np.float32), name=negate.name)
            if is_single(value):
                return value
            kept = (sizes_of(value) or ())[:-1]
            return build.reshape(value, [0] * len(kept) + [2, size // 2])

        result = rebuilt(build, [node for node in subgraph.nodes if node not in (negate, join)], in_halves)
        return build.reshape(result, [0] * len(leading) + [size])

    def post_partition(self, model: ir.Model) -> None:
        remove_dead_nodes(model.graph)


def _can_swap(chain: Chain) -> bool:
    negate, join = chain["negate"], chain["join"]
    source = _split_value(negate, join)
    sizes, rest = sizes_of(source), [node for node in chain.nodes if node not in (negate, join)]
    if sizes is None or not rest or not same_sizes(sizes, sizes_of(chain.nodes[-1].outputs[0])):
        return False
    read = [value for node in rest for value in operands(node)]
    fits = all(is_single(value) or (sizes_of(value) or ())[-1:] == sizes[-1:] for value in read)
    return fits and negate.outputs[0] not in read and operand(negate, 0).producer() not in rest


def _split_value(negate: ir.Node, join: ir.Node) -> ir.Value | None:
    """The value whose halves the Concat swaps."""
    sizes = sizes_of(join.outputs[0])
    if not sizes or len(join.inputs) != 2 or join.outputs[0].dtype != FLOAT or not allows(join, Feature.SLICE_INPUTS):
        return None
    upper, lower = _part_of(operand(negate, 0)), _part_of(operand(join, 1))
    if upper is None or lower is None or join.attributes.get_int("axis") not in (-1, len(sizes) - 1):
        return None
    source, half = upper[0], len(upper[1])
    are_halves = lower == (source, range(half)) and upper[1] == range(half, 2 * half)
    return source if half and are_halves and same_sizes(sizes_of(source), sizes) else None


def _part_of(value: ir.Value) -> tuple[ir.Value, range] | None:
    """The value that this one was cut from along the last axis, and the positions."""
    cut = producer_of(value, "Slice", "Split")
    whole, part = None if cut is None else sizes_of(cut.inputs[0]), sizes_of(value)
    if cut is None or not whole or not part or not isinstance(whole[-1], int) or not isinstance(part[-1], int):
        return None
    if cut.op_type == "Split":
        is_halved = len(cut.outputs) == 2 and whole[-1] == 2 * part[-1]
        start = part[-1] * cut.outputs.index(value)
        return (operand(cut, 0), range(start, start + part[-1])) if is_halved else None
    bounds = [constant_of(input_at(cut, index)) for index in range(1, 5)]
    if input_at(cut, 4) is None:
        bounds[3] = np.ones(1, np.int64)
    numbers = [bound.item() for bound in bounds if bound is not None and bound.size == 1]
    if len(numbers) != 4 or numbers[2] not in (-1, len(whole) - 1) or numbers[3] != 1:
        return None
    return operand(cut, 0), range(whole[-1])[numbers[0] : numbers[1]]
