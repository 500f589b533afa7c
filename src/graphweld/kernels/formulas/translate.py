"""Translates nodes to instructions, by the formulas in their operators' records."""

from collections.abc import Iterable

import numpy as np

from graphweld.kernels.formulas.builder import FormulaBuilder
from graphweld.kernels.formulas.elements import Translation
from graphweld.kernels.kernel import Declined, required
from graphweld.kernels.nodes import Node
from graphweld.operators import bind, record_of

_LONGEST_FORMULA = 256


def translate(builder: FormulaBuilder, nodes: Iterable[Node]) -> None:
    for node in nodes:
        op, rule = node.op, record_of(node.op).translate
        if rule is None:
            raise Declined(f"{node.name} ({op.type}) has no native formula")
        if any(value is not None for value in node.outputs[1:]):
            raise Declined(f"{node.name} has more than one output")
        if op.attributes.get("broadcast"):
            raise Declined(f"{node.name} broadcasts by the rules before opset 7")
        if not _fold(builder, node):
            builder.define(node.outputs[0], rule(Translation(builder, node)).position)
    if len(builder.instructions) > _LONGEST_FORMULA:
        raise Declined(f"the group has more than {_LONGEST_FORMULA} operations")


def _fold(builder: FormulaBuilder, node: Node) -> bool:
    arrays = [builder.constant_of(value) for value in node.inputs]
    if any(array is None and value is not None for array, value in zip(arrays, node.inputs, strict=True)):
        return False
    implementation = bind(node.op)
    if implementation is not None:
        with np.errstate(all="ignore"):
            builder.folded[required(node.outputs[0])] = implementation(*arrays)[0]
    return implementation is not None
