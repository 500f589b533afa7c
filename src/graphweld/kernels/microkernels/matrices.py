"""Instructions that multiply two rows by two columns, as Arm's `smmla` and `bfmmla` do. Vectors have four lanes."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from graphweld.kernels.language import Code, Pointer, Term

Sums = list[list[Term]]


class Matrix(NamedTuple):
    """`add(code, sums, rows, columns)` gets two words of each of two rows and two columns, and a square of sums."""

    add: Callable[[Code, Term, Term, Term], Term]

    def add_words(self, code: Code, squares: Sums, lefts: Sequence[Pointer], columns: Sequence[Sequence[Term]]) -> Sums:
        """Each vector of columns comes as its two halves. An odd last row is multiplied twice."""
        words = [left.load(2) for left in lefts]
        pairs = [words[at].shuffle(range(4), words[min(at + 1, len(words) - 1)]) for at in range(0, len(words), 2)]
        by_column = [
            [self.add(code, row[at], pairs[number // 2], halves[number % 2]) for number, row in enumerate(squares)]
            for at, halves in enumerate(columns)
        ]
        return [list(row) for row in zip(*by_column, strict=True)]


def swap_corners(sums: Sums) -> Sums:
    """From an even number of rows to squares, or back. Of two rows, the first gets the left squares."""
    return [
        [top.shuffle(order, bottom) for top, bottom in zip(upper, lower, strict=True)]
        for upper, lower in zip(sums[::2], sums[1::2], strict=True)
        for order in ((0, 1, 4, 5), (2, 3, 6, 7))
    ]


def interleave(first: Term, second: Term) -> list[Term]:
    """Two words of a vector of columns, as the halves that `Matrix.add_words` takes."""
    return [first.shuffle(order, second) for order in ((0, 4, 1, 5), (2, 6, 3, 7))]
