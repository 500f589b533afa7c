"""What the elements of a sequence share, where they may differ in size or the sequence starts empty."""

import functools
from collections.abc import Callable

import onnx_ir as ir

from graphweld.graph.inference.facts import Call, Fact, common_shape
from graphweld.graph.queries import bodies_of, is_op
from graphweld.operators.axes import normalize_axis
from graphweld.operators.shapes import PartialShape


def shape_from_elements(node: ir.Node, call: Call, fact: Callable[[ir.Value], Fact]) -> PartialShape | None:
    """For SequenceAt and ConcatFromSequence. Only fixed sizes count, as a body's symbols change by the trip."""
    shapes: list[PartialShape | None] = [fact(value).shape for value in _sources(node.inputs[0], fact)]
    shared = functools.reduce(common_shape, shapes) if shapes else None
    if shared is None:
        return None
    shape = [size if isinstance(size, int) else None for size in shared]
    if call.op.type == "ConcatFromSequence":
        stacks = call.attribute("new_axis", 0)
        axis = normalize_axis(call.attribute("axis"), len(shape) + stacks)
        shape[axis : axis + 1 - stacks] = [None]
    return shape


def _sources(sequence: ir.Value | None, fact: Callable[[ir.Value], Fact]) -> list[ir.Value]:
    """The tensors that may be in it, and the sequences that cannot be followed further."""
    found: list[ir.Value] = []
    waiting, seen = [sequence], set[ir.Value]()
    while waiting:
        value = waiting.pop()
        if value is None or value in seen:
            continue
        seen.add(value)
        node = value.producer()
        if node is not None and is_op(node, "SequenceConstruct", "SequenceEmpty", "SequenceInsert"):
            waiting += node.inputs[:2] if node.op_type == "SequenceInsert" else node.inputs
        elif node is not None and is_op(node, "SequenceErase", "Identity") and fact(value).container:
            waiting.append(node.inputs[0])
        elif node is not None and is_op(node, "If", "Loop") and fact(value).container:
            index, is_loop = node.outputs.index(value), node.op_type == "Loop"
            waiting += [body.outputs[index + is_loop] for body in bodies_of(node)]
            if is_loop:
                seen.add(bodies_of(node)[0].inputs[index + 2])
                waiting.append(node.inputs[index + 2])
        else:
            found.append(value)
    return found
