"""Prepares both sides of a `PAIRED` product.

It adds inputs to weights, so its rounding error is that of an ordinary product only if the two are of one size.
Powers of two, which are exact, see to that. Each row of weights hands its scale to the input that it multiplies. Then
each column of weights and each row of inputs is scaled to a mean square near 1.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from graphweld.kernels.language import F32, I32, I64, Code, Pointer, Term
from graphweld.kernels.memory import round_up
from graphweld.kernels.products.tiles import WORD
from graphweld.kernels.store import Store

# Between these, a mean square and the products of the values behind it are safe from overflow and underflow.
_SMALLEST, _LARGEST = 1e-30, 1e30
# A weight near zero would still let its input's rounding error through, so sparse matrices are multiplied plainly.
_NEGLIGIBLE, _MOST_NEGLIGIBLE = 1e-3, 0.1


def padded_depth(depth: int, lanes: int) -> int:
    return round_up(depth, 3 * lanes)


def _root_as_power_of_two(mean_square: Term) -> tuple[Term, Term]:
    """The power of two nearest to the square root, and its reciprocal."""
    exponent = ((mean_square.at_least(_SMALLEST).reinterpret(I32) >> 23) - 126) >> 1
    return ((exponent + 127) << 23).reinterpret(F32), ((127 - exponent) << 23).reinterpret(F32)


def balance_row(code: Code, source: Pointer, target: Pointer, depth: Term, scales: Pointer, terms: Pointer) -> Term:
    """Scale a row of inputs, and write its sum of pairs and its scale to `terms`. It may be done in place.

    Returns whether that failed, because a value is not finite or the row is extremely large or small.
    """
    lanes, zero = code.lanes, code.vector(0.0)
    squares, bits = [code.variable(zero) for _ in range(3)], code.variable(code.vector(0, I32))
    for offset, masks in _triples(code, depth):
        for index, (total, mask) in enumerate(zip(squares, masks, strict=True)):
            at = offset + index * lanes
            value = (source + at).load(lanes, mask) * (scales + at).load(lanes)
            total.set(value.times_plus(value, total))
            bits.set(bits | value.reinterpret(I32))
    mean_square = (squares[0] + squares[1] + squares[2]).fold(Term.__add__) * (1.0 / depth.to(F32))
    scale, inverse = _root_as_power_of_two(mean_square)
    pairs = [code.variable(zero) for _ in range(3)]
    for offset, masks in _triples(code, depth):
        values = []
        for index, mask in enumerate(masks):
            at = offset + index * lanes
            values.append((source + at).load(lanes, mask) * (scales + at).load(lanes) * inverse)
            (target + at).store(values[-1])
        for total, value, following in zip(pairs, values, [*values[1:], zero], strict=True):
            total.set(value.times_plus(value.shuffle(range(1, lanes + 1), following), total))
    # Each lane starts a pair in exactly one of the three vectors.
    phase = code.lane_numbers() % 3
    pair_sum = phase.equals(0).select(pairs[0], phase.equals(-lanes % 3).select(pairs[1], pairs[2]))
    is_zero, size = ~(bits << 1).differs(0).any(), mean_square.lane(0)
    terms[0], terms[1] = pair_sum.fold(Term.__add__).lane(0), is_zero.select(0.0, scale.lane(0))
    return ~(is_zero | ((size >= _SMALLEST) & (size <= _LARGEST)))


def _triples(code: Code, depth: Term) -> Iterator[tuple[Term, Sequence[Term | None]]]:
    """Three vectors at a time hold a whole number of steps."""
    span = 3 * code.lanes
    whole = depth - depth % span
    for offset in code.range(0, whole, span):
        yield offset, [None] * 3
    with code.when(whole < depth):
        yield whole, [code.lanes_below(depth - whole - index * code.lanes) for index in range(3)]


def add_row_squares(code: Code) -> None:
    panel, words, width, totals = code.parameters(4)
    for word in code.range(words):
        place = Pointer.at(totals, F32) + word * code.lanes
        total = code.variable(place.load(code.lanes))
        for column in code.range(0, width, code.lanes):
            value = (Pointer.at(panel, F32) + (word * width + column)).load(code.lanes)
            total.set(value.times_plus(value, total))
        place.store(total)


def balance_panel(code: Code) -> None:
    """Returns how many weights are not negligible."""
    panel, words, width, row_factors, column_scales, starts = code.parameters(6)
    lanes, factors = code.lanes, Pointer.at(row_factors, F32)
    significant = code.variable(code.vector(0, I32))
    for column in code.range(0, width, lanes):

        def weights(word: Term, column: Term = column) -> Pointer:
            return Pointer.at(panel, F32) + (word * width + column)

        squares = code.variable(code.vector(0.0))
        for word in code.range(words):
            value = weights(word).load(lanes) * factors[word]
            squares.set(value.times_plus(value, squares))
        scale, inverse = _root_as_power_of_two(squares / words.to(F32))
        pairs = code.variable(code.vector(0.0))
        for word in code.range(0, words, 3):
            values = [weights(word + index).load(lanes) * factors[word + index] * inverse for index in range(3)]
            pairs.set(values[0].times_plus(values[1], pairs))
            for index, value in enumerate(values):
                weights(word + index).store(value)
                significant.set(significant + (abs(value) > _NEGLIGIBLE).to(I32))
        (Pointer.at(column_scales, F32) + column).store((squares > 0.0).select(scale, 0.0))
        (Pointer.at(starts, F32) + column).store(-pairs.get())
    code.leave(significant.get().fold(Term.__add__).lane(0).to(I64))


def balance_weights(
    store: Store, values: np.ndarray, starts: np.ndarray, words: int, spans: Sequence[tuple[int, int]], size: int
) -> tuple[np.ndarray, np.ndarray] | None:
    """Scale packed matrices of `size` weights in place. Gives the scales of rows and columns, or None if unfit."""
    lanes = store.machine.lanes
    row_scales = np.zeros((len(values), padded_depth(words, lanes)), np.float32)
    column_scales, significant = np.zeros_like(starts), 0
    for packed, rows, columns, start in zip(values, row_scales, column_scales, starts, strict=True):
        panels = [(packed.ctypes.data + first * words * WORD, first, width) for first, width in spans]
        squares = np.zeros((words, lanes), np.float32)
        for address, _, width in panels:
            store.run(add_row_squares, (), address, words, width, squares)
        mean_squares = squares.sum(1, dtype=np.float64) / len(start)
        if not mean_squares.max() <= _LARGEST:
            return None
        rows[:words] = np.exp2(np.round(np.log2(np.maximum(mean_squares, _SMALLEST)) / 2))
        rows[1::6] *= -1  # inputs are often all positive, and the sum of their pairs would then swamp the result
        factors = 1 / rows[:words]
        for address, first, width in panels:
            significant += store.run(balance_panel, (), address, words, width, factors, columns[first:], start[first:])
    return (row_scales, column_scales) if significant >= (1 - _MOST_NEGLIGIBLE) * size * len(values) else None
