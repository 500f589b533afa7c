"""An attention operator for a few tokens, in one pass over the cache.

A task takes a part of one head's keys. It writes those slots of the present cache, and keeps a running softmax for each
row: the weighted values, the sum of the weights, and the score that they are relative to.
"""

import math
from typing import Any, NamedTuple

from graphweld.kernels.attention.cache import finish_stores
from graphweld.kernels.attention.few_rows import BLOCK, WIDEST, Product, padded, part_of
from graphweld.kernels.attention.job import LOWEST, Features, Job, Sequence, capped, load_bias, row_of, shares
from graphweld.kernels.language import F32, Code, Pointer, Term
from graphweld.kernels.language.maths import exp_of_negative
from graphweld.kernels.memory import CACHE_LINE


def partial_size(width: Any) -> Any:
    return padded(width) + 2 * WIDEST


def scratch_size(rows: int, depth: int) -> int:
    return 4 * (padded(depth) + rows * (padded(depth) + BLOCK))


class _Partial(NamedTuple):
    sums: Pointer
    total: Pointer  # a vector, whose lanes are still to be added up
    peak: Pointer


def _partial(job: Job, task: Term, row: Term | int) -> _Partial:
    sums = job.partials + (task * job.tokens * job.group + row) * partial_size(job.width)
    return _Partial(sums, sums + padded(job.width), sums + padded(job.width) + WIDEST)


def attend_to_part(code: Code, features: Features) -> None:
    record, task, scratch = code.parameters(3)
    job, lanes = code.read(Job, record), code.lanes
    pair, part = divmod(task, job.parts)
    number, head = divmod(pair, job.key_heads)
    sequence, rows, depth = Sequence(code, job, number), job.tokens * job.group, padded(job.depth)
    sequence.check(0, job.tokens)
    spare = Pointer.at(scratch, F32)
    queries, scores = spare + depth, spare + (rows + 1) * depth
    first, end = part_of(sequence.visible(0)[0], sequence.visible(rows - 1)[1], part, job.parts)

    def fill(start: Term | int, stop: Term, is_done_with: bool = True) -> None:
        code.call(job.fill, record, number, head, start, stop, spare, int(is_done_with))

    def multiply(routine: Term, count: Term, **operands: Any) -> None:
        code.call(routine, *Product(rows=rows, count=count, **operands).words())

    # Each product fetches the next one's operand, which leaves the first.
    opening = row_of(job.past_keys, number, head, first)
    for offset in code.range(
        0, (sequence.kept.at_most(end) - first).at_most(BLOCK // 4) * job.past_keys[3], CACHE_LINE
    ):
        (opening + offset).prefetch()
    for row in code.range(rows):
        sequence.load_query(head, row, queries + row * depth)
        partial = _partial(job, task, row)
        for column in code.range(0, padded(job.width) + WIDEST, lanes):
            (partial.sums + column).store(code.vector(0.0))
        partial.peak.store(code.vector(LOWEST))

    for start in code.range(first, end, BLOCK):
        count = (end - start).at_most(BLOCK)
        # Past keys are copied after their use, from the CPU's cache.
        is_past = start + count <= sequence.kept
        with code.when(~is_past):
            fill(start, start + count, is_done_with=False)
        key_heads, value_heads = (
            Pointer.at(is_past.select(past.address, present.address), past.element)
            for past, present in ((job.past_keys, job.keys), (job.past_values, job.values))
        )
        keys, values = (row_of(heads, number, head, start) for heads in (key_heads, value_heads))
        multiply(
            job.score,
            count,
            left=queries,
            left_pitch=4 * depth,
            stored=keys,
            stored_pitch=key_heads[3],
            size=job.depth,
            out=scores,
            out_pitch=4 * BLOCK,
            ahead=values,
        )
        for row in code.range(rows):
            weights = scores + row * BLOCK
            peak = _finish_scores(code, job, features, sequence, head, row, weights, start, count)
            _advance(code, job, features, _partial(job, task, row), weights, count, peak)
        multiply(
            job.weigh,
            count,
            left=scores,
            left_pitch=4 * BLOCK,
            stored=values,
            stored_pitch=value_heads[3],
            size=job.width,
            out=_partial(job, task, 0).sums,
            out_pitch=4 * partial_size(job.width),
            ahead=keys + (start + count < end).select(count, 0) * key_heads[3],
        )
        with code.when(is_past & job.past_keys[0].differs(job.keys[0])):
            fill(start, start + count)

    with code.when(part.equals(0) & (first > 0)):
        fill(0, first)
    with code.when(part.equals(job.parts - 1) & (end < job.slots)):
        fill(end, job.slots)
    finish_stores(code)
    with code.when(job.parts.equals(1)):
        _merge(code, job, pair)


def _finish_scores(
    code: Code,
    job: Job,
    features: Features,
    sequence: Sequence,
    head: Term,
    row: Term,
    scores: Pointer,
    start: Term,
    count: Term,
) -> Term:
    """Cap, bias and mask a row's block of scores. Returns the largest."""
    low, high = ((bound - start).at_most(count).at_least(0) for bound in sequence.visible(row))
    peak = code.variable(code.vector(LOWEST))
    for column in code.range(0, count, code.lanes):
        score = capped(code, job, features, (scores + column).load(code.lanes))
        if features.bias:
            score += load_bias(code, features, sequence.row_in(job.bias, head, row), start + column, count - column)
        is_visible = code.lanes_below(high - column) & ~code.lanes_below(low - column)
        score = is_visible.select(score, -math.inf)
        (scores + column).store(score)
        peak.set(peak.at_least(score))
    return peak.get().fold(Term.at_least)


def _advance(
    code: Code, job: Job, features: Features, partial: _Partial, scores: Pointer, count: Term, peak: Term
) -> None:
    """Turn the scores into weights, and bring the sums so far to the same scale."""
    lanes, before = code.lanes, partial.peak.load(code.lanes)
    with code.when((peak > before).any()):
        decay = exp_of_negative(code, before - peak)
        for column in code.range(0, padded(job.width) + lanes, lanes):  # the total follows the sums
            (partial.sums + column).store((partial.sums + column).load(lanes) * decay)
        partial.peak.store(peak)
    peak, total = peak.at_least(before), code.variable(partial.total.load(lanes))
    for column in code.range(0, count, lanes):
        weight = features.exp(code, (scores + column).load(lanes) - peak)
        (scores + column).store(weight)
        total.set(total + weight)
    partial.total.store(total)


def merge_parts(code: Code) -> None:
    job, _, _ = code.task(Job)
    for pair in code.range(job.sequences * job.key_heads):
        _merge(code, job, pair)


def _merge(code: Code, job: Job, pair: Term) -> None:
    number, head = divmod(pair, job.key_heads)
    sequence, lanes = Sequence(code, job, number), code.lanes
    tasks = pair * job.parts, (pair + 1) * job.parts
    for row in code.range(job.tokens * job.group):
        sink = sequence.sink(head, row)
        peak, total = code.variable(sink), code.variable(code.vector(0.0))
        for task in code.range(*tasks):
            peak.set(peak.at_least(_partial(job, task, row).peak.load(lanes)))
        for task in code.range(*tasks):
            partial = _partial(job, task, row)
            total.set(total + partial.total.load(lanes) * exp_of_negative(code, partial.peak.load(lanes) - peak))
        share = shares(total.get().fold(Term.__add__) + exp_of_negative(code, sink - peak))
        output = sequence.row_in(job.output, head, row).of(F32)
        for task in code.range(*tasks):
            partial = _partial(job, task, row)
            factor = share * exp_of_negative(code, partial.peak.load(lanes) - peak)
            for at in code.vectors(job.width):
                output[at] = partial.sums[at].times_plus(factor, task.equals(tasks[0]).select(0.0, output[at]))
