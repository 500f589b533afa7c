"""Questions about a node's operands and about who can see its result."""

from collections.abc import Sequence

import onnx_ir as ir

from graphweld.backends.cpu.common.sizes import is_single
from graphweld.rules import (
    ROW_WISE,
    constant_of,
    has_formula,
    integers_at,
    is_constant,
    is_op,
    producer_of,
    rank_of,
    to_op,
    why_visible,
)

# What a pattern's test returns: True, False, or the reason for a near miss.
Verdict = bool | str

FLOAT = ir.DataType.FLOAT
_LANE_TYPES = (FLOAT, ir.DataType.BOOL)
_INDEX_TYPES = (ir.DataType.INT32, ir.DataType.INT64)


def operand(node: ir.Node, index: int) -> ir.Value:
    """An input that the operator requires."""
    value = node.inputs[index]
    assert value is not None
    return value


def operands(node: ir.Node) -> list[ir.Value]:
    return [value for value in node.inputs if value is not None]


def other_operand(node: ir.Node, value: ir.Value) -> ir.Value:
    """The input of a binary operator that is not `value`, or `value` if it is both."""
    return operand(node, 1 if node.inputs[0] is value else 0)


def scalar_of(value: ir.Value | None) -> float | None:
    """The number in a constant of one element."""
    array = constant_of(value) if is_single(value) else None
    return None if array is None else float(array.item())


def is_weight(value: ir.Value | None) -> bool:
    """Whether the value is a constant, or a quantized one."""
    dequantize = producer_of(value, "DequantizeLinear")
    return is_constant(value) if dequantize is None else all(map(is_constant, operands(dequantize)))


def has_one_result(node: ir.Node) -> bool:
    """Whether nobody wants the optional outputs."""
    return not any(why_visible(value, ()) for value in node.outputs[1:])


def is_scaling(node: ir.Node | None) -> bool:
    """Whether the node multiplies or divides by a constant number."""
    return node is not None and scaled_operand(node) is not None


def scaled_operand(node: ir.Node) -> ir.Value | None:
    if is_op(node, "Mul", "Div") and scalar_of(node.inputs[1]) is not None:
        return node.inputs[0]
    if is_op(node, "Mul") and scalar_of(node.inputs[0]) is not None:
        return node.inputs[1]
    return None


def is_float(node: ir.Node) -> Verdict:
    """Whether the node's result is of the type that kernels compute in."""
    result = node.outputs[0]
    if result.dtype is None:
        return f"the type of {result.name} is not known"
    return result.dtype == FLOAT or f"{result.name} is {result.dtype.name}, and the kernels take FLOAT"


def is_elementwise(node: ir.Node) -> bool:
    """Whether a kernel can apply the node lane by lane."""
    if not has_formula(node) or node.outputs[0].dtype not in _LANE_TYPES:
        return False
    if "broadcast" in node.attributes:  # before opset 7, operands were lined up by another rule
        return False
    if node.op_type == "Cast":
        return operand(node, 0).dtype in _LANE_TYPES + _INDEX_TYPES
    if node.op_type == "Pow" and is_constant(node.inputs[1]):
        return True
    return all(value.dtype in _LANE_TYPES for value in operands(node))


def is_inference_batchnorm(node: ir.Node) -> bool:
    """Whether the node normalizes each channel by given statistics. Extra outputs mean that it gathers its own."""
    return (
        is_op(node, "BatchNormalization")
        and not any(value.name for value in node.outputs[1:])
        and not node.attributes.get_int("training_mode", 0)
        and node.attributes.get_int("spatial", 1) == 1
        and to_op(node).attributes.get("is_test", 1) == 1
    )


def axes_of(node: ir.Node) -> tuple[int, ...] | None:
    """The sorted axes that a reduction, softmax or normalization works along, counted from the front."""
    rank = rank_of(node.inputs[0])
    if not rank:
        return None
    if node.op_type.startswith("Reduce"):
        axes: Sequence[int] | None = integers_at(node, 1)
        if axes is None:
            return None
        if not axes:
            return () if node.attributes.get_int("noop_with_empty_axes", 0) else tuple(range(rank))
    else:
        attributes = to_op(node).attributes
        first, is_alone = attributes.get("axis", -1), node.op_type.endswith("Softmax") and not attributes.get("flatten")
        axes = [first] if is_alone else range(first, 0 if first < 0 else rank)
    if not all(-rank <= axis < rank for axis in axes):
        return None
    return tuple(sorted({axis % rank for axis in axes}))


def order_of(node: ir.Node | None) -> tuple[int, ...] | None:
    """The permutation of a Transpose."""
    rank = rank_of(node.inputs[0]) if node is not None and is_op(node, "Transpose") else None
    if node is None or rank is None:
        return None
    order = tuple(node.attributes.get_ints("perm") or reversed(range(rank)))
    return order if sorted(order) == list(range(rank)) else None


def keeps_axes(node: ir.Node) -> bool:
    return node.attributes.get_int("keepdims", 1) == 1


def is_row_wise(node: ir.Node) -> bool:
    """Whether a kernel can apply the node to one row at a time."""
    return (
        node.domain == ""
        and node.op_type in ROW_WISE
        and node.outputs[0].dtype == FLOAT
        and axes_of(node) == ((rank_of(node.inputs[0]) or 0) - 1,)
        and keeps_axes(node)
        and has_one_result(node)
    )
