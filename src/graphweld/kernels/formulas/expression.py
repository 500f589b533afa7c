"""What a formula computes, as the plain values that key its machine code."""

from collections.abc import Iterable
from typing import NamedTuple

REDUCTIONS = frozenset({"RowMax", "RowMin", "RowSum", "RowPeak"})
# Where an operand comes from. A bias is a constant that is the same in every row.
BIAS, CONSTANT, COMPUTED = "bias", "constant", "computed"


class Instruction(NamedTuple):
    """Inputs are positions of earlier instructions.

    The leaves are `source` (what the kernel itself computed), `columns` (the length of a row), `scalar` with its
    number in `detail`, and `operand` with its number, its type, whether it is known to vary along a row, and its
    origin.
    """

    op: str
    inputs: tuple[int, ...] = ()
    detail: tuple = ()


class Expression(NamedTuple):
    """Each output is an instruction and the type that it is stored as. Scalars are arguments, so layers share code."""

    instructions: tuple[Instruction, ...]
    outputs: tuple[tuple[int, str], ...]

    def positions(self, *ops: str) -> list[int]:
        return [position for position, instruction in enumerate(self.instructions) if instruction.op in ops]

    def per_row(self) -> set[int]:
        """The instructions that have one value for a whole row."""
        uniform: set[int] = set()
        for position, (op, inputs, _) in enumerate(self.instructions):
            if op in REDUCTIONS or (op not in ("source", "operand") and uniform.issuperset(inputs)):
                uniform.add(position)
        return uniform

    def ancestors(self, roots: Iterable[int], stop: Iterable[int] = ()) -> set[int]:
        """The roots and all that they read. What only the instructions in `stop` read is left out."""
        found, ends = set(roots), set(stop)
        for position in range(max(found, default=-1), -1, -1):
            if position in found and position not in ends:
                found.update(self.instructions[position].inputs)
        return found
