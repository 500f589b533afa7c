"""Follows an axis of rows, such as the tokens of a sequence, through the operators that treat each row alone."""

import math
from typing import NamedTuple

import onnx_ir as ir

from graphweld.backends.cpu.common.operands import axes_of, keeps_axes, order_of
from graphweld.backends.cpu.common.stored import is_block_product
from graphweld.backends.cpu.skipping.selections import sliced_axes
from graphweld.rules import (
    Dim,
    Editor,
    exact_quotient,
    input_at,
    is_constant,
    is_op,
    is_pure,
    is_read,
    is_row_wise_group,
    open_group,
    to_op,
    traits_of,
)

Shape = tuple[Dim, ...]
QUANTIZERS = ("DequantizeLinear", "QuantizeLinear")
# A key in a call's `meta`.
_ROW_USE = "graphweld.row_use"


class Place(NamedTuple):
    """Where the rows are in a tensor. A Reshape may have merged them with `outer` slower steps, and faster ones."""

    axis: int
    outer: Dim = 1


def relocate(place: Place, count: Dim, before: Shape, after: Shape) -> Place | None:
    """Find `count` rows again after a reshape, which leaves the number of steps outside them as it was."""
    outside = math.prod(before[: place.axis]) * place.outer
    for axis, size in enumerate(after):
        outer = exact_quotient(outside, math.prod(after[:axis]))
        if outer is not None and exact_quotient(size, outer * count) is not None:
            return Place(axis, outer)
    return None


class RowUse(NamedTuple):
    """How a node that computes row by row reads its inputs. Those at the positions in `whole` serve every row."""

    whole: frozenset[int] = frozenset()
    has_product: bool = False


def row_use(editor: Editor, node: ir.Node) -> RowUse:
    if is_op(node, "Gemm", "MatMul"):
        return RowUse(frozenset([1]), has_product=True)
    return _foreign_row_use(editor, node) or RowUse()


def free_axes(editor: Editor, node: ir.Node, index: int) -> dict[int, int]:
    """Map axes of an input to axes of the outputs, where a position of the output reads only that one of the input.

    The input may still be broadcast along such an axis. Reshapes are left to `relocate`.
    """
    several = node.op_type != "Split" and any(map(is_read, node.outputs[1:]))
    rank, result_rank = _rank(editor, node.inputs[index]), _rank(editor, node.outputs[0])
    if several or not rank or result_rank is None:
        return {}
    if (use := _foreign_row_use(editor, node)) is not None:
        return {} if index in use.whole else _leading_axes(rank, result_rank)
    return _free_axes(editor, node, index, rank, result_rank) if node.domain == "" or _is_pure_elementwise(node) else {}


def is_per_tensor(editor: Editor, node: ir.Node | None) -> bool:
    """Whether the node quantizes or dequantizes with one scale for all elements."""
    scale = input_at(node, 1) if node is not None and is_op(node, *QUANTIZERS) else None
    return scale is not None and editor.fact(scale).shape in ((), (1,))


def _is_pure_elementwise(node: ir.Node) -> bool:
    return traits_of(node).elementwise and is_pure(node)


def _rank(editor: Editor, value: ir.Value | None) -> int | None:
    shape = None if value is None else editor.fact(value).shape
    return None if shape is None else len(shape)


def _leading_axes(rank: int, result_rank: int) -> dict[int, int]:
    return {axis: axis + result_rank - rank for axis in range(rank - 1)}


def _free_axes(editor: Editor, node: ir.Node, index: int, rank: int, result_rank: int) -> dict[int, int]:
    op_type, traits = node.op_type, traits_of(node)
    aligned = {axis: axis + result_rank - rank for axis in range(rank)}

    def without(*axes: int) -> dict[int, int]:
        mixed = {axis % rank for axis in axes}
        return {axis: target for axis, target in aligned.items() if axis not in mixed}

    if traits.elementwise and (node.domain != "" or not to_op(node).attributes.get("broadcast")):
        return aligned
    if op_type in ("LayerNormalization", "RMSNormalization"):
        return {axis: target for axis, target in aligned.items() if target < min(axes_of(node) or (0,))}
    if op_type == "MatMul" and all((_rank(editor, value) or 0) > 1 for value in node.inputs):
        return without(rank - 1 - index)
    if op_type == "Gemm" and result_rank == 2 and not node.attributes.get_int("transA", 0):
        return {0: 0} if index != 1 and rank == 2 else {}
    if op_type == "Concat":
        return without(node.attributes.get_int("axis", 1))
    if index > 0:
        return {}
    if op_type == "Expand" or is_per_tensor(editor, node):
        return aligned
    if (op_type in ("Softmax", "LogSoftmax") or traits.reduction) and (axes := axes_of(node)) is not None:
        kept = without(*axes)
        return kept if keeps_axes(node) else {axis: target for target, axis in enumerate(kept)}
    if (order := order_of(node)) is not None:
        return {axis: target for target, axis in enumerate(order)}
    if op_type == "Split":
        return without(node.attributes.get_int("axis", 0))
    if op_type == "Slice" and (sliced := sliced_axes(node)) is not None:
        return without(*sliced)
    if op_type == "Gather":
        picked = node.attributes.get_int("axis", 0) % rank
        return {axis: axis if axis < picked else target for axis, target in without(picked).items()}
    return {}


def _foreign_row_use(editor: Editor, call: ir.Node) -> RowUse | None:
    """Of a product on weights in blocks, or of a row-wise group."""
    if is_block_product(call):
        return RowUse(frozenset(index for index, value in enumerate(call.inputs) if index and value), has_product=True)
    if not is_row_wise_group(call):
        return None
    if _ROW_USE not in call.meta:
        call.meta[_ROW_USE] = _read_body(editor.model, call)
    return call.meta[_ROW_USE]


def _read_body(model: ir.Model, call: ir.Node) -> RowUse | None:
    """The property vouches for its kernel and for unknown operators. The standard ones are checked, as they may run."""
    body = open_group(model, call)
    editor = Editor(body.model, annotated=True)
    by_rows: set[ir.Value | None] = set()
    in_full: set[ir.Value | None] = set()
    for node in body.model.graph:
        if is_op(node, "Expand", "Gather"):
            return None
        result_rank = _rank(editor, node.outputs[0]) or 0
        for index, value in enumerate(node.inputs):
            rank = _rank(editor, value)
            if value is None or (index > 0 and rank in (0, 1)):
                continue
            if rank == 2 and (index in row_use(editor, node).whole or (node.domain != "" and is_constant(value))):
                in_full.add(value)
            elif rank is None or rank > result_rank:
                return None
            elif (
                node.domain != "" or _leading_axes(rank, result_rank).items() <= free_axes(editor, node, index).items()
            ):
                by_rows.add(value)
            else:
                return None
    if in_full & by_rows or any(value and value.producer() for value in in_full):
        return None
    # An input may be given twice, or be a constant that only the kernel reads.
    pairs = list(zip(call.inputs, body.inputs, strict=True))
    with_rows = {outer for outer, inner in pairs if inner in by_rows}
    whole = {outer for outer, inner in pairs if inner in in_full or (is_constant(outer) and outer not in with_rows)}
    has_product = any(is_op(node, "Gemm", "MatMul") for node in body.model.graph)
    return RowUse(frozenset(index for index, outer in enumerate(call.inputs) if outer in whole), has_product)
