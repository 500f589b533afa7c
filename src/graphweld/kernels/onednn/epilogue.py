"""What follows oneDNN's product: its own post-ops if they can say it all, or else a generated pass."""

import math
from dataclasses import dataclass, field, replace

import numpy as np

from graphweld.kernels.arguments import Arguments, Function, Input, Integer, Shared, Table
from graphweld.kernels.formulas.expression import BIAS
from graphweld.kernels.formulas.formula import Formula
from graphweld.kernels.language import Code
from graphweld.kernels.nodes import Value
from graphweld.kernels.onednn.primitives import ADD, CLIP, ELU, GELU, LINEAR, RELU, ROUND, TANH_GELU, PostOp
from graphweld.kernels.tensors import Tensor

_MOST_STEPS = 8
# Within these, neither a scale nor its reciprocal takes a sum out of float32's range.
_LEAST_SCALE, _MOST_SCALE = 1e-12, 1e12
_GELUS = {"Gelu": GELU, "GeluByTanh": TANH_GELU}


@dataclass
class PostOps:
    scales: Tensor | None = None
    bias: Tensor | None = None
    chain: list[PostOp] = field(default_factory=list)
    addends: list[Value] = field(default_factory=list)
    result_type: str = "float32"


def as_post_ops(formula: Formula, filters: int, is_integer: bool) -> PostOps | None:
    """Succeeds for a bias, followed by any short chain of sums, ReLUs and leaky ReLUs.

    oneDNN's own ReLU and clip turn a NaN into a number, and its GELU turns infinity into a NaN. Its ELU is sound, and
    is a ReLU when alpha is 0. Sums of integers are finite, so they can have all those, scales, and 8-bit results.
    """
    instructions, ((root, dtype),) = formula.expression
    sources = formula.expression.positions("source")
    if not sources or dtype == "bool":
        return None
    reader, latest = _Reader(formula, filters, is_integer), sources[0]
    steps = [position for position in range(len(instructions)) if latest in formula.expression.ancestors([position])]
    for position in steps[1:]:
        op, inputs, _ = instructions[position]
        if inputs.count(latest) != 1 or (inputs[0] != latest and op not in ("Add", "Mul")):
            return None
        if not reader.take(op, [index for index in inputs if index != latest]):
            return None
        latest = position
    levels = formula.expression.positions("Level")
    if latest != root or len(steps) > _MOST_STEPS + 1 or levels != ([] if dtype == "float32" else [root]):
        return None
    return replace(reader.found, result_type=dtype)


class _Reader:
    def __init__(self, formula: Formula, filters: int, is_integer: bool) -> None:
        self._formula, self._instructions, self._filters = formula, formula.expression.instructions, filters
        self._is_finite, self.found = is_integer, PostOps()

    def take(self, op: str, others: list[int]) -> bool:
        """Add one step of the chain, if oneDNN can do it. `others` are its inputs besides the step before."""
        found, number = self.found, self._number(others[0]) if others else None
        vectors = [self._per_filter(index) for index in others] if not found.chain and found.bias is None else [None]
        if op == "Add" and None not in vectors:
            (found.bias,) = vectors
        elif op in ("Mul", "MulAdd") and None not in vectors and self._is_finite and found.scales is None:
            found.scales, found.bias = (*vectors, None)[:2]
        elif op == "Add":
            return self._take_addend(others[0])
        elif op == "Relu":
            found.chain.append(PostOp(RELU if self._is_finite else ELU))
        elif op == "LeakyRelu" and number:
            found.chain.append(PostOp(RELU, number))
        elif not self._is_finite:
            return False
        elif op in _GELUS:
            found.chain.append(PostOp(_GELUS[op]))
        elif number is None:
            return False
        elif op in ("AtLeast", "AtMost"):
            found.chain.append(PostOp(CLIP, number, math.inf) if op == "AtLeast" else PostOp(CLIP, -math.inf, number))
        elif op in ("Div", "Quotient") and _LEAST_SCALE < number < _MOST_SCALE:
            found.chain.append(PostOp(LINEAR, 1 / number))
        elif op == "Level":  # the store rounds and saturates, but a tie must be rounded before the zero point is added
            found.chain += [PostOp(ROUND), PostOp(LINEAR, 1, number)] if number else []
        else:
            return False
        return True

    def _take_addend(self, position: int) -> bool:
        """A float32 tensor, or an 8-bit one with a zero point and a scale. The sums are then put in its units."""
        scale, position = self._peel("Mul", position)
        zero, position = self._peel("Sub", position)
        op, _, detail = self._instructions[position]
        operand = self._formula.operands[detail[0]] if op == "operand" else None
        if not isinstance(operand, Value):
            return False
        add = PostOp(ADD, dtype=detail[1])
        if add.dtype == "float32" and scale is None and zero is None:
            self.found.chain.append(add)
            self._is_finite = False
        elif add.dtype in ("int8", "uint8") and self._is_finite and scale and _LEAST_SCALE < scale < _MOST_SCALE:
            self.found.chain += PostOp(LINEAR, 1 / scale, -(zero or 0)), add, PostOp(LINEAR, scale)
        else:
            return False
        self.found.addends.append(operand)
        return True

    def _peel(self, wanted: str, position: int) -> tuple[float | None, int]:
        """The number and the operand, if the instruction is `operand wanted number`."""
        op, inputs, _ = self._instructions[position]
        number = self._number(inputs[1]) if op == wanted else None
        return number, position if number is None else inputs[0]

    def _number(self, position: int) -> float | None:
        op, _, detail = self._instructions[position]
        number = float(np.uint32(self._formula.scalars[detail[0]]).view(np.float32)) if op == "scalar" else math.nan
        return number if math.isfinite(number) else None

    def _per_filter(self, position: int) -> Tensor | None:
        op, _, detail = self._instructions[position]
        if (number := self._number(position)) is not None:
            values = np.full(self._filters, number, np.float32)
        elif op == "operand" and detail[1] == "float32" and detail[3] == BIAS:
            operand = self._formula.operands[detail[0]]
            assert isinstance(operand, Tensor) and operand.buffer.constant is not None
            values = operand.buffer.constant
        else:
            return None
        fits = values.size == self._filters and (not self._is_finite or np.abs(values).max() < _MOST_SCALE)
        return Tensor.of_constant(values) if fits else None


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
