"""Turns the caller's `exclude` into node names."""

import difflib
import fnmatch
from collections.abc import Iterable

import onnx.defs
import onnx_ir as ir

from graphweld.errors import GraphweldError
from graphweld.graph.queries import is_constant, is_op, producer_of
from graphweld.operators.kinds import ELEMENTWISE
from graphweld.rules import only_reader


def find_excluded(original: ir.Model, model: ir.Model, exclude: Iterable[str]) -> set[str]:
    """Each item is a node's name, an operator type, or a pattern of names such as `*/attention/*`.

    `model` is the `original` simplified, which may have done away with a node that the caller names.
    """
    known = {node.name or "" for node in original.graph.all_nodes()}
    nodes = list(model.graph.all_nodes())
    by_name = {node.name or "": node for node in nodes}
    excluded: set[str] = set()
    for item in exclude:
        if item in by_name:
            excluded.update(node.name or "" for node in _fused_with(by_name[item]))
        matches = [node.name or "" for node in nodes if node.op_type == item] + fnmatch.filter(by_name, item)
        if not (matches or item in by_name or item in known or fnmatch.filter(known, item) or onnx.defs.has(item)):
            close = difflib.get_close_matches(item, by_name, n=1)
            hint = f" Did you mean {close[0]!r}?" if close else f" To match part of a name, write '*{item}*'."
            raise GraphweldError(f"cannot exclude {item!r}: no node has that name or operator type.{hint}")
        excluded.update(matches)
    return excluded


def _fused_with(node: ir.Node) -> list[ir.Node]:
    """Naming a layer's batch norm, bias or activation excludes the layer, since they run as one."""
    chain = [node]
    while is_op(chain[-1], "BatchNormalization", *ELEMENTWISE):
        operands = [value for value in chain[-1].inputs if value is not None and not is_constant(value)]
        if len(operands) != 1 or only_reader(operands[0]) is None or (producer := producer_of(operands[0])) is None:
            break
        chain.append(producer)
    return chain
