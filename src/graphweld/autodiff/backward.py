"""Walks a graph from its outputs to its inputs, and builds the nodes of the gradient."""

from collections.abc import Collection, Sequence

import onnx_ir as ir

from graphweld.autodiff.rules import RULES, NoGradient, Step, total
from graphweld.errors import GraphweldError
from graphweld.graph.building import Builder
from graphweld.graph.plain import to_op
from graphweld.graph.queries import describe, is_op, values_read
from graphweld.operators.sizes import UnknownError
from graphweld.operators.terms import Term

# Their outputs change in steps or not at all as their inputs' values change, so their gradient is zero.
_FLAT = (
    *("ArgMax", "ArgMin", "Ceil", "Floor", "Hardmax", "NonMaxSuppression", "NonZero", "Round", "Sign"),
    *("Equal", "Greater", "GreaterOrEqual", "IsInf", "IsNaN", "Less", "LessOrEqual"),
    *("EyeLike", "RandomNormalLike", "RandomUniformLike", "Shape", "Size"),
)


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
        if is_op(node, *_FLAT) or varying.isdisjoint(read):
            continue
        narrows = is_op(node, *RULES) and any(value in varying and is_float(value) for value in read if value)
        varying.update(value for value in node.outputs if not narrows or value.type is None or is_float(value))
    return varying


def _through(
    builder: Builder, node: ir.Node, gradients: Sequence[Term | None], varying: Collection[ir.Value]
) -> Sequence[Term | None]:
    if node.domain or node.op_type not in RULES:
        raise GraphweldError(f"cannot differentiate {describe(node)}: {node.op_type} has no gradient rule")
    if is_op(node, "Dropout"):
        _expose_mask(node)
        gradients = [*gradients, None][:2]
    inputs = [None if value is None else Term(builder, value) for value in node.inputs]
    outputs = [Term(builder, value) for value in node.outputs]
    step = Step(to_op(node), inputs, outputs, gradients, [value in varying for value in node.inputs])
    try:
        return RULES[node.op_type](step)
    except (NoGradient, UnknownError) as reason:
        raise GraphweldError(f"cannot differentiate {describe(node)}: {reason}") from None
    except (ValueError, IndexError, TypeError) as error:
        raise GraphweldError(f"cannot differentiate {describe(node)}, which is not valid: {error}") from error


def _expose_mask(node: ir.Node) -> None:
    """The gradient must drop the same elements as the run that it belongs to."""
    node.resize_outputs(2)
    node.outputs[1].name = node.outputs[1].name or f"{node.name}/mask"
    node.outputs[1].dtype = ir.DataType.BOOL
