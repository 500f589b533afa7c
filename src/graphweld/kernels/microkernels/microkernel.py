"""A row of the table."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from graphweld.kernels.language import Code, Term
from graphweld.kernels.machine import Machine
from graphweld.kernels.memory import divide_up
from graphweld.kernels.microkernels import activations, formats
from graphweld.kernels.microkernels.activations import GROUP_TRAILER_WORDS, Activations, group_size
from graphweld.kernels.microkernels.formats import WeightFormat
from graphweld.kernels.microkernels.matrices import Matrix

# Adds to a vector of sums. It gets a few words of a row, each in every lane, and the same words of the columns.
Step = Callable[[Code, Term, Sequence[Term], Sequence[Term]], Term]


@dataclass(frozen=True)
class InstructionSet:
    name: str
    runs_on: Callable[[Machine], bool] = field(repr=False)


class Dot(NamedTuple):
    """The inner step on 8-bit groups: unsigned codes of weights times signed bytes, four of each in a lane.

    `add(code, sums, codes, bytes)` gets None for the first sums of a group. If those are not 32 bits wide, `widen`
    makes them so after the group. With `centres` the codes are made signed, by taking off the middle one.
    A `matrix` instruction takes the place of `add` wherever there are several rows.
    """

    add: Callable[[Code, Term | None, Term, Term], Term]
    widen: Callable[[Code, Term], Term] | None = None
    centres: bool = False
    matrix: Matrix | None = None


@dataclass(frozen=True)
class Microkernel:
    """A tile of `rows` by at most `vectors` sums, all in registers, each advanced by `step` over `unroll` words.

    `cost` is the time of a word relative to a float32 multiply-add. A row that `checks_itself` has run in no test on
    its own hardware, so it is compared with NumPy before its first use.
    """

    instruction_set: InstructionSet
    weights: WeightFormat
    activations: Activations
    rows: int
    vectors: int
    step: Step | Dot | Matrix = field(repr=False)
    unroll: int = 1
    cost: float = 1.0
    checks_itself: bool = False
    steps_per_trip: int = 1  # of the loop, which counts and prefetches once in each

    @property
    def name(self) -> str:
        is_widened = self.weights.widen or self.weights.blocks
        return f"{self.activations.name} x {self.weights.name}" if is_widened else self.activations.name

    @property
    def is_paired(self) -> bool:
        return self.activations == activations.BALANCED

    @property
    def rounds_to_bfloat16(self) -> bool:
        return self.activations == activations.BFLOAT16

    @property
    def terms_per_step(self) -> int:
        """The depth is padded to a whole number of steps."""
        return self.weights.blocks.size if self.weights.blocks else self.unroll * self.activations.terms_per_word

    @property
    def words_per_step(self) -> int:
        words = self.terms_per_step // self.activations.terms_per_word
        if isinstance(self.step, Dot):
            words += self.terms_per_step // group_size(self.weights) * GROUP_TRAILER_WORDS
        return words

    @property
    def bytes_per_step(self) -> int:
        """Of one column of weights."""
        return self.weights.column_bytes(self.terms_per_step)

    @property
    def unpacked(self) -> "Microkernel | None":
        """Where many tiles share packed weights, the first writes them out as it goes, and this row runs the rest."""
        if isinstance(self.step, Dot):
            wide = self.weights.in_bytes(group_size(self.weights))
            wide = replace(wide, adjacent_words=2) if self.step.matrix else wide
        else:
            wide = formats.FLOAT32 if self.weights.widen or self.weights.blocks else self.weights
        return None if wide == self.weights else replace(self, weights=wide)

    def words(self, depth: int) -> int:
        """How many words hold a row of `depth` terms."""
        return divide_up(depth, self.terms_per_step) * self.words_per_step

    def column_bytes(self, depth: int) -> int:
        return divide_up(depth, self.terms_per_step) * self.bytes_per_step

    def cycles(self, machine: Machine, rows: int, depth: int, columns: int) -> float:
        return rows * self.words(depth) * divide_up(columns, machine.lanes) * self.cost
