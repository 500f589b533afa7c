"""The arguments of an attention operator's routines, and which keys each query sees.

The queries of all heads that share a key head are the rows of one product, token by token.
"""

from typing import NamedTuple

import numpy as np

from graphweld.kernels.arguments import Arguments, Floats, Function, Input, Integer, Real, Table
from graphweld.kernels.language import F32, I8, I32, I64, Code, Pointer, Term
from graphweld.kernels.language.maths import exp_of_negative, flushed_exp_of_negative, tanh

# A reach that takes in every key.
UNLIMITED = 1 << 40
# A running maximum starts here and not at minus infinity, so that a key which is masked gets zero and never NaN.
LOWEST = float(np.finfo(np.float32).min)


class Features(NamedTuple):
    """What the routines are compiled for."""

    half_cache: bool
    bias: str  # "float", "bool", or empty for none
    has_softcap: bool
    flushes: bool  # denormal numbers count as zero

    def exp(self, code: Code, x: Term) -> Term:
        return (flushed_exp_of_negative if self.flushes else exp_of_negative)(code, x)


class Job(Arguments):
    # Each is an address, and the strides of its sequences, heads and tokens.
    query: Table
    new_keys: Table
    new_values: Table
    past_keys: Table
    past_values: Table
    keys: Table  # the present ones, which may be the past ones in their place
    values: Table
    bias: Table
    output: Table

    sequences: Integer
    key_heads: Integer
    group: Integer  # query heads for each of those
    tokens: Integer
    depth: Integer
    width: Integer  # of a value
    past_slots: Integer
    added: Integer
    slots: Integer

    # A sequence's length is its count plus `count_excess`. Without counts, every slot is filled.
    counts: Input
    has_wide_counts: Integer
    count_excess: Integer
    least_length: Integer
    most_length: Integer
    first_place: Integer  # of the first query among the keys, or -1 if the last query is at a sequence's end
    behind: Integer  # how far a query sees
    ahead: Integer
    bias_width: Integer  # keys beyond it are hidden
    skips_masked: Integer

    positions: Input[np.int64]
    has_one_position: Integer  # where every sequence starts
    angle_rows: Integer
    query_transform: Table
    key_transform: Table
    softcap: Real
    sinks: Floats

    parts: Integer  # into which the keys of a head are split, or else the number of tasks
    chunk_rows: Integer
    partials: Input[np.float32]
    transform: Function
    fill: Function
    score: Function
    weigh: Function
    copy: Function


def row_of(heads: Pointer, sequence: Term, head: Term, token: Term | int) -> Pointer:
    return Pointer.at(heads[0] + sequence * heads[1] + head * heads[2] + heads[3] * token)


class Sequence:
    """One entry of the batch. Its length and positions are data, so `check` comes before any access that they steer."""

    def __init__(self, code: Code, job: Job, number: Term) -> None:
        self._code, self._job, self.number = code, job, number
        length = code.variable(job.slots)
        with code.when(job.counts.is_given):
            for is_wide in code.either(job.has_wide_counts.differs(0)):
                count = job.counts.of(I64 if is_wide else I32)[number]
                length.set(count.to(I64) + job.count_excess)
        self.length = length.get()
        self.first_place = (job.first_place < 0).select(self.length - job.tokens, job.first_place)
        # How many of the past slots stay. The new keys follow them.
        self.kept = job.added.equals(0).select(self.length, self.first_place)

    def check(self, first_token: Term | int, end_token: Term) -> None:
        code, job = self._code, self._job
        is_outside = (self.length < job.least_length) | (self.length > job.most_length)
        with code.when(is_outside | (self.kept > job.past_slots)):
            code.leave(1)
        with code.when(job.angle_rows > 0):
            for token in code.range(first_token, end_token):
                position = self.position(token)
                with code.when((position < 0) | (position >= job.angle_rows)):
                    code.leave(2)

    def position(self, token: Term) -> Term:
        code, job = self._code, self._job
        position = code.variable(self.first_place + token)
        with code.when(job.positions.is_given):
            for is_one in code.either(job.has_one_position.differs(0)):
                position.set(job.positions[0] + token if is_one else job.positions[self.number * job.tokens + token])
        return position.get()

    def visible(self, row: Term | int) -> tuple[Term, Term]:
        """The first key that a row sees, and the end. Neither falls from one row to the next."""
        job = self._job
        place, length = self.first_place + self._code.integer(row) // job.group, self.length.at_most(job.bias_width)
        return (place - job.behind).at_least(0).at_most(length), (place + job.ahead + 1).at_least(0).at_most(length)

    def row_in(self, heads: Pointer, key_head: Term, row: Term) -> Pointer:
        token, member = divmod(row, self._job.group)
        return row_of(heads, self.number, key_head * self._job.group + member, token)

    def load_query(self, key_head: Term, row: Term, target: Pointer) -> None:
        job = self._job
        source = self.row_in(job.query, key_head, row)
        self._code.call(job.transform, job.query_transform, source, target, self.position(row // job.group))

    def sink(self, key_head: Term, row: Term) -> Term:
        """One more score, which takes weight but has no value."""
        code, job = self._code, self._job
        sink = code.variable(code.vector(-np.inf))
        with code.when(job.sinks.is_given):
            sink.set(job.sinks[key_head * job.group + row % job.group])
        return sink.get()


def capped(code: Code, job: Job, features: Features, scores: Term) -> Term:
    return tanh(code, scores / job.softcap) * job.softcap if features.has_softcap else scores


def load_bias(code: Code, features: Features, row: Pointer, key: Term, count: Term) -> Term:
    """A vector of it from `key` on, of which at most `count` lanes are read."""
    bias = code.variable(code.vector(0.0))
    for is_whole in code.either(count >= code.lanes):
        mask = None if is_whole else code.lanes_below(count)
        given = (row.of(F32 if features.bias == "float" else I8) + key).load(code.lanes, mask)
        bias.set(given if given.is_float else given.differs(0).select(code.vector(0.0), -np.inf))
    return bias.get()


def shares(total: Term) -> Term:
    """What the weighted values are multiplied by. A query that sees no key gets zeros."""
    return total.equals(0.0).select(0.0, 1.0 / total)
