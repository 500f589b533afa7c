"""Replaces spelled-out arithmetic with instructions that are faster."""

import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from graphweld.kernels.formulas.expression import Expression, Instruction

# A GELU takes fewer steps than this on either side of its Erf or Tanh.
_REACH = 16
_SAMPLES = np.concatenate([np.linspace(-6, 6, 37), [-1e3, -30.0, 30.0, 1e3]])


def _erf(x: np.ndarray) -> np.ndarray:
    return np.array([math.erf(number) for number in np.broadcast_to(x, _SAMPLES.shape)])


# Only smooth functions: two short formulas of these that agree at the samples agree everywhere.
_SMOOTH: dict[str, Callable[..., np.ndarray]] = {
    "Add": np.add,
    "Div": np.divide,
    "Erf": _erf,
    "Mul": np.multiply,
    "PowerOf": np.power,
    "Sub": np.subtract,
    "Tanh": np.tanh,
}
_GELUS = {
    "Gelu": _SAMPLES * (1 + _erf(_SAMPLES / math.sqrt(2))) / 2,
    "GeluByTanh": _SAMPLES * (1 + np.tanh(math.sqrt(2 / math.pi) * (_SAMPLES + 0.044715 * _SAMPLES**3))) / 2,
}


def simplify(instructions: Sequence[Instruction], numbers: Mapping[int, float]) -> list[Instruction]:
    """Every instruction keeps its position and its value. Some are left unread."""
    result = list(instructions)
    expression = Expression(tuple(instructions), ())
    for curve in expression.positions("Erf", "Tanh"):
        for start in sorted(expression.ancestors([curve]) - {curve, *numbers})[-_REACH:]:
            for position, values in _tabulate(instructions, numbers, start, curve + _REACH).items():
                # Far to the right a GELU is its operand. This is far cheaper to test than the whole curve.
                if position <= curve or not math.isclose(values[-1], _SAMPLES[-1], rel_tol=1e-6):
                    continue
                for name, expected in _GELUS.items():
                    if np.allclose(values, expected, rtol=3e-7, atol=3e-7):
                        result[position] = Instruction(name, (start,))
    return result


def _tabulate(
    instructions: Sequence[Instruction], numbers: Mapping[int, float], start: int, end: int
) -> dict[int, np.ndarray]:
    """The values of the instructions that are smooth functions of the one at `start` alone."""
    tables = {start: _SAMPLES}
    with np.errstate(all="ignore"):
        for position, (op, inputs, detail) in enumerate(instructions[start + 1 : end], start + 1):
            operands = [tables.get(index, numbers.get(index)) for index in inputs]
            if op in _SMOOTH and all(item is not None for item in operands) and tables.keys() & set(inputs):
                tables[position] = _SMOOTH[op](*operands, *detail)
    return tables
