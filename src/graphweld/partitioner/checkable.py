"""Keeps a partitioned model within what onnx's full check can follow."""

import onnx
import onnx_ir as ir

from graphweld.graph.groups import DOMAIN, Group, find_group, operators_in
from graphweld.graph.opening import is_static_region, open_groups


def open_opaque_regions(model: ir.Model) -> None:
    """Open each static region that has a group with an operator unknown to onnx. Compiling makes the region again.

    The checker reads no declared type inside a function, so it would find none for that group's results.
    """

    def is_opaque(region: Group) -> bool:
        calls = [node for node in region.function if find_group(model, node)] if is_static_region(region) else []
        operators = (operator for call in calls for operator in operators_in(model, call))
        return any(node.domain and not onnx.defs.has(node.op_type, node.domain) for node in operators)

    if any(domain not in ("", DOMAIN) for domain in model.opset_imports):
        open_groups(model, is_opaque)
