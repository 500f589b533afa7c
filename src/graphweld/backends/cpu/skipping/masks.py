"""Reads how the scores of an attention are masked, and works out on each run which keys that leaves visible."""

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from graphweld.backends.cpu.common.operands import is_scaling, operand, scalar_of, scaled_operand
from graphweld.graph.building import Builder
from graphweld.graph.queries import constant_of, is_op

# A key whose bias is this far below the best in its row gets a weight of exactly zero in float32, unless its score is
# higher by almost as much. The mildest mask in use is -10,000, and scores seldom pass 100.
_GAP = 5000.0
_NEGLIGIBLE = 100.0


class Stage(NamedTuple):
    """An operator between the product and the Softmax. The scores go where `inputs` has None."""

    op_type: str
    inputs: tuple[ir.Value | None, ...]


Masking = tuple[Stage, ...]


def masking_of(softmax: ir.Node, from_layers: set[ir.Value]) -> Masking | None:
    """Return the stages that mask the scores, first to last, or None if something else happens to them.

    Only the scores may be among the values `from_layers`.
    """
    stages: list[Stage] = []
    node = operand(softmax, 0).producer()
    reshaped = False
    # Tanh caps the scores, so whatever comes before it is as good as a product.
    while node is not None and not is_op(node, "MatMul", "Tanh"):
        scores = [value for value in node.inputs if value in from_layers]
        if len(scores) != 1 or scores[0] is None:
            return None
        inputs = tuple(None if value is scores[0] else value for value in node.inputs)
        if is_op(node, "Reshape"):
            reshaped = True
        elif not _is_stage(node, scores[0]) or (reshaped and not is_scaling(node)):
            return None
        elif not is_op(node, "Add") or not any(map(_is_negligible, inputs)):
            stages.insert(0, Stage(node.op_type, inputs))
        node = scores[0].producer()
    while stages and stages[0].op_type in ("Div", "Mul"):
        del stages[0]
    return tuple(stages) if node is not None and stages else None


def _is_stage(node: ir.Node, scores: ir.Value) -> bool:
    if is_scaling(node):
        return scaled_operand(node) is scores and all(scalar_of(value) != 0 for value in node.inputs)
    return is_op(node, "Add", "Sub") or (is_op(node, "Where") and node.inputs[0] is not scores)


def _is_negligible(value: ir.Value | None) -> bool:
    array = constant_of(value)
    return array is not None and bool((np.abs(array) < _NEGLIGIBLE).all())


def total_bias(build: Builder, masking: Masking) -> ir.Value:
    """What the stages make of scores that are all zero."""
    bias = None
    for op_type, inputs in masking:
        if bias is None and op_type == "Add":
            bias = inputs[0] or inputs[1]
        else:
            scores = bias or build.constant(np.zeros((), np.float32))
            bias = build.op(op_type, *(value or scores for value in inputs))
    assert bias is not None
    return bias


def visible_keys(build: Builder, bias: ir.Value) -> ir.Value:
    """True where a key may get some weight. In a row that masks every key, they all may."""
    floor = build.op("Sub", build.reduce("ReduceMax", bias, [-1]), _GAP)
    return build.op("Not", build.op("Less", bias, floor))
