"""Follows an axis of rows, such as the tokens of a sequence, through the operators that treat each row alone."""

from typing import NamedTuple

import onnx_ir as ir

from graphweld.graph.editing import Editor
from graphweld.graph.inference.facts import RULE_ERRORS, Call
from graphweld.graph.queries import is_op, is_read
from graphweld.operators import record_of
from graphweld.operators.axes import normalize_axis
from graphweld.operators.reductions import reduced_axes
from graphweld.operators.shapes import Shape
from graphweld.operators.sizes import Dim, exact_quotient, product

QUANTIZERS = ("DequantizeLinear", "QuantizeLinear")


class Place(NamedTuple):
    """Where the rows are in a tensor. A Reshape may have merged them with `outer` slower steps, and faster ones."""

    axis: int
    outer: Dim = 1


def relocate(place: Place, count: Dim, before: Shape, after: Shape) -> Place | None:
    """Find `count` rows again after a reshape, which leaves the number of steps outside them as it was."""
    outside = product(before[: place.axis]) * place.outer
    for axis, size in enumerate(after):
        outer = exact_quotient(outside, product(after[:axis]))
        if outer is not None and exact_quotient(size, outer * count) is not None:
            return Place(axis, outer)
    return None


def free_axes(editor: Editor, node: ir.Node, index: int) -> dict[int, int]:
    """Map axes of an input to axes of the outputs, where a position of the output reads only that one of the input.

    The input may still be broadcast along such an axis. Reshapes are left to `relocate`.
    """
    several = node.op_type != "Split" and any(map(is_read, node.outputs[1:]))
    result = editor.fact(node.outputs[0]).shape
    if node.domain != "" or several or result is None:
        return {}
    try:
        return _free_axes(editor.inference.call(node), index, len(result))
    except RULE_ERRORS:
        return {}


def is_per_tensor(editor: Editor, node: ir.Node | None) -> bool:
    """Whether the node quantizes or dequantizes with one scale for all elements."""
    return node is not None and is_op(node, *QUANTIZERS) and editor.inference.call(node).fact(1).shape in ((), (1,))


def _free_axes(call: Call, index: int, result_rank: int) -> dict[int, int]:
    op_type, rank = call.op.type, len(call.shape(index))
    aligned = {axis: axis + result_rank - rank for axis in range(rank)}

    def without(*axes: int) -> dict[int, int]:
        return {axis: target for axis, target in aligned.items() if axis not in axes}

    if record_of(call.op).elementwise and not call.attribute("broadcast"):
        return aligned
    if op_type in ("LayerNormalization", "RMSNormalization"):
        first = normalize_axis(call.attribute("axis", -1), result_rank)
        return {axis: target for axis, target in aligned.items() if target < first}
    if op_type == "MatMul" and min(len(call.shape(0)), len(call.shape(1))) > 1:
        return without(rank - 1 - index)
    if op_type == "Gemm" and result_rank == 2 and not call.attribute("transA"):
        return [{0: 0}, {}, {0: 0} if rank == 2 else {}][index]
    if op_type == "Concat":
        return without(normalize_axis(call.attribute("axis"), rank))
    if index > 0:
        return {}
    if op_type == "Expand" or (op_type in QUANTIZERS and call.shape(1) in ((), (1,))):
        return aligned
    if op_type in ("Softmax", "LogSoftmax"):
        first = normalize_axis(call.attribute("axis", 1 if call.op.opset < 13 else -1), rank)
        return without(*range(first, rank)) if call.op.opset < 13 else without(first)
    if record_of(call.op).reduction:
        kept = without(*reduced_axes(call))
        return kept if call.attribute("keepdims", 1) else {axis: target for target, axis in enumerate(kept)}
    if op_type == "Transpose":
        return {axis: target for target, axis in enumerate(call.attribute("perm") or reversed(range(rank)))}
    if op_type == "Split":
        return without(normalize_axis(call.attribute("axis", 0), rank))
    if op_type == "Slice":
        axes = call.listed("axes", 3) or range(len(call.listed("starts", 1) or ()))
        return without(*(normalize_axis(axis, rank) for axis in axes))
    if op_type == "Gather":
        picked = normalize_axis(call.attribute("axis", 0), rank)
        return {axis: axis if axis < picked else target for axis, target in without(picked).items()}
    return {}
