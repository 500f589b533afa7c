"""Prepares both sides of a paired product, which is Winograd's inner product of 1968. It rests on

    a0 * b0 + a1 * b1 = (a0 + b1) * (a1 + b0) - a0 * a1 - b0 * b1

where the last two terms are summed once for a row and once for a column. Two of every three terms are taken that way,
which keeps a CPU's adders as busy as its multipliers: three terms cost two multiply-adds.

It adds inputs to weights, so the two must be of one size. Powers of two, which are exact, see to that. Each row of
weights hands its scale to the input that it multiplies. Then each column of weights and each row of inputs is scaled to
a mean square near 1.

The rounding error is then relative to the lengths |a| |b|, where an ordinary product's is relative to the sum of
|a_k b_k|. That sum is far smaller if the large inputs meet small weights. But for any threshold t it is at least

    t * (sum of |a_k|  -  |a| * length of the shortfalls max(1 - |b_k| / t, 0))

So a row is paired only if its spread, the sum of its magnitudes over its length, exceeds the longest shortfall of any
column by a margin. One outlier takes the spread down to 1.
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from graphweld.kernels.language import F32, I32, Code, Pointer, Term
from graphweld.kernels.memory import round_up
from graphweld.kernels.products.tiles import WORD
from graphweld.kernels.store import Store

# Between these, a mean square and the products of the values behind it are safe from overflow and underflow.
_SMALLEST, _LARGEST = 1e-30, 1e30
_SMALLEST_NORMAL = float(np.finfo(np.float32).tiny)
# The threshold, and the margin as a share of the greatest spread. The sum of |a_k b_k| is above their product.
_SMALL_WEIGHT, _MARGIN = 1 / 64, 1 / 16
# Rectified activations have little more than this share of the greatest spread, so pairing would seldom be used.
_MOST_DEMANDED = 0.45
# With larger scales, a small input times the scale of its row could underflow.
_LARGEST_COLUMN_SCALE = 2.0**12


def padded_depth(depth: int, lanes: int) -> int:
    return round_up(depth, 3 * lanes)


def _root_as_power_of_two(mean_square: Term) -> tuple[Term, Term]:
    """The power of two nearest to the square root, and its reciprocal."""
    exponent = ((mean_square.at_least(_SMALLEST).reinterpret(I32) >> 23) - 126) >> 1
    return ((exponent + 127) << 23).reinterpret(F32), ((127 - exponent) << 23).reinterpret(F32)


def balance_row(
    code: Code, source: Pointer, target: Pointer, depth: Term, scales: Pointer, least_spread: Term, terms: Pointer
) -> Term:
    """Scale a row of inputs, and write its sum of pairs and its scale to `terms`. It may be done in place.

    Returns whether that failed: a value is not finite, a few outweigh the rest, or the row is extremely large or small.
    """
    lanes, zero = code.lanes, code.vector(0.0)
    squares, sizes = [code.variable(zero) for _ in range(3)], code.variable(zero)
    for offset, masks in _triples(code, depth):
        values = []
        for index, (total, mask) in enumerate(zip(squares, masks, strict=True)):
            at = offset + index * lanes
            values.append((source + at).load(lanes, mask) * (scales + at).load(lanes))
            total.set(values[-1].times_plus(values[-1], total))
        sizes.set(sizes + (abs(values[0]) + abs(values[1]) + abs(values[2])))
    square_sum, size_sum = (squares[0] + squares[1] + squares[2]).fold(Term.__add__), sizes.get().fold(Term.__add__)
    mean_square = square_sum * (1.0 / depth.to(F32))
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
    is_zero, size, allowed = size_sum.lane(0).equals(0.0), mean_square.lane(0), size_sum.lane(0) / least_spread
    terms[0], terms[1] = pair_sum.fold(Term.__add__).lane(0), is_zero.select(0.0, scale.lane(0))
    return ~(is_zero | ((size >= _SMALLEST) & (size <= _LARGEST) & (square_sum.lane(0) <= allowed * allowed)))


def _triples(code: Code, depth: Term) -> Iterator[tuple[Term, Sequence[Term | None]]]:
    """Three vectors at a time hold a whole number of steps."""
    span = 3 * code.lanes
    whole = depth - depth % span
    for offset in code.range(0, whole, span):
        yield offset, [None] * 3
    with code.when(whole < depth):
        yield whole, [code.lanes_below(depth - whole - index * code.lanes) for index in range(3)]


def add_row_sizes(code: Code) -> None:
    panel, words, width, totals = code.parameters(4)
    for word in code.range(words):
        place = Pointer.at(totals, F32) + word * code.lanes
        total = code.variable(place.load(code.lanes))
        for column in code.range(0, width, code.lanes):
            total.set(total + abs((Pointer.at(panel, F32) + (word * width + column)).load(code.lanes)))
        place.store(total)


def balance_panel(code: Code) -> None:
    """Writes each column's scale, its sum of pairs, and the sum of its squared shortfalls."""
    panel, words, width, row_factors, column_scales, starts, shortfalls = code.parameters(7)
    lanes, factors = code.lanes, Pointer.at(row_factors, F32)
    for column in code.range(0, width, lanes):

        def weights(word: Term, column: Term = column) -> Pointer:
            return Pointer.at(panel, F32) + (word * width + column)

        squares, is_used = code.variable(code.vector(0.0)), code.variable(code.vector(0, I32))
        for word in code.range(words):
            value = weights(word).load(lanes) * factors[word]
            squares.set(value.times_plus(value, squares))
            is_used.set(is_used | (abs(weights(word).load(lanes)) >= _SMALLEST_NORMAL).to(I32))
        scale, inverse = _root_as_power_of_two(squares / words.to(F32))
        pairs, missing = code.variable(code.vector(0.0)), code.variable(code.vector(0.0))
        for word in code.range(0, words, 3):
            values = [weights(word + index).load(lanes) * factors[word + index] * inverse for index in range(3)]
            pairs.set(values[0].times_plus(values[1], pairs))
            for index, value in enumerate(values):
                weights(word + index).store(value)
                shortfall = (1.0 - abs(value) * (1 / _SMALL_WEIGHT)).at_least(0.0)
                missing.set(missing + factors[word + index].differs(0.0).select(shortfall * shortfall, 0.0))
        (Pointer.at(column_scales, F32) + column).store(is_used.differs(0).select(scale, 0.0))
        (Pointer.at(starts, F32) + column).store(-pairs.get())
        (Pointer.at(shortfalls, F32) + column).store(is_used.differs(0).select(missing, 0.0))


def balance_weights(
    store: Store, values: np.ndarray, words: int, spans: Sequence[tuple[int, int]]
) -> dict[str, np.ndarray] | None:
    """Scale one packed matrix in place. None means that it is unfit, and spoiled."""
    lanes, columns = store.machine.lanes, sum(width for _, width in spans)
    panels = [(values.ctypes.data + first * words * WORD, first, width) for first, width in spans]
    totals = np.zeros((words, lanes), np.float32)
    for address, _, width in panels:
        store.run(add_row_sizes, (), address, words, width, totals)
    sizes = totals.sum(1, dtype=np.float64)
    is_used = sizes >= _SMALLEST_NORMAL  # the input of a row of zeros is multiplied by zero beforehand
    if not sizes.max() <= _LARGEST or not is_used.any():
        return None
    # Balanced weights stay below twice the root of the depth, so with this no finite input overflows in one term.
    exponents = np.round(np.log2(np.where(is_used, sizes / columns, 1.0)))
    exponents -= max(exponents[is_used].max() + math.ceil(math.log2(words) / 2) + 1, 0)
    signs = np.where(np.arange(words) % 6 == 1, -1, 1)  # else the pairs of positive inputs would swamp the result
    exponents, signs = np.maximum(exponents, -126), signs * is_used
    row_scales = np.zeros(padded_depth(words + 2, lanes), np.float32)
    row_scales[:words], factors = signs * np.exp2(exponents), (signs * np.exp2(-exponents)).astype(np.float32)
    scales, starts, shortfalls = np.zeros((3, columns), np.float32)
    for address, first, width in panels:
        store.run(balance_panel, (), address, words, width, factors, scales[first:], starts[first:], shortfalls[first:])
    least_spread = math.sqrt(shortfalls.max()) + _MARGIN * math.sqrt(words)
    if not (least_spread <= _MOST_DEMANDED * math.sqrt(is_used.sum()) and scales.max() <= _LARGEST_COLUMN_SCALE):
        return None
    least = np.array([least_spread], np.float32)
    return {"row_scales": row_scales, "column_scales": scales[None], "starts": starts[None], "least_spread": least}
