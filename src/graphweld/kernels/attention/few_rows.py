"""Both products of attention for a few queries. Keys and values are read where they lie, and memory sets the pace."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from graphweld.kernels.arguments import Arguments, Input, Integer, Output
from graphweld.kernels.attention.stored import typed, widened
from graphweld.kernels.language import F32, Code, Pointer, Term, Variable
from graphweld.kernels.memory import CACHE_LINE, divide_up

# This many keys stay in the first-level cache while all rows use them.
BLOCK = 64
# The lanes of the widest vector, which is a cache line.
WIDEST = 16
# How many keys, or vectors of a value, each row takes at once.
_ACROSS = 4


def padded(size: Any) -> Any:
    return (size + WIDEST - 1) & -WIDEST


def key_parts(threads: int, heads: int, most: int) -> int:
    """Into how many parts to split each head's keys, so that all threads get as many."""
    return 1 if heads >= 4 * threads else max(1, min(threads // math.gcd(threads, heads), most))


def part_of(first: Term, end: Term, part: Term, parts: Term) -> tuple[Term, Term]:
    step = padded((end - first + parts - 1) // parts)
    start = (first + part * step).at_most(end)
    return start, (start + step).at_most(end)


def pass_cycles(lanes: int, rows: int, numbers: int) -> float:
    """For both products over this many numbers of keys and values. Each takes about a cycle to come from memory."""
    return numbers * (1 + rows / lanes)


class Product(Arguments):
    """`left` and `out` have `rows` rows of float32, and `stored` has `count` rows of `size`. Pitches are in bytes."""

    left: Input
    left_pitch: Integer
    rows: Integer
    stored: Input
    stored_pitch: Integer
    count: Integer
    size: Integer
    out: Output
    out_pitch: Integer
    ahead: Input  # what will be read next. As many bytes are fetched from there as `stored` has


def score_keys(code: Code, half: bool) -> None:
    """The product of each query with each key. A row of `out` needs room for at least four."""
    job = Product.parameters(code)
    offsets = [(job.count - 1).at_most(key) * job.stored_pitch for key in range(_ACROSS)]
    for queries, outs, ahead in _tiles(code, job, half):
        for step in code.range(0, job.count, _ACROSS):
            first = step.at_most((job.count - _ACROSS).at_least(0))  # the last step may repeat some keys
            keys = [typed(job.stored + first * job.stored_pitch + offset, half) for offset in offsets]
            sums = [[code.variable(code.vector(0.0)) for _ in keys] for _ in queries]
            for at in code.vectors(job.size):
                _accumulate(sums, [query[at] for query in queries], [widened(code, key[at]) for key in keys])
                ahead.fetch()
            for out, row in zip(outs, sums, strict=True):
                (out + first).store(_totals([total.get() for total in row]))


def weigh_values(code: Code, half: bool) -> None:
    """Adds the values, each times its weight, to `out`, whose rows need room for whole vectors."""
    job, lanes = Product.parameters(code), code.lanes
    for weights, outs, ahead in _tiles(code, job, half):
        done = code.variable(0)
        for vectors in (_ACROSS, 1):
            for column in code.range(
                done.get(), job.size - (vectors * lanes - 1 if vectors > 1 else 0), vectors * lanes
            ):
                places = [column + vector * lanes for vector in range(vectors)]
                sums = [[code.variable((out + place).load(lanes)) for place in places] for out in outs]
                masks = [None] if vectors > 1 else _masks(code, job.size - column)
                for mask in masks:
                    for key in code.range(job.count):
                        value = typed(job.stored + key * job.stored_pitch, half)
                        parts = [widened(code, (value + place).load(lanes, mask)) for place in places]
                        _accumulate(sums, [weight[key].splat(lanes) for weight in weights], parts)
                        if vectors > 1:
                            ahead.fetch()
                for out, row in zip(outs, sums, strict=True):
                    for place, total in zip(places, row, strict=True):
                        (out + place).store(total)
                done.set(column + vectors * lanes)


def _masks(code: Code, count: Term) -> Iterator[Term | None]:
    """Emits the body for a whole vector and for a part of one."""
    for is_whole in code.either(count >= code.lanes):
        yield None if is_whole else code.lanes_below(count)


class _Prefetcher:
    def __init__(self, code: Code, start: Pointer, step: int) -> None:
        self._address, self._step = code.variable(start.address), step

    def fetch(self) -> None:
        for line in range(divide_up(self._step, CACHE_LINE)):
            (Pointer.at(self._address.get()) + line * CACHE_LINE).prefetch()
        self._address.set(self._address + self._step)


def _tiles(code: Code, job: Product, half: bool) -> Iterator[tuple[list[Pointer], list[Pointer], _Prefetcher]]:
    """Loops over the rows, as many at a time as the registers hold sums for. The body is emitted for each height."""
    tallest = 3 if code.machine.registers == 16 else 4
    top = code.variable(0)
    with code.loop() as go_on_if:
        left = job.rows - top
        go_on_if(left > 0)
        count = left.equals(tallest + 1).select((left + 1) >> 1, left.at_most(tallest))
        ahead = _Prefetcher(code, job.ahead, _ACROSS * code.lanes * (2 if half else 4))
        for height in range(1, tallest + 1):
            with code.when(count.equals(height)):
                rows = [top + row for row in range(height)]
                lefts = [(job.left + row * job.left_pitch).of(F32) for row in rows]
                yield lefts, [(job.out + row * job.out_pitch).of(F32) for row in rows], ahead
        top.set(top + count)


def _accumulate(sums: Sequence[Sequence[Variable]], lefts: Sequence[Term], rights: Sequence[Term]) -> None:
    for column, right in enumerate(rights):
        for row, left in zip(sums, lefts, strict=True):
            row[column].set(left.times_plus(right, row[column]))


def _totals(vectors: Sequence[Term]) -> Term:
    """The sums of four vectors, as four lanes. Shuffles stay within 128 bits for as long as they can."""

    def paired(first: Term, second: Term, picks: Sequence[int], distance: int) -> Term:
        order = [start + pick for start in range(0, lanes, 4) for pick in picks]
        return first.shuffle(order, second) + first.shuffle([lane + distance for lane in order], second)

    lanes = vectors[0].lanes
    low, high = (paired(vectors[at], vectors[at + 1], (0, lanes, 1, lanes + 1), 2) for at in (0, 2))
    total = paired(low, high, (0, 1, lanes, lanes + 1), 2)
    while total.lanes > 4:
        middle = total.lanes // 2
        total = total.shuffle(range(middle)) + total.shuffle(range(middle, 2 * middle))
    return total
