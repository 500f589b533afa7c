"""Replaces the calls to a model's own functions by their bodies. Groups stay as they are."""

import graphlib
from collections.abc import Mapping

import onnx
import onnx_ir as ir

from graphweld.errors import GraphweldError
from graphweld.graph.cleanup import discard
from graphweld.graph.copying import Copier, share_opsets
from graphweld.graph.groups import is_group
from graphweld.graph.limits import DEEPEST_CALL, MOST_NODES
from graphweld.graph.lineage import lineage_of
from graphweld.graph.names import make_names_unique
from graphweld.graph.ordering import check_nesting, put_in_order
from graphweld.graph.queries import describe, graphs_within, is_read


def inline_functions(model: ir.Model) -> None:
    if not model.functions:
        return
    _check_calls(model)
    plain = {key: function for key, function in model.functions.items() if not is_group(function)}
    if not plain:
        return
    for function in plain.values():
        put_in_order(function.graph)
    for root in (model.graph, *(function.graph for function in model.functions.values() if is_group(function))):
        for graph in graphs_within(root):
            # The loop also comes to the nodes that it inserts, and so to nested calls.
            for node in graph:
                if (callee := plain.get(node.op_identifier())) is not None:
                    _import_opsets(root.opset_imports, callee)
                    inlined = inline_call(node, callee)
                    if (lineage := lineage_of(model)) is not None:
                        lineage.inline(node, inlined)
        check_nesting(root)
        make_names_unique(root)
    for key in plain:
        del model.functions[key]
    share_opsets(model)


def inline_call(call: ir.Node, function: ir.Function) -> list[ir.Node]:
    """Put a copy of the function's nodes in the place of the call, and return them. Their names may clash."""
    if len(call.inputs) > len(function.inputs) or len(call.outputs) > len(function.outputs):
        raise GraphweldError(f"{describe(call)} has more inputs or outputs than its function")
    assert call.graph is not None
    arguments = dict.fromkeys(function.inputs) | dict(zip(function.inputs, call.inputs, strict=False))
    copier = Copier(arguments, {**function.attributes, **call.attributes})
    nodes = copier.copy_nodes(function)
    for node in nodes:
        node.name = f"{call.name}/{node.name or node.op_type}"
        for value in node.outputs:
            value.name = value.name and f"{call.name}/{value.name}"
    unclaimed = {value for node in nodes for value in node.outputs}
    for output, formal in zip(call.outputs, function.outputs, strict=False):
        if not is_read(output):
            continue
        result = copier.copy_value(formal)
        if result is None:
            raise GraphweldError(f"{describe(call)} omits the input that its function returns as {output.name!r}")
        if result not in unclaimed:
            nodes.append(ir.Node("", "Identity", [result], name=f"{call.name}/Identity"))
            result = nodes[-1].outputs[0]
        unclaimed.discard(result)
        result.name, result.type, result.shape = output.name, output.type or result.type, output.shape
        output.replace_all_uses_with(result, replace_graph_outputs=True)
    call.graph.insert_after(call, nodes)
    discard(call)
    return nodes


def changed_operator(function: ir.Function, imports: Mapping[str, int]) -> ir.Node | None:
    """Return a node of the function that would mean something else under these operator sets."""
    for node in function.all_nodes():
        versions = {function.opset_imports.get(node.domain), imports.get(node.domain)} - {None}
        if len(versions) > 1 and len({_defined_in(node, version or 0) for version in versions}) > 1:
            return node
    return None


def _defined_in(node: ir.Node, opset: int) -> int | None:
    known = onnx.defs.has(node.op_type, opset, node.domain)
    return onnx.defs.get_schema(node.op_type, opset, node.domain).since_version if known else None


def _import_opsets(imports: dict[str, int], function: ir.Function) -> None:
    if (node := changed_operator(function, imports)) is not None:
        raise GraphweldError(
            f"function {function.name!r} imports operator set {function.opset_imports[node.domain]} and the model "
            f"{imports[node.domain]}, which define {node.op_type} differently"
        )
    for domain, version in function.opset_imports.items():
        imports.setdefault(domain, version)


def _check_calls(model: ir.Model) -> None:
    """Refuse recursion, and calls that stand for too much, before anything is copied."""
    calls = {key: [node.op_identifier() for node in function.all_nodes()] for key, function in model.functions.items()}
    sizes: dict[ir.OperatorIdentifier, int] = {}
    depths: dict[ir.OperatorIdentifier, int] = {}
    try:
        for key in graphlib.TopologicalSorter(calls).static_order():
            if key in calls:
                sizes[key] = 1 + sum(sizes.get(callee, 1) for callee in calls[key])
                depths[key] = 1 + max((depths.get(callee, 0) for callee in calls[key]), default=0)
                if depths[key] > DEEPEST_CALL:
                    raise GraphweldError(f"function {key[1]!r} nests calls past the limit of {DEEPEST_CALL}")
    except graphlib.CycleError as error:
        raise GraphweldError(f"function {error.args[1][0][1]!r} is recursive") from None
    total = 0
    for node in model.graph.all_nodes():
        total += sizes.get(node.op_identifier(), 0)
        if total > MOST_NODES:
            raise GraphweldError(f"{describe(node)} takes the model past the limit of {MOST_NODES:,} inlined nodes")
