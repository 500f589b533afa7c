"""Emits the code of an expression."""

import copy
from collections.abc import Mapping

import numpy as np

from graphweld.kernels.formulas.expression import BIAS, COMPUTED, REDUCTIONS, Expression
from graphweld.kernels.formulas.operations import COSTLY, OPERATIONS, REDUCERS
from graphweld.kernels.language import BOOL, F32, I8, I16, I32, I64, Code, Pointer, Term
from graphweld.kernels.language.halves import narrow_to_half, widen_half

# Each operand and then each output has its address, row stride and column stride in the table. Scalars follow.
WORDS_PER_POINTER = 3
_STORED_AS = {"float32": F32, "float16": I16, "bool": I8, "int8": I8, "uint8": I8, "int32": I32, "int64": I64}
# A long sum is added up in pieces of this length, which keeps its rounding error small.
_PIECE = 4096


class Lanes:
    """Evaluates an expression one vector at a time. Any kernel can use one to apply its epilogue in registers."""

    def __init__(self, code: Code, expression: Expression, table: Term | Pointer) -> None:
        self.code, self.expression = code, expression
        words = table.of(I64) if isinstance(table, Pointer) else Pointer.at(table, I64)
        self._operand_count = len(expression.positions("operand"))
        starts = [WORDS_PER_POINTER * index for index in range(self._operand_count + len(expression.outputs))]
        self._pointers = [Pointer.at(words[start]) for start in starts]
        self._row_strides = [words[start + 1] for start in starts]
        self._repeats = [words[start + 2].equals(0) for start in starts]
        scalars = words + WORDS_PER_POINTER * len(starts)
        self.known = {
            position: (scalars + expression.instructions[position].detail[0]).of(F32)[0].splat(code.lanes)
            for position in expression.positions("scalar")
        }

    def at_row(self, row: Term | int) -> "Lanes":
        moved = copy.copy(self)
        moved._pointers = [
            start + stride * row for start, stride in zip(self._pointers, self._row_strides, strict=True)
        ]
        moved.known = dict(self.known)
        return moved

    def with_biases(self, column: Term, mask: Term | None) -> "Lanes":
        """For a walk down one column: what is the same in every row is loaded now."""
        loaded = self.at_row(0)
        for position in self.expression.positions("operand"):
            if self.expression.instructions[position].detail[3] == BIAS:
                loaded.known[position] = loaded.evaluate(position, column, mask, {})
        return loaded

    def redirect(self, address: Term) -> None:
        """Row 0 of the first output is at `address`, whatever the table says."""
        self._pointers[self._operand_count] = Pointer.at(address)

    def evaluate(self, position: int, column: Term, mask: Term | None, values: dict[int, Term]) -> Term:
        """`values` holds what is already there for this vector, and gains what gets computed."""
        values.update(self.known)
        for step in sorted(self.expression.ancestors([position], stop=values) - values.keys()):
            op, inputs, detail = self.expression.instructions[step]
            if op == "operand":
                values[step] = self._load(column, mask, *detail[:3])
            else:
                values[step] = OPERATIONS[op](self.code, *(values[index] for index in inputs), *detail)
        return values[position]

    def finish(self, source: Term, column: Term, mask: Term | None = None) -> None:
        """Apply the expression to one vector of the kernel's own results, and store the outputs."""
        values = dict.fromkeys(self.expression.positions("source"), source)
        for index, (position, _) in enumerate(self.expression.outputs):
            self.store(index, self.evaluate(position, column, mask, values), column, mask)

    def prefetch(self, column: Term) -> None:
        """Ask for a vector of each output, and of each operand that is not a constant."""
        details = [self.expression.instructions[position].detail for position in self.expression.positions("operand")]
        for index, dtype, _, origin in details:
            if origin == COMPUTED:
                (self._pointers[index].of(_STORED_AS[dtype]) + column).prefetch(1)
        for pointer, (_, dtype) in zip(self._pointers[self._operand_count :], self.expression.outputs, strict=True):
            (pointer.of(_STORED_AS[dtype]) + column).prefetch(1, for_writing=True)

    def store(self, output: int, value: Term, column: Term | int, mask: Term | None) -> None:
        element = _STORED_AS[self.expression.outputs[output][1]]
        if element == I16:
            value = narrow_to_half(self.code, value)
        elif element != F32 and value.element != BOOL:
            value = value.to(I32)
        (self._pointers[self._operand_count + output].of(element) + column).store(value.to(element), mask)

    def _load(self, column: Term, mask: Term | None, index: int, dtype: str, varies: bool) -> Term:
        code, pointer = self.code, self._pointers[index].of(_STORED_AS[dtype])
        if varies:
            loaded = (pointer + column).load(code.lanes, mask)
        else:
            loaded = variable = code.variable(code.vector(0, pointer.element))
            for repeats in code.either(self._repeats[index]):
                variable.set(pointer[0] if repeats else (pointer + column).load(code.lanes, mask))
        if dtype == "bool":
            return loaded.differs(0)
        if dtype == "float16":
            return widen_half(code, loaded)
        if pointer.element == I8:
            loaded = loaded.to(I32, unsigned=dtype == "uint8")
        return Term(code.builder, loaded.to(F32).raw)


def apply_formula(code: Code, expression: Expression, has_long_rows: bool = False) -> None:
    """Apply an expression to a block of rows and columns. With reductions the block must hold whole rows.

    `source` points at the block itself, and the table's pointers at the first row and column of all.
    """
    table, source, pitch, first_row, rows, first_column, columns, scratch = code.parameters(8)
    code = _interleaved(code) if has_long_rows else code
    lanes = Lanes(code, expression, table)
    lanes.known.update(dict.fromkeys(expression.positions("columns"), columns.to(F32).splat(code.lanes)))
    for row in code.range(rows):
        stored = dict.fromkeys(expression.positions("source"), Pointer.at(source + row * pitch, F32))
        _Row(lanes.at_row(first_row + row), first_column, columns, stored, Pointer.at(scratch, F32)).emit()


def finish_tile(code: Code, expression: Expression) -> None:
    """`apply_formula` for a product's tile, which is a few vectors wide. It prefetches for the tile below."""
    table, source, pitch, first_row, rows, first_column, columns = code.parameters(7)
    code = _interleaved(code) if expression.positions(*COSTLY, "Level") else code
    lanes = Lanes(code, expression, table)
    for offset, mask in code.vectors(columns):
        column = first_column + offset
        down = lanes.with_biases(column, mask)
        for row in code.range(rows):
            down.at_row(first_row + rows + row).prefetch(column)
            down.at_row(first_row + row).finish(
                (Pointer.at(source, F32) + offset).plus_bytes(row * pitch).load(code.lanes), column, mask
            )


def _interleaved(code: Code) -> Code:
    """One vector's long chain of steps fills the scheduler before the next one's begins. Timed only with AVX2."""
    return code.doubled() if code.lanes == 8 else code


def scratch_bytes(expression: Expression, columns: int) -> int:
    return len(expression.positions(*REDUCTIONS)) * (columns + 16) * np.dtype(np.float32).itemsize


class _Row:
    """One pass over the row for each reduction, and one for the outputs."""

    def __init__(self, lanes: Lanes, first: Term, count: Term, stored: Mapping[int, Pointer], scratch: Pointer) -> None:
        self.lanes, self.code, self.expression = lanes, lanes.code, lanes.expression
        self.first, self.count, self.stored, self.scratch = first, count, dict(stored), scratch
        self.per_row = self.expression.per_row()

    def emit(self) -> None:
        for position in sorted(self.per_row - self.lanes.known.keys()):
            if self.expression.instructions[position].op in REDUCTIONS:
                self.lanes.known[position] = self._reduce(position)
            else:
                self.lanes.known[position] = self.lanes.evaluate(position, self.first, None, {})
        outputs = list(enumerate(position for position, _ in self.expression.outputs))
        for offset, mask in self.code.vectors(self.count):
            values = self._recall(offset, mask)
            for index, position in outputs:
                if position not in self.per_row:
                    value = self.lanes.evaluate(position, self.first + offset, mask, values)
                    self.lanes.store(index, value, self.first + offset, mask)
        for index, position in outputs:
            if position in self.per_row:
                self.lanes.store(index, self.lanes.known[position], 0, self.code.lane_numbers().equals(0))

    def _recall(self, offset: Term, mask: Term | None) -> dict[int, Term]:
        return {position: (row + offset).load(self.code.lanes, mask) for position, row in self.stored.items()}

    def _reduce(self, position: int) -> Term:
        code, (op, (operand,), _) = self.code, self.expression.instructions[position]
        start, combine = REDUCERS[op]
        keep = self._is_worth_keeping(operand, position)
        total = code.variable(code.vector(start))
        for begin in code.range(0, self.count, _PIECE):
            piece = code.variable(code.vector(start))
            for step, mask in code.vectors((self.count - begin).at_most(_PIECE)):
                offset = begin + step
                value = self.lanes.evaluate(operand, self.first + offset, mask, self._recall(offset, mask))
                if keep:
                    (self.scratch + offset).store(value)
                piece.set(combine(piece, value if mask is None else mask.select(value, start)))
            total.set(combine(total, piece))
        if keep:
            self.stored[operand] = self.scratch
            self.scratch = self.scratch + ((self.count + 15) & -16)
        return total.get().fold(combine)

    def _is_worth_keeping(self, operand: int, reduction: int) -> bool:
        """Whether a later pass would compute the operand again."""
        instructions = self.expression.instructions
        if not instructions[operand].inputs or operand in self.stored:
            return False
        later = [instructions[other].inputs[0] for other in self.expression.positions(*REDUCTIONS) if other > reduction]
        later += [position for position, _ in self.expression.outputs]
        return operand in self.expression.ancestors(later, stop=self.per_row)
