"""What follows oneDNN's product: its own post-ops if they can say it all, or else a generated pass."""

from typing import NamedTuple

import numpy as np

from graphweld.kernels.arguments import Arguments, Function, Input, Integer, Shared, Table
from graphweld.kernels.formulas.expression import BIAS, COMPUTED
from graphweld.kernels.formulas.formula import Formula
from graphweld.kernels.language import Code
from graphweld.kernels.nodes import Value
from graphweld.kernels.onednn.primitives import ADD, ELU, RELU, PostOp
from graphweld.kernels.tensors import Tensor

_MOST_POST_OPS = 8


class PostOps(NamedTuple):
    bias: Tensor | None = None
    chain: tuple[PostOp, ...] = ()
    addends: tuple[Value, ...] = ()


def as_post_ops(formula: Formula, filters: int) -> PostOps | None:
    """Succeeds for a bias, followed by any short chain of sums, ReLUs and leaky ReLUs.

    oneDNN's own ReLU and clip turn a NaN into a number, and its GELU turns infinity into a NaN. Its ELU is sound, and
    is a ReLU when alpha is 0.
    """
    instructions, ((root, dtype),) = formula.expression
    steps = [(position, item) for position, item in enumerate(instructions) if item.inputs]
    sources = formula.expression.positions("source")
    if dtype != "float32" or not sources or len(steps) > _MOST_POST_OPS:
        return None
    latest, bias, chain, addends = sources[0], None, list[PostOp](), list[Value]()
    for position, (op, inputs, _) in steps:
        if inputs.count(latest) != 1:
            return None
        other = next((instructions[index] for index in inputs if index != latest), None)
        if other is None and op == "Relu":
            chain.append(PostOp(ELU, 0.0))
        elif other is not None and op == "LeakyRelu" and other.op == "scalar" and inputs[0] == latest:
            slope = float(np.uint32(formula.scalars[other.detail[0]]).view(np.float32))
            if not slope:
                return None
            chain.append(PostOp(RELU, slope))
        elif other is not None and op == "Add" and other.op == "operand" and other.detail[1] == "float32":
            operand, origin = formula.operands[other.detail[0]], other.detail[3]
            if isinstance(operand, Tensor) and origin == BIAS and operand.size == filters and latest == sources[0]:
                bias = operand
            elif isinstance(operand, Value) and origin == COMPUTED:
                chain.append(PostOp(ADD))
                addends.append(operand)
            else:
                return None
        else:
            return None
        latest = position
    return PostOps(bias, tuple(chain), tuple(addends)) if latest == root else None


class Pass(Arguments):
    routine: Function
    sums: Input[np.float32]
    rows: Shared
    columns: Integer
    formula: Table


def finish_rows(code: Code) -> None:
    """Hands a share of the rows of sums to `apply_formula`."""
    job, _, scratch = code.task(Pass)
    first, end = job.rows
    sums = job.sums + first * job.columns
    code.call(job.routine, job.formula, sums, job.columns * 4, first, end - first, 0, job.columns, scratch)
