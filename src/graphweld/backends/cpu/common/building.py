"""New nodes for rewrites, with the types and shapes that later properties read."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from graphweld.backends.cpu.common.operands import operand, operands, order_of
from graphweld.backends.cpu.common.sizes import Size, broadcast, is_single, sizes_of
from graphweld.graph.queries import constant_of


def constant(array: np.ndarray, name: str | None = None) -> ir.Value:
    tensor = ir.Tensor(np.asarray(array))
    return ir.Value(name=name, const_value=tensor, type=ir.TensorType(tensor.dtype), shape=ir.Shape(array.shape))


def integers(numbers: Sequence[int]) -> ir.Value:
    return constant(np.array(numbers, np.int64))


def apply(
    op_type: str,
    inputs: Sequence[ir.Value | None],
    sizes: Sequence[Size] | None,
    name: str | None = None,
    **attributes: Any,
) -> ir.Value:
    """The result of a new node, which has the type of its first input."""
    result = ir.node(op_type, inputs, attributes, name=name).outputs[0]
    return describe(result, inputs[0], sizes)


def describe(value: ir.Value, typed_like: ir.Value | None, sizes: Sequence[Size] | None) -> ir.Value:
    if typed_like is not None and typed_like.dtype is not None:
        value.type = ir.TensorType(typed_like.dtype)
    value.shape = None if sizes is None else ir.Shape(sizes)
    return value


def again(
    node: ir.Node, inputs: Sequence[ir.Value | None], sizes: Sequence[Size] | None, **attributes: Any
) -> ir.Value:
    """The result of a copy of `node` that reads other inputs. An attribute given as None is left out."""
    merged = {name: given for name, given in {**node.attributes, **attributes}.items() if given is not None}
    return describe(ir.node(node.op_type, inputs, merged, name=node.name).outputs[0], node.outputs[0], sizes)


def elementwise_again(node: ir.Node, inputs: Sequence[ir.Value | None]) -> ir.Value:
    shapes = [sizes_of(value) for value in inputs if value is not None]
    known = [sizes for sizes in shapes if sizes is not None]
    return again(node, inputs, broadcast(*known) if len(known) == len(shapes) else None)


def rebuilt(
    nodes: Sequence[ir.Node],
    stand_in: Callable[[ir.Value], ir.Value],
    copy: Callable[[ir.Node, list[ir.Value | None]], ir.Value] = elementwise_again,
) -> ir.Value:
    """Copy the nodes onto `stand_in` of each value that they read from outside, and return the last result."""
    values: dict[ir.Value, ir.Value] = {}
    for node in nodes:
        for value in operands(node):
            if value not in values:
                values[value] = stand_in(value)
        values[node.outputs[0]] = copy(node, [None if value is None else values[value] for value in node.inputs])
    return values[nodes[-1].outputs[0]]


def transposed(value: ir.Value, order: Sequence[int], opset: int) -> ir.Value:
    """The value with its axes in this order, after it has been given leading axes of size 1 up to that rank."""
    sizes = sizes_of(value)
    assert sizes is not None
    padded = (1,) * (len(order) - len(sizes)) + sizes
    if (array := constant_of(value)) is not None:
        return constant(array.reshape((1,) * (len(order) - array.ndim) + array.shape).transpose(order))
    if len(sizes) < len(order):
        value = with_axes("Unsqueeze", value, range(len(order) - len(sizes)), padded, opset)
    result = [padded[axis] for axis in order]
    if (producer := value.producer()) is not None and (earlier := order_of(producer)) is not None:
        value, order = operand(producer, 0), [earlier[axis] for axis in order]
    return value if list(order) == sorted(order) else apply("Transpose", [value], result, perm=list(order))


def operand_transposed(value: ir.Value, order: Sequence[int], opset: int) -> ir.Value:
    """An operand for an element-wise node whose result is transposed. A number stays one, as Clip's bounds must."""
    return value if is_single(value) else transposed(value, order, opset)


def inverse(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


def with_axes(op_type: str, value: ir.Value, axes: Sequence[int], sizes: Sequence[Size] | None, opset: int) -> ir.Value:
    """Squeeze or Unsqueeze, whose axes became an input in opset 13."""
    if opset >= 13:
        return apply(op_type, [value, integers(axes)], sizes)
    return apply(op_type, [value], sizes, axes=list(axes))
