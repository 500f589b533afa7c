"""Brings a norm over the channels, or over several trailing axes, to the last axis, where rows are fused.

The Transpose or Reshape on each side is a view. After a convolution, the channels are innermost in memory anyway.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from graphweld.backends.cpu.common.copies import inverse, operand_transposed, rebuilt, transposed
from graphweld.backends.cpu.common.operands import (
    FLOAT,
    axes_of,
    has_one_result,
    is_elementwise,
    keeps_axes,
    operand,
    operands,
)
from graphweld.backends.cpu.common.rules import QuietChain, Rewrite
from graphweld.backends.cpu.common.sizes import is_single, same_sizes
from graphweld.rules import (
    Builder,
    Chain,
    Dim,
    Feature,
    Grow,
    Step,
    Subgraph,
    allows,
    constant_of,
    is_constant,
    is_op,
    sizes_of,
)

_REDUCTIONS = ("ReduceL2", "ReduceMean", "ReduceSum", "ReduceSumSquare")
_NORMS = ("LayerNormalization", "RMSNormalization")


class NormAxes(Rewrite):
    """Puts views around a layer norm or RMS norm that does not work along the last axis alone."""

    name = "norm_axes"

    def create_selector(self) -> Chain:
        return QuietChain(
            Step("Pow", "Mul", optional=True, where=lambda node: node.op_type == "Pow" or len(set(node.inputs)) == 1),
            Step(*_REDUCTIONS, *_NORMS, at=0, where=_is_off_the_last_axis),
            Grow(lambda node: _is_off_the_last_axis(node) or (is_elementwise(node) and not is_op(node, "PRelu"))),
            where=_is_a_norm,
        )

    def create_node(self, subgraph: Subgraph) -> ir.Value:
        first = _reductions(subgraph.nodes)[0]
        sizes, axes, build = sizes_of(first.inputs[0]), axes_of(first), Builder(first)
        assert sizes is not None and axes is not None
        if len(axes) == 1:
            order = [*(axis for axis in range(len(sizes)) if axis not in axes), *axes]
            moved = _on_last_axis(build, subgraph.nodes, lambda value: operand_transposed(build, value, order))
            return transposed(build, moved, inverse(order))
        kept, block = axes[0], [size for size in sizes[axes[0] :] if isinstance(size, int)]
        moved = _on_last_axis(build, subgraph.nodes, lambda value: _flattened(build, value, kept, block))
        return build.reshape(moved, [0] * kept + block)


def _is_off_the_last_axis(node: ir.Node) -> bool:
    if (
        not is_op(node, *_REDUCTIONS, *_NORMS)
        or node.outputs[0].dtype != FLOAT
        or not allows(node, Feature.BROADCASTING)
    ):
        return False
    sizes, axes = sizes_of(node.inputs[0]), axes_of(node)
    if sizes is None or not axes or axes[0] == 0 or not keeps_axes(node) or not has_one_result(node):
        return False
    if len(axes) == 1:
        return axes == (1,) and len(sizes) > 2
    is_trailing = axes == tuple(range(axes[0], len(sizes)))
    return is_trailing and all(isinstance(size, int) and size > 0 for size in sizes[axes[0] :])


def _reductions(nodes: list[ir.Node]) -> list[ir.Node]:
    return [node for node in nodes if node.op_type in _REDUCTIONS + _NORMS]


def _is_a_norm(chain: Chain) -> bool:
    reductions = _reductions(chain.nodes)
    sizes, axes = sizes_of(chain.nodes[-1].outputs[0]), axes_of(reductions[0]) or ()
    if not all(axes_of(node) == axes and same_sizes(sizes_of(node.inputs[0]), sizes) for node in reductions):
        return False
    # Without a square it is a pool that gates or centres its own input, as in squeeze and excitation.
    if not any(node.op_type in ("Pow", "ReduceL2", "ReduceSumSquare", "Sqrt", *_NORMS) for node in chain.nodes):
        return False
    read = [value for node in chain.nodes for value in _tensors_read(node) if value.producer() not in chain.nodes]
    if len(axes) == 1:
        return all(sizes_of(value) is not None for value in read)
    return sizes is not None and all(_can_flatten(value, sizes, axes[0]) for value in read)


def _tensors_read(node: ir.Node) -> list[ir.Value]:
    return [operand(node, 0)] if node.op_type in _REDUCTIONS else operands(node)


def _can_flatten(value: ir.Value, whole: tuple[Dim | None, ...], kept: int) -> bool:
    sizes = sizes_of(value)
    if is_constant(value) and sizes is not None:
        return len(sizes) <= len(whole) - kept
    return same_sizes(sizes, whole)


def _flattened(build: Builder, value: ir.Value, kept: int, block: list[int]) -> ir.Value:
    array, count = constant_of(value), math.prod(block)
    if array is None:
        return build.reshape(value, [0] * kept + [count])
    if is_single(value):
        return value if array.ndim <= 1 else build.constant(array.reshape(1))
    return build.constant(np.broadcast_to(array, block).reshape(count))


def _on_last_axis(build: Builder, nodes: list[ir.Node], move: Callable[[ir.Value], ir.Value]) -> ir.Value:
    tensors = {value for node in nodes for value in _tensors_read(node)}

    def copy(build: Builder, node: ir.Node, inputs: list[ir.Value | None]) -> ir.Value:
        if node.op_type in _NORMS:
            attributes: dict[str, Any] = {**node.attributes, "axis": -1}
            return build.op(node.op_type, *inputs, name=node.name, **attributes)
        if node.op_type in _REDUCTIONS:
            return build.op(node.op_type, inputs[0], [-1], name=node.name)
        return build.repeat(node, inputs)[0]

    return rebuilt(build, nodes, lambda value: move(value) if value in tensors else value, copy)
