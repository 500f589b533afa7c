"""Collects instructions, and finishes them into a formula."""

from collections.abc import Sequence

import numpy as np

from graphweld.kernels.formulas.expression import BIAS, COMPUTED, CONSTANT, Expression, Instruction
from graphweld.kernels.formulas.formula import Formula, float_word
from graphweld.kernels.formulas.simplify import simplify
from graphweld.kernels.kernel import Declined, required
from graphweld.kernels.nodes import Value
from graphweld.kernels.tensors import Tensor

FLOAT, HALF, FLAG = np.dtype(np.float32), np.dtype(np.float16), np.dtype(bool)
EIGHT_BITS = (np.dtype(np.int8), np.dtype(np.uint8))
_LOADABLE = (FLOAT, HALF, FLAG, *EIGHT_BITS, np.dtype(np.int32), np.dtype(np.int64))


class FormulaBuilder:
    """Methods take and return positions of instructions. In a kernel, all but bool is held as float32.

    `column_axis`, counted from the end, is the axis that vectors will lie along, if that is known already.
    """

    def __init__(self, column_axis: int | None = None) -> None:
        self.instructions: list[Instruction] = []
        self.dtypes: list[np.dtype] = []
        self.numbers: dict[int, float] = {}
        self.folded: dict[Value, np.ndarray] = {}
        self._column_axis = column_axis
        self._positions: dict[Value, int] = {}
        self._operands: dict[int, Value | Tensor] = {}
        self._ranks: dict[int, int] = {}

    def add(self, op: str, *inputs: int, detail: tuple = (), dtype: np.dtype = FLOAT) -> int:
        self.instructions.append(Instruction(op, inputs, detail))
        self.dtypes.append(dtype)
        return len(self.instructions) - 1

    def scalar(self, number: float) -> int:
        position = self.add("scalar")
        self.numbers[position] = float(number)
        return position

    def constant(self, array: np.ndarray) -> int:
        if array.dtype not in _LOADABLE:
            raise Declined(f"a constant is {array.dtype}")
        if array.size != 1:
            dense = array if array.flags.c_contiguous else array.copy()
            return self._operand(Tensor.of_constant(dense), array.dtype, array.shape)
        position = self.scalar(array.item())
        self._ranks[position], self.dtypes[position] = array.ndim, array.dtype
        return self.add("ToBool", position, dtype=FLAG) if array.dtype == FLAG else position

    def constant_of(self, value: Value | None) -> np.ndarray | None:
        return None if value is None else self.folded.get(value, value.constant)

    def define(self, value: Value | None, position: int) -> None:
        self._positions[required(value)] = position

    def read(self, value: Value | None, *dtypes: np.dtype) -> int:
        """The instruction that holds a value, which must be of one of `dtypes` if any are given."""
        value = required(value)
        if value not in self._positions:
            array = self.constant_of(value)
            if array is not None:
                self.define(value, self.constant(array))
            elif value.dtype is not None and value.dtype in _LOADABLE:
                self.define(value, self._operand(value, value.dtype, value.shape or ()))
            else:
                raise Declined(f"{value.name} is {value.dtype or 'of unknown type'}")
        position = self._positions[value]
        if dtypes and self.dtypes[position] not in dtypes:
            raise Declined(f"{value.name} is {self.dtypes[position]}, not {dtypes[0]}")
        return position

    def finish(self, outputs: Sequence[Value | None]) -> Formula:
        """Keep only what the outputs need."""
        roots = [self.read(value, FLOAT, HALF, FLAG, *EIGHT_BITS) for value in outputs]
        dtypes = tuple(self.dtypes[root] for root in roots)
        whole = Expression(tuple(simplify(self.instructions, self.numbers)), ())
        renumbered: dict[int, int] = {}
        instructions: list[Instruction] = []
        operands: list[Value | Tensor] = []
        scalars: list[int] = []
        for position in sorted(whole.ancestors(roots)):
            op, inputs, detail = whole.instructions[position]
            if op == "operand":
                detail = (len(operands), *detail)
                operands.append(self._operands[position])
            elif op == "scalar":
                detail = (len(scalars),)
                scalars.append(float_word(self.numbers[position]))
            renumbered[position] = len(instructions)
            instructions.append(Instruction(op, tuple(renumbered[index] for index in inputs), detail))
        stores = tuple((renumbered[root], dtype.name) for root, dtype in zip(roots, dtypes, strict=True))
        written = Expression(tuple(self.instructions), ())
        ranks = tuple(max(self._ranks.get(index, 0) for index in written.ancestors([root])) for root in roots)
        values = tuple(required(value) for value in outputs)
        return Formula(Expression(tuple(instructions), stores), tuple(operands), tuple(scalars), values, dtypes, ranks)

    def _operand(self, source: Value | Tensor, dtype: np.dtype, shape: Sequence[int | str | None]) -> int:
        if 0 in shape:
            raise Declined("an operand is empty")
        axis = self._column_axis
        columns = shape[axis] if axis is not None and len(shape) >= -axis else None
        varies = isinstance(columns, int) and columns > 1
        origin = COMPUTED if isinstance(source, Value) else BIAS if varies and source.size == columns else CONSTANT
        position = self.add("operand", detail=(dtype.name, varies, origin), dtype=dtype)
        self._operands[position] = source
        return position
