"""Reads how the scores of an attention are masked, and works out on each run which keys that leaves visible."""

import functools
import math
from collections.abc import Iterable
from itertools import zip_longest
from typing import NamedTuple

import numpy as np
import onnx_ir as ir
from numpy.polynomial import Polynomial

from graphweld.backends.cpu.common.operands import (
    FLOAT,
    is_scaling,
    operand,
    operands,
    other_operand,
    scalar_of,
    scaled_operand,
)
from graphweld.backends.cpu.skipping.bounds import Bounds, UnboundedError
from graphweld.rules import RESHAPES, Builder, constant_of, is_constant, is_op

# In float32, exp(-104) is zero.
_UNDERFLOW = 110.0
# Room for the rounding of the layers and of the bounds themselves, in bfloat16 too.
_ROUNDING = 1.05
# Only the lowest float and minus infinity are this far down. No score can make that up and be clear of overflow.
_HALF_OF_RANGE = 2.0**127
# A constant below this is counted with the scores, which keeps a table of position biases out of the mask.
_SMALL = 100.0
_SPELLINGS = ("Add", "Cast", "Expand", "Mul", "Neg", "Slice", "Sub", "Tile", "Transpose", "Where", *RESHAPES)


class Stage(NamedTuple):
    """An operator between the product and the Softmax. The scores go where `inputs` has None."""

    op_type: str
    inputs: tuple[ir.Value | None, ...]


Masking = tuple[Stage, ...]


class Scores(NamedTuple):
    """A Softmax's input is within `factor * abs(product) + offset` of the bias that its mask gives."""

    product: ir.Value
    factor: float
    offset: float


def masking_of(softmax: ir.Node, from_layers: set[ir.Value]) -> tuple[Masking, Scores] | None:
    """Return the stages that mask the scores, first to last, and the scores. None if something else happens to them.

    Only the scores may be among the values `from_layers`.
    """
    stages: list[Stage] = []
    node = operand(softmax, 0).producer()
    reshaped, factor, offset = False, 1.0, 0.0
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
        elif is_op(node, "Add") and (added := _largest(other_operand(node, scores[0]))) < _SMALL:
            offset += factor * added
        else:
            stages.insert(0, Stage(node.op_type, inputs))
            if is_scaling(node):
                number = _largest(other_operand(node, scores[0]))
                factor *= number if node.op_type == "Mul" else 1 / number
        node = scores[0].producer()
    while stages and stages[0].op_type in ("Div", "Mul"):
        del stages[0]
    return (tuple(stages), Scores(node.outputs[0], factor, offset)) if node is not None and stages else None


def _is_stage(node: ir.Node, scores: ir.Value) -> bool:
    if is_scaling(node):
        return scaled_operand(node) is scores and all(scalar_of(value) != 0 for value in node.inputs)
    return is_op(node, "Add", "Sub") or (is_op(node, "Where") and node.inputs[0] is not scores)


def _largest(value: ir.Value) -> float:
    array = constant_of(value)
    return math.inf if array is None else float(np.abs(array).max(initial=0))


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


def needed_gap(bounds: Bounds, scores: Iterable[Scores]) -> Polynomial:
    """How far below the best bias of its row a key's bias must be, for its weight to be zero under any scores."""
    try:
        reaches = [(item.factor * bounds.peak(item.product) + item.offset).coef for item in scores]
    except UnboundedError:
        return Polynomial([_HALF_OF_RANGE])
    reach = Polynomial([np.array(column, float).max() for column in zip_longest(*reaches, fillvalue=0.0)])
    gap = 2 * _ROUNDING * reach + _UNDERFLOW
    return gap if (gap.coef.astype(float) < _HALF_OF_RANGE).all() else Polynomial([_HALF_OF_RANGE])


def deepest_bias(masking: Masking) -> float | None:
    """Estimate how far apart two biases can be, from the numbers that they are made of. It decides no answer."""
    pending = [value for stage in masking for value in stage.inputs if value is not None]
    seen, depth = set(pending), 1.0
    for value in pending:
        producer = value.producer()
        if value.dtype is not None and not value.dtype.is_floating_point():
            continue
        if is_constant(value):
            depth *= max(1.0, _largest(value))
        elif producer is None or not is_op(producer, *_SPELLINGS):
            return None
        else:
            pending += [read for read in operands(producer) if read not in seen]
            seen.update(operands(producer))
    return depth


def visible_keys(build: Builder, bias: ir.Value, gap: Polynomial, measured: Iterable[ir.Value]) -> ir.Value:
    """True where a key may get some weight. In a row that masks every key, they all may."""
    *lower, highest = map(float, gap.coef)
    distance = build.scalar(highest, bias)
    if lower:
        longest = _longest_row(build, measured)
        for coefficient in reversed(lower):
            distance = build.op("Add", build.op("Mul", distance, longest), coefficient)
    best = build.reduce("ReduceMax", bias, [-1])
    # Large biases that are a few units in the last place apart may round to one number once the scores are added.
    floor = build.op("Sub", best, build.op("Add", build.op("Mul", build.op("Abs", best), 2.0**-20), distance))
    return build.op("Not", build.op("Less", bias, floor))


def _longest_row(build: Builder, values: Iterable[ir.Value]) -> ir.Value:
    squares = []
    for value in values:
        floats = build.cast(value, FLOAT)
        rows = build.reduce("ReduceSum", build.op("Mul", floats, floats), [-1])
        squares.append(build.reduce("ReduceMax", rows, range(len(build.shape(rows))), keep=False))
    return build.op("Sqrt", functools.reduce(functools.partial(build.op, "Max"), squares))
