"""Chooses each token's experts, and sorts the routes by expert. A route is one token's way through one expert."""

import math

import numpy as np

from graphweld.kernels.arguments import Arguments, Floats, Input, Integer, Output, Shared
from graphweld.kernels.language import I64, Code, Pointer, Term
from graphweld.kernels.language.maths import exp_of_negative


class Choosing(Arguments):
    logits: Floats
    given_shares: Floats  # or None, for a softmax of the logits
    experts: Integer
    count: Integer  # of the routes of a token
    normalizes: Integer
    tokens: Shared
    chosen: Output[np.int64]
    shares: Output[np.float32]


def choose_experts(code: Code) -> None:
    job, _, _ = code.task(Choosing)
    for token in code.range(*job.tokens):
        logits, chosen, shares = (
            job.logits + token * job.experts,
            job.chosen + token * job.count,
            job.shares + token * job.count,
        )
        _find_largest(code, logits, job.experts, chosen, job.count)
        peak = logits[chosen[0]]
        whole = code.sum(exp_of_negative(code, logits[at] - peak) for at in code.vectors(job.experts))
        total = code.variable(peak.like(0.0))
        for rank in code.range(job.count):
            shares[rank] = (exp_of_negative(code, (logits[chosen[rank]] - peak).splat(code.lanes)) / whole).lane(0)
            with code.when(job.given_shares.is_given):
                shares[rank] = job.given_shares[token * job.experts + chosen[rank]]
            total.set(total + shares[rank])
        with code.when(job.normalizes.differs(0)):
            for rank in code.range(job.count):
                shares[rank] = total.equals(0.0).select(total.get(), shares[rank] / total)


def _find_largest(code: Code, logits: Pointer, experts: Term, chosen: Pointer, count: Term) -> None:
    """Of equals, the later expert. With NaN among the logits the choice is arbitrary, but in range."""
    ceiling, previous = code.variable(logits[0].like(math.inf)), code.variable(experts)
    for rank in code.range(count):
        best, where = code.variable(logits[0].like(-math.inf)), code.variable(0)
        for expert in code.range(experts):
            logit = logits[expert]
            is_free = (logit < ceiling) | (logit.equals(ceiling) & (expert < previous))
            with code.when((logit >= best) & is_free):
                best.set(logit)
                where.set(expert)
        chosen[rank] = where.get()
        ceiling.set(best.get())
        previous.set(where.get())


class Run(Arguments):
    """The sorted rows that go to one expert."""

    expert: Integer
    first: Integer
    count: Integer


class Sorting(Arguments):
    chosen: Input[np.int64]
    routes: Integer
    experts: Integer
    most_runs: Integer
    runs: Output[np.int64]  # those that are not needed come last, and are empty
    places: Output[np.int64]  # the sorted row of each route


def sort_routes(code: Code) -> None:
    """A counting sort, whose scratch has a word for each expert."""
    job, _, scratch = code.task(Sorting)
    cursors, size = scratch.of(I64), Run.word_count()
    for at in code.range(job.most_runs * size):
        job.runs[at] = 0
    for expert in code.range(job.experts):
        cursors[expert] = 0
    for route in code.range(job.routes):
        cursors[job.chosen[route]] = cursors[job.chosen[route]] + 1
    first, filled = code.variable(0), code.variable(0)
    for expert in code.range(job.experts):
        count = cursors[expert]
        with code.when(count > 0):
            for field, word in enumerate(Run(expert=expert, first=first.get(), count=count).words()):
                job.runs[filled * size + field] = word
            filled.set(filled + 1)
        cursors[expert] = first.get()
        first.set(first + count)
    for route in code.range(job.routes):
        place = cursors[job.chosen[route]]
        job.places[route], cursors[job.chosen[route]] = place, place + 1


class Spreading(Arguments):
    tokens: Floats
    width: Integer
    count: Integer
    places: Input[np.int64]
    routes: Shared
    rows: Output[np.float32]


def spread_tokens(code: Code) -> None:
    job, _, _ = code.task(Spreading)
    for route in code.range(*job.routes):
        token, row = job.tokens + route // job.count * job.width, job.rows + job.places[route] * job.width
        for at in code.vectors(job.width):
            row[at] = token[at]
