"""Walks a graph from its outputs to its inputs, and builds the nodes of the gradient."""

import contextlib
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from graphweld.autodiff.control_flow import ControlFlow, Seeds, expose_mask
from graphweld.autodiff.sequences import filled, summed
from graphweld.autodiff.varying import gradient_rule, varying_values
from graphweld.errors import GraphweldError
from graphweld.graph.building import Builder
from graphweld.graph.plain import to_op
from graphweld.graph.queries import describe, gradient_factor, is_op
from graphweld.operators import Op
from graphweld.operators.gradients import NoGradient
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


def backward(builder: Builder, nodes: Sequence[ir.Node], seeds: Seeds, wrt: Sequence[ir.Value]) -> list[Term]:
    """From the gradients of some results of sorted, annotated nodes, to the gradient of each of `wrt`."""
    varying = varying_values(nodes, wrt)
    arrived: dict[ir.Value, list[Term]] = {}

    def deliver(gradients: Iterable[tuple[ir.Value | None, Term | None]]) -> None:
        for value, gradient in gradients:
            if value is not None and value in varying and gradient is not None:
                arrived.setdefault(value, []).append(gradient)

    deliver(seeds)
    for node in reversed(nodes):
        if any(value in arrived for value in node.outputs):
            gradients = [summed(arrived.pop(value)) if value in arrived else None for value in node.outputs]
            first_new = len(builder.nodes)
            with explaining_failure(node):
                if is_op(node, "If", "Loop", "Scan"):
                    deliver(ControlFlow(builder, node, varying, backward).gradients(gradients))
                else:
                    deliver(zip(node.inputs, _through(builder, node, gradients, varying), strict=False))
            for new in builder.nodes[first_new:]:
                new.name = f"{node.name}/grad/{new.op_type}"
    return [summed(arrived[value]) if value in arrived else filled(Term(builder, value), 0) for value in wrt]


@contextlib.contextmanager
def explaining_failure(node: ir.Node) -> Iterator[None]:
    try:
        yield
    except GraphweldError:  # it names a node of a body
        raise
    except (NoGradient, UnknownError) as reason:
        raise GraphweldError(f"cannot differentiate {describe(node)}: {reason}") from None
    except (ValueError, LookupError, TypeError) as error:
        raise GraphweldError(f"cannot differentiate {describe(node)}, which is not valid: {error}") from error


def _through(
    builder: Builder, node: ir.Node, gradients: Sequence[Term | None], varying: Collection[ir.Value]
) -> Sequence[Term | None]:
    if (rule := gradient_rule(node)) is None:
        raise NoGradient(f"{node.op_type} has no gradient rule")
    if (factor := gradient_factor(node)) != 1:
        return [gradient and gradient * factor for gradient in gradients]
    if is_op(node, "Dropout"):
        expose_mask(node)
        gradients = [*gradients, None][:2]
    op = to_op(node)
    operands = op.arrange(node.inputs, builder.constant)
    inputs = [None if value is None else Term(builder, value) for value in operands]
    outputs = [Term(builder, value) for value in node.outputs]
    return rule(Backward(op, inputs, outputs, gradients, [value in varying for value in operands]))
