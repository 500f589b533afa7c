"""Moves work out of the body of a gradient's loop."""

from collections.abc import Callable, Collection, Container

import onnx_ir as ir

from graphweld.graph.annotations import sizes_of, typed_like
from graphweld.graph.building import Builder
from graphweld.graph.plain import to_op
from graphweld.graph.queries import input_at, is_op, producer_of
from graphweld.operators.terms import Term

# From a function that gives the stack of a body's value, to a sum over all trips.
Total = Callable[[Callable[[ir.Value], Term]], Term]


def total_from_stacks(
    value: ir.Value | None, can_stack: Callable[[ir.Value], bool], rows: list[ir.Value]
) -> Total | None:
    """If a weight's gradient is made of products, their sum over the trips is one long product each.

    That spares each trip a pass over the whole sum. The operands that the loop must stack are added to `rows`.
    """
    node = value.producer() if value else None
    if node is None or not _is_matrix(value):
        return None
    if is_op(node, "MatMul", "Gemm"):
        return _product_from_stacks(node, can_stack, rows)
    if not is_op(node, "Add", "Identity", "Transpose"):
        return None
    if is_op(node, "Add") and sizes_of(node.inputs[0]) != sizes_of(node.inputs[1]):
        return None
    parts = [part for operand in node.inputs if (part := total_from_stacks(operand, can_stack, rows))]
    if len(parts) < len(node.inputs):
        return None
    first, *rest = parts
    return lambda stack: first(stack).apply(node.op_type, *(part(stack) for part in rest), **to_op(node).attributes)


def _product_from_stacks(node: ir.Node, can_stack: Callable[[ir.Value], bool], rows: list[ir.Value]) -> Total | None:
    attributes, sizes = to_op(node).attributes, sizes_of(node.outputs[0]) or ()
    if (
        input_at(node, 2)
        or attributes.get("alpha", 1) != 1
        or not all(isinstance(size, int) and size for size in sizes)
    ):
        return None
    operands = []
    for operand, is_ready in zip(node.inputs, (attributes.get("transA"), not attributes.get("transB")), strict=False):
        operand = operand if is_ready else _before_transposing(operand)  # the summed axis must come first
        if operand is None or not _is_matrix(operand) or not can_stack(operand):
            return None
        operands.append(operand)
    rows += operands

    def total(stack: Callable[[ir.Value], Term]) -> Term:
        left, right = (stack(each).apply("Reshape", [-1, size]) for each, size in zip(operands, sizes, strict=True))  # type: ignore[list-item]
        return left.transpose(1, 0) @ right

    return total


def lay_out_weights(inner: Builder, outer: Builder, captured: Collection[ir.Value], kept: Container[ir.Value]) -> None:
    """Let each product read a captured matrix along its summed axis, the one way that needs no copy on each trip."""
    nodes, inner.nodes = inner.nodes, []
    for node in nodes:
        inner.nodes.append(node)
        if not is_op(node, "MatMul") or node.outputs[0] in kept or not all(map(_is_matrix, node.inputs)):
            continue
        (left, right), result = node.inputs, node.outputs[0]
        matrix, is_turned = right, False
        while (source := _before_transposing(matrix)) is not None and matrix not in captured:
            matrix, is_turned = source, not is_turned
        if matrix in captured:
            turned = matrix if is_turned else outer.op("Transpose", matrix, perm=[1, 0])
            result.replace_all_uses_with(typed_like(inner.op("Gemm", left, turned, transB=1, name=node.name), result))


def _is_matrix(value: ir.Value | None) -> bool:
    return len(sizes_of(value) or ()) == 2


def _before_transposing(matrix: ir.Value | None) -> ir.Value | None:
    node = producer_of(matrix, "Transpose")
    return node.inputs[0] if node is not None and node.attributes.get_ints("perm", [1])[0] == 1 else None
