"""Finds the keys that a mask removes, so that attention can skip them."""

from collections.abc import Sequence

import numpy as np

from graphweld.kernels.formulas.emit import Lanes
from graphweld.kernels.formulas.expression import Expression
from graphweld.kernels.language import I32, Code, Pointer, Term
from graphweld.kernels.nodes import Node

# Only the lowest float32 hides a key unseen: a finite score could outweigh any higher bias.
MASKED = float(np.finfo(np.float32).min)
# Beside a score above this, such a key has a weight of exactly zero.
LIVE = -1e20
# A product past this could cancel that lead.
_LARGEST_ORDINARY = 1e18


def keeps_zeros(operators: Sequence[Node]) -> bool:
    """Whether nothing follows the softmax but, perhaps, a choice between each weight and zero."""
    softmax, last = next(node for node in operators if node.op.type == "Softmax"), operators[-1]
    if last.op.type != "Where":
        return last is softmax
    return all(
        value is softmax.outputs[0] or (value is not None and value.constant is not None and not value.constant.any())
        for value in last.inputs[1:]
    )


def masked_score(expression: Expression) -> int | None:
    """The softmax's input, if it is the scaled product with something added to it or put in its place."""
    instructions = expression.instructions
    (score,) = instructions[expression.positions("RowPeak")[0]].inputs
    follows = set(expression.positions("source"))
    steps = expression.ancestors([score])
    for position in sorted(steps):
        op, inputs, _ = instructions[position]
        if follows.isdisjoint(inputs):
            continue
        scales = op in ("Mul", "Div") and instructions[inputs[1]].op == "scalar"
        scales = scales or (op == "Mul" and instructions[inputs[0]].op == "scalar")
        if not (scales or op in ("Add", "Sub") or (op == "Where" and inputs[0] not in follows)):
            return None
        follows.add(position)
    return score if steps.intersection(expression.positions("operand")) else None


def count_live_keys(code: Code, expression: Expression, score: int) -> None:
    """How many keys the rows need, in whole vectors. A row that is masked all through needs them all."""
    table, first_row, rows, keys = code.parameters(4)
    lanes, most = Lanes(code, expression, table), code.variable(0)
    for row in code.range(first_row, first_row + rows):
        here, column = lanes.at_row(row), code.variable((keys - 1) & -code.lanes)
        with code.loop() as go_on_if:
            with code.when(column < 0):
                code.leave(keys)
            mask = code.lanes_below(keys - column)
            value = here.evaluate(
                score, column.get(), mask, dict.fromkeys(expression.positions("source"), code.vector(0.0))
            )
            unmasked = mask & ~(value <= MASKED)
            with code.when(unmasked.any() & ~(unmasked & ~(value <= LIVE)).any()):
                code.leave(keys)
            go_on_if(~unmasked.any())
            column.set(column - code.lanes)
        most.set(most.at_least(column + code.lanes))
        with code.when(most >= keys):
            code.leave(keys)
    code.leave(most)


def has_extreme_scores(code: Code, scores: Term, pitch: Term, rows: Term, keys: Term) -> Term:
    """A live key whose score is huge or infinite may lose to a masked one. `keys` is in whole vectors."""
    largest = code.variable(code.vector(0, I32))  # magnitudes are ordered as their bits are, with NaN last
    for row in code.range(rows):
        for column in code.range(0, keys, code.lanes):
            bits = (Pointer.at(scores + row * pitch, I32) + column).load(code.lanes)
            largest.set(largest.at_least(bits & 0x7FFFFFFF))
    return (largest > code.vector(_LARGEST_ORDINARY).reinterpret(I32)).any()
