"""Questions that rules ask, and that take more than one layer to answer."""

import onnx_ir as ir

from graphweld.graph.expansion import needs_expansion
from graphweld.graph.plain import to_op
from graphweld.graph.refusals import refusal_of
from graphweld.operators import Implementation, Operator, bind, lookup
from graphweld.partitioner.edges import readers_of, why_visible

_UNDEFINED = Operator("")


def only_reader(value: ir.Value) -> ir.Node | None:
    """The one node that reads the value, if no one else can see it."""
    first = readers_of(value)[:1]
    return first[0] if first and first[0].graph is value.graph and not why_visible(value, first) else None


def traits_of(node: ir.Node) -> Operator:
    """The record of the node's operator. A group, or an operator that nobody defined, has one with no traits."""
    return lookup(node.op_type, node.domain) or _UNDEFINED


def can_run(node: ir.Node) -> bool:
    """Whether graphweld has an implementation of this variant of the operator, or can spell it with others."""
    if refusal_of(node) is not None:
        return False
    return implementation_of(node) is not None or needs_expansion(node) or traits_of(node).signature is not None


def implementation_of(node: ir.Node) -> Implementation | None:
    """A function from an array for each of the node's inputs to a list of its results, if graphweld has one."""
    return bind(to_op(node))
