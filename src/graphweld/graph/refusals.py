"""Why a node of ONNX Runtime's or of the user's was not rewritten. It is an error only if no plug-in takes the node."""

import onnx_ir as ir

from graphweld.graph.plain import to_op
from graphweld.graph.queries import is_read
from graphweld.operators import lookup
from graphweld.operators.signatures import signature_of

_KEY = "graphweld.refusal"


def objection_to(node: ir.Node) -> str | None:
    """Name an input, output or attribute of the node that its rewrite would not honour."""
    signature = signature_of(node.op_type, node.domain)
    if signature is None:
        return None
    given, read = [value is not None for value in node.inputs], [is_read(value) for value in node.outputs]
    return signature.objection(to_op(node), given, read)


def note_refusal(node: ir.Node, reason: str) -> None:
    if _must_expand(node):
        node.metadata_props[_KEY] = reason


def refusal_of(node: ir.Node) -> str | None:
    return (objection_to(node) or node.metadata_props.get(_KEY)) if _must_expand(node) else None


def _must_expand(node: ir.Node) -> bool:
    operator = lookup(node.op_type, node.domain)
    return operator is not None and (operator.signature is not None or (operator.is_custom and not operator.bind))
