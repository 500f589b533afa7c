"""Finds the values that may change smoothly with some others."""

from collections.abc import Callable, Iterable, Sequence, Set

import onnx_ir as ir

from graphweld.autodiff.loops import Loop
from graphweld.autodiff.sequences import RULES
from graphweld.graph.queries import bodies_of, gradient_factor, is_op, values_read
from graphweld.operators import lookup
from graphweld.operators.terms import Term


def is_float(value: ir.Value) -> bool:
    return isinstance(value.type, ir.TensorType) and value.type.dtype.is_floating_point()


def holds_floats(value: ir.Value) -> bool:
    """Whether it is a float tensor, or a sequence of them."""
    kind = value.type.elem_type if isinstance(value.type, ir.SequenceType) else value.type
    return isinstance(kind, ir.TensorType) and kind.dtype.is_floating_point()


def gradient_rule(node: ir.Node) -> Callable[..., Sequence[Term | None]] | None:
    if is_op(node, *RULES):
        return RULES[node.op_type]
    operator = lookup(node.op_type, node.domain)
    return None if operator is None else operator.backward


def varying_values(nodes: Iterable[ir.Node], sources: Iterable[ir.Value]) -> set[ir.Value]:
    """The sources, and what follows from them in these nodes and in their bodies.

    Every output of an operator without a rule counts, whatever its type, so that a gradient that would cross it,
    as through QuantizeLinear, is an error and not a silent zero.
    """
    varying = set(sources)
    _spread(nodes, varying)
    return varying


def _spread(nodes: Iterable[ir.Node], varying: set[ir.Value]) -> None:
    for node in nodes:
        read = node.inputs[:1] if is_op(node, "CastLike") else values_read(node)
        operator = lookup(node.op_type, node.domain)
        if (operator and operator.flat) or varying.isdisjoint(read) or gradient_factor(node) == 0:
            continue
        if is_op(node, "If"):
            for branch in bodies_of(node):
                _spread(branch, varying)
                varying.update(_following(node.outputs, branch.outputs, varying))
        elif is_op(node, "Loop", "Scan"):
            _spread_through_loop(Loop.of(node), varying)
        else:
            narrows = gradient_rule(node) is not None and any(
                value in varying and holds_floats(value) for value in read if value
            )
            varying.update(value for value in node.outputs if not narrows or value.type is None or holds_floats(value))


def _spread_through_loop(loop: Loop, varying: set[ir.Value]) -> None:
    varying.update(_following(loop.states, loop.initial, varying))
    varying.update(_following(loop.items, [sequence.value for sequence in loop.sequences], varying))
    _spread(loop.body, varying)
    while reached := _following(loop.states, loop.updated, varying) - varying:
        varying |= reached
        _spread(loop.body, varying)
    varying.update(_following(loop.node.outputs, [*loop.states, *loop.rows], varying))


def _following(targets: Iterable[ir.Value], sources: Iterable[ir.Value], varying: Set[ir.Value]) -> set[ir.Value]:
    return {target for target, source in zip(targets, sources, strict=False) if source in varying}
