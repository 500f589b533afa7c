"""Makes sense of what `create_node` returned, and refuses what could not run."""

from collections.abc import Iterable, Sequence

import onnx
import onnx_ir as ir

from graphweld.errors import GraphweldError
from graphweld.partitioner.blame import describe
from graphweld.partitioner.edges import inputs_of
from graphweld.partitioner.properties import Replacement
from graphweld.partitioner.subgraph import Subgraph


def read_replacement(subgraph: Subgraph, replacement: Replacement) -> tuple[dict[ir.Value, ir.Value], list[ir.Node]]:
    """Return the stand-in for each output of the subgraph, and the nodes that were returned."""
    items = list(replacement) if isinstance(replacement, Sequence) else [replacement]
    nodes = [item for item in items if isinstance(item, ir.Node)]
    values = [item for item in items if isinstance(item, ir.Value)]
    if len(nodes) + len(values) < len(items):
        raise GraphweldError(f"it must return nodes, values or None, not {replacement!r}")
    outputs: Sequence[ir.Value] = subgraph.outputs
    if tuple(items) == subgraph._members:
        values = list(outputs)
    elif nodes and not values:
        values = list(nodes[-1].outputs)
        if len(values) != len(outputs):
            values = [value for node in nodes for value in node.outputs if value.name != "" and not value.uses()]
    for outline in subgraph._outlines:
        if (len(outline.call.inputs), len(outline.call.outputs)) != (len(outline.inputs), len(outline.outputs)):
            raise GraphweldError("the call's inputs or outputs were resized; edit the subgraph's before outlining")
        if items == [outline.call]:
            outputs, values = outline.outputs, list(outline.call.outputs)
    if len(values) != len(outputs):
        names = ", ".join(repr(value.name) for value in outputs)
        raise GraphweldError(
            f"it returned {len(values)} values for the {len(outputs)} outputs of the subgraph ({names})"
        )
    stand_ins = dict(zip(outputs, values, strict=True))
    for value in subgraph._needed_outputs:
        if value not in stand_ins:
            raise GraphweldError(f"nothing stands in for {value.name!r}, which is read outside the subgraph")
    return stand_ins, nodes


def nodes_behind(roots: list[ir.Node], values: Iterable[ir.Value], members: Sequence[ir.Node]) -> list[ir.Node]:
    """Return the new nodes and the members that the roots and values need, in topological order."""
    inside = set(members)

    def of_interest(nodes: Iterable[ir.Node | None]) -> list[ir.Node]:
        return [node for node in nodes if node is not None and (node.graph is None or node in inside)]

    ordered: dict[ir.Node, None] = {}
    entered = set()
    pending = of_interest([*roots, *(value.producer() for value in values)])[::-1]
    while pending:
        node = pending[-1]
        if node in entered:
            ordered[pending.pop()] = None
        else:
            entered.add(node)
            producers = of_interest(value.producer() for value in inputs_of(node))
            pending += [producer for producer in reversed(producers) if producer not in entered]
    return list(ordered)


def check_stand_in(old: ir.Value, new: ir.Value) -> None:
    if old.dtype is not None and new.dtype is not None and old.dtype != new.dtype:
        raise GraphweldError(f"{old.name!r} is of type {old.dtype.name}, but its stand-in is of type {new.dtype.name}")
    if old.shape is not None and new.shape is not None:
        sizes_differ = any(
            isinstance(first, int) and isinstance(second, int) and first != second
            for first, second in zip(old.shape, new.shape, strict=False)
        )
        if sizes_differ or len(old.shape) != len(new.shape):
            raise GraphweldError(f"{old.name!r} has shape {old.shape}, but its stand-in has shape {new.shape}")


def schema_fault(model: ir.Model, node: ir.Node) -> str | None:
    """Say how a standard operator departs from its schema, if it does."""
    if node.domain != "":
        return None
    opset = model.opset_imports.get("", 1)
    if not onnx.defs.has(node.op_type, opset):
        return f"{describe([node])} is not an operator of opset {opset}"
    schema = onnx.defs.get_schema(node.op_type, opset)
    if not schema.min_input <= len(node.inputs) <= schema.max_input:
        return f"{describe([node])} cannot have {len(node.inputs)} inputs in opset {opset}"
    if not schema.min_output <= len(node.outputs) <= schema.max_output:
        return f"{describe([node])} cannot have {len(node.outputs)} outputs in opset {opset}"
    known = schema.attributes
    for name in node.attributes:
        if name not in known:
            return f"{describe([node])} has no attribute {name!r} in opset {opset}"
    for name in sorted(known):
        if known[name].required and name not in node.attributes:
            return f"{describe([node])} needs the attribute {name!r}"
    return None
