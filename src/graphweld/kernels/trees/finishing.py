"""Turns the trees' totals into labels and results, in float64."""

import math

import numpy as np

from graphweld.kernels.arguments import Arguments, Input, Integer
from graphweld.kernels.exact.numbers import larger
from graphweld.kernels.language import F32, F64, I64, Code, Pointer, Term
from graphweld.operators.ml.scores import NEGLIGIBLE, TRANSFORMS

# From where `_probit` starts, this many steps reach the precision of float64.
_NEWTON_STEPS = 8


class Finishing(Arguments):
    """The flags and `decisive` are those of `Ensemble`."""

    targets: Integer
    takes_least: Integer
    divisor: Integer
    base: Input[np.float64]
    classes: Input[np.int64]
    decisive: Integer
    is_margin: Integer
    is_paired: Integer
    transform: Integer  # its place in `TRANSFORMS`
    is_double: Integer


def finish_rows(code: Code) -> None:
    record, totals, first, count, labels, results = code.parameters(6)
    job = code.read(Finishing, record)
    for row in code.range(count):
        scores, is_margin = Pointer.at(totals, F64) + row * (job.targets + 1), job.is_margin.differs(0)
        for at in code.range(job.targets):
            is_unset = job.takes_least.differs(0) & scores[at].differs(scores[at])
            scores[at] = is_unset.select(0.0, scores[at] / job.divisor.to(F64)) + job.base[at]
        with code.when(labels.differs(0)):
            Pointer.at(labels, I64)[first + row] = job.classes[_chosen(code, job, scores)]
        with code.when(job.is_paired.differs(0)):
            scores[0], scores[1] = is_margin.select(-scores[0], 1.0 - scores[0]), scores[0]
        _transform(code, job, scores)
        for is_double in code.either(job.is_double.differs(0)):
            target = Pointer.at(results, F64 if is_double else F32) + (first + row) * job.targets
            for at in code.range(job.targets):
                target[at] = scores[at].to(target.element)


def _chosen(code: Code, job: Finishing, scores: Pointer) -> Term:
    best, place = code.variable(scores[0].to(F32)), code.variable(0)
    for at in code.range(1, job.targets):
        score = scores[at].to(F32)
        is_better = ~(score <= best.get()) & best.equals(best)
        best.set(is_better.select(score, best.get()))
        place.set(is_better.select(at, place.get()))
    decisive = scores[job.decisive.at_least(0)].to(F32)
    is_second = decisive > job.is_margin.differs(0).select(decisive.like(0), 0.5)
    return (job.decisive < 0).select(place.get(), is_second.to(I64))


def _transform(code: Code, job: Finishing, scores: Pointer) -> None:
    asked = {name: job.transform.equals(number) for number, name in enumerate(TRANSFORMS)}
    for at in code.range(job.targets):
        with code.when(asked["LOGISTIC"]):
            scores[at] = 1.0 / (1.0 + (-scores[at]).intrinsic("exp"))
        with code.when(asked["PROBIT"]):
            scores[at] = _probit(code, scores[at])
        with code.when(asked["SOFTMAX_ZERO"] & (abs(scores[at]) <= NEGLIGIBLE)):
            scores[at] = -math.inf
    with code.when(asked["SOFTMAX"] | asked["SOFTMAX_ZERO"]):
        peak, total = code.variable(scores[0]), code.variable(scores[0].like(0))
        for at in code.range(1, job.targets):
            peak.set(larger(peak.get(), scores[at], np.dtype(np.float64)))
        for at in code.range(job.targets):
            scores[at] = (scores[at] - peak).intrinsic("exp")
            total.set(total + scores[at])
        for at in code.range(job.targets):
            scores[at] = scores[at] / total


def _probit(code: Code, probability: Term) -> Term:
    """Newton's method on the logarithm of the normal distribution's tail, which is concave, from beyond the root."""
    goal = probability.at_most(1.0 - probability).intrinsic("log")
    z = code.variable((-2.0 * goal).sqrt())
    for _ in code.range((goal > -math.inf).select(_NEWTON_STEPS, 0)):
        tail = 0.5 * code.intrinsic("erfc", F64, z * math.sqrt(0.5))
        density = (-0.5 * z * z).intrinsic("exp") / math.sqrt(2 * math.pi)
        z.set(z + (tail.intrinsic("log") - goal) * tail / density)
    return probability.equals(0.5).select(0.0, (probability < 0.5).select(-z, z.get()))
