"""Copies of matched nodes and values, with their axes in another arrangement."""

from collections.abc import Callable, Sequence

import onnx_ir as ir

from graphweld.backends.cpu.common.operands import operand, operands, order_of
from graphweld.backends.cpu.common.sizes import is_single
from graphweld.rules import Builder, constant_of

Copy = Callable[[Builder, ir.Node, list[ir.Value | None]], ir.Value]


def repeated(build: Builder, node: ir.Node, inputs: list[ir.Value | None]) -> ir.Value:
    return build.repeat(node, inputs)[0]


def rebuilt(
    build: Builder, nodes: Sequence[ir.Node], stand_in: Callable[[ir.Value], ir.Value], copy: Copy = repeated
) -> ir.Value:
    """Copy the nodes onto `stand_in` of each value that they read from outside, and return the last result."""
    values: dict[ir.Value, ir.Value] = {}
    for node in nodes:
        for value in operands(node):
            if value not in values:
                values[value] = stand_in(value)
        values[node.outputs[0]] = copy(build, node, [None if value is None else values[value] for value in node.inputs])
    return values[nodes[-1].outputs[0]]


def transposed(build: Builder, value: ir.Value, order: Sequence[int]) -> ir.Value:
    """The value with its axes in this order, after it has been given leading axes of size 1 up to that rank."""
    if (array := constant_of(value)) is not None:
        return build.constant(array.reshape((1,) * (len(order) - array.ndim) + array.shape).transpose(order))
    value = build.unsqueeze(value, range(len(order) - len(build.shape(value))))
    if (producer := value.producer()) is not None and (earlier := order_of(producer)) is not None:
        value, order = operand(producer, 0), [earlier[axis] for axis in order]
    return build.transpose(value, order)


def operand_transposed(build: Builder, value: ir.Value, order: Sequence[int]) -> ir.Value:
    """An operand for an element-wise node whose result is transposed. A number stays one, as Clip's bounds must."""
    return value if is_single(value) else transposed(build, value, order)


def inverse(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)
