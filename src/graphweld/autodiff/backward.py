"""Walks a graph from its outputs to its inputs, and builds the nodes of the gradient."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from graphweld.errors import GraphweldError
from graphweld.graph.building import Builder
from graphweld.graph.plain import to_op
from graphweld.graph.queries import describe, is_op, values_read
from graphweld.operators import Op, lookup
from graphweld.operators.gradients import NoGradient, total
from graphweld.operators.sizes import UnknownError
from graphweld.operators.terms import Term


@dataclass(frozen=True)
class Backward:
    """A node on the way back: its inputs and outputs, and the gradients that reached its outputs."""

    op: Op
    inputs: Sequence[Any]  # Terms, and None for an omitted input.
    outputs: Sequence[Term]
    gradients: Sequence[Term | None]
    wanted: Sequence[bool]

    def get(self, name: str, default: Any = None) -> Any:
        return self.op.attributes.get(name, default)

    def input(self, position: int) -> Any:
        return self.inputs[position] if position < len(self.inputs) else None

    def first(self) -> tuple[Term, Term, Term]:
        """The first input, the first output, and its gradient. No other output may have a gradient."""
        for output, gradient in zip(self.outputs[1:], self.gradients[1:], strict=True):
            if gradient is not None:
                raise NoGradient(f"only its first output has a gradient, and {output.value.name!r} is another")
        assert self.gradients[0] is not None
        return self.inputs[0], self.outputs[0], self.gradients[0]

    def refuse_gradient_for(self, *positions: int) -> None:
        for position in positions:
            if position < len(self.wanted) and self.wanted[position]:
                raise NoGradient(f"it has no gradient for its input {self.inputs[position].value.name!r}")


def is_float(value: ir.Value) -> bool:
    return isinstance(value.type, ir.TensorType) and value.type.dtype.is_floating_point()


def backward(builder: Builder, graph: ir.Graph, outputs: Sequence[ir.Value], wrt: Sequence[ir.Value]) -> list[Term]:
    """Return the gradient of the sum of `outputs` for each of `wrt`. The graph must be sorted and annotated."""
    varying = _varying(graph, wrt)
    arrived = {value: [Term(builder, value).full(1)] for value in outputs if value in varying}
    for node in reversed(graph):
        if any(value in arrived for value in node.outputs):
            gradients = [total(arrived.pop(value)) if value in arrived else None for value in node.outputs]
            first_new = len(builder.nodes)
            for value, gradient in zip(node.inputs, _through(builder, node, gradients, varying), strict=False):
                if value is not None and value in varying and gradient is not None:
                    arrived.setdefault(value, []).append(gradient)
            for new in builder.nodes[first_new:]:
                new.name = f"{node.name}/grad/{new.op_type}"
    return [total(arrived[value]) if value in arrived else Term(builder, value).full(0) for value in wrt]


def _varying(graph: ir.Graph, wrt: Sequence[ir.Value]) -> set[ir.Value]:
    """The values that may change smoothly with `wrt`.

    Every output of an operator without a rule counts, whatever its type, so that a gradient that would cross it,
    as through QuantizeLinear, is an error and not a silent zero.
    """
    varying = set(wrt)
    for node in graph:
        read = node.inputs[:1] if is_op(node, "CastLike") else values_read(node)
        operator = lookup(node.op_type, node.domain)
        if (operator and operator.flat) or varying.isdisjoint(read):
            continue
        narrows = (
            operator and operator.backward and any(value in varying and is_float(value) for value in read if value)
        )
        varying.update(value for value in node.outputs if not narrows or value.type is None or is_float(value))
    return varying


def _through(
    builder: Builder, node: ir.Node, gradients: Sequence[Term | None], varying: Collection[ir.Value]
) -> Sequence[Term | None]:
    operator = lookup(node.op_type, node.domain)
    if operator is None or operator.backward is None:
        raise GraphweldError(f"cannot differentiate {describe(node)}: {node.op_type} has no gradient rule")
    if is_op(node, "Dropout"):
        _expose_mask(node)
        gradients = [*gradients, None][:2]
    op = to_op(node)
    operands = op.arrange(node.inputs, builder.constant)
    inputs = [None if value is None else Term(builder, value) for value in operands]
    outputs = [Term(builder, value) for value in node.outputs]
    wanted = [value in varying for value in operands]
    try:
        return operator.backward(Backward(op, inputs, outputs, gradients, wanted))
    except (NoGradient, UnknownError) as reason:
        raise GraphweldError(f"cannot differentiate {describe(node)}: {reason}") from None
    except (ValueError, IndexError, TypeError) as error:
        raise GraphweldError(f"cannot differentiate {describe(node)}, which is not valid: {error}") from error


def _expose_mask(node: ir.Node) -> None:
    """The gradient must drop the same elements as the run that it belongs to."""
    node.resize_outputs(2)
    node.outputs[1].name = node.outputs[1].name or f"{node.name}/mask"
    node.outputs[1].dtype = ir.DataType.BOOL
