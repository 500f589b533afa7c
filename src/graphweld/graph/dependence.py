"""Which values are settled once the shapes of a graph's inputs are."""

import onnx_ir as ir

from graphweld.graph.plain import to_op
from graphweld.graph.queries import bodies_of, is_constant, is_custom, is_op, values_read
from graphweld.operators import is_deterministic, lookup
from graphweld.operators.kinds import SHAPE_READERS


def shape_derived(graph: ir.Graph) -> set[ir.Value]:
    """Return the values that are computed from constants and from the shapes of other values alone.

    The constants that the graph reads are among them. The shape may be that of any value, even one whose own shape
    depends on data. The graph must be in topological order.
    """
    derived: set[ir.Value] = {value for value in graph.initializers.values() if is_constant(value)}
    for node in graph:
        read = values_read(node)
        derived.update(value for value in read if is_constant(value))
        if is_op(node, *SHAPE_READERS) or (is_pure(node) and all(value in derived for value in read)):
            derived.update(node.outputs)
    return derived


def is_pure(node: ir.Node) -> bool:
    """Whether the node is a standard or a custom operator without a body, whose outputs follow from its inputs."""
    if (node.domain != "" and not is_custom(node)) or bodies_of(node):
        return False
    # Few operators are ever random, and reading a node costs more than the rest of this.
    operator = lookup(node.op_type, node.domain)
    return operator is None or not operator.random or is_deterministic(to_op(node))
