"""Measures the rate of float32 multiply-adds that this machine can reach."""

import itertools
import time
from concurrent.futures import ThreadPoolExecutor

from graphweld.kernels.language import F32, Code, Term
from graphweld.kernels.store import Store

_CHAINS = 12
_STEPS = 1_000_000
_ROUNDS = 20


def multiply_and_add(code: Code) -> None:
    (steps,) = code.parameters(1)
    factor = (1.0 / steps.to(F32)).splat(code.lanes)
    chains = [code.variable(factor + float(index)) for index in range(_CHAINS)]
    for _ in code.range(steps):
        for chain in chains:
            chain.set(chain.times_plus(factor, factor))
    code.leave((sum(chains, factor).fold(Term.__add__).lane(0) > 0.0).select(1, 0))


def measure_peak(threads: int) -> float:
    """GFLOP/s, from the best of a few short rounds."""
    store = Store(threads)
    store.routine(multiply_and_add)

    def best_round(_: int) -> float:
        ends = [time.perf_counter()]
        for _ in range(_ROUNDS):
            store.run(multiply_and_add, (), _STEPS)
            ends.append(time.perf_counter())
        rounds = sorted(end - start for start, end in itertools.pairwise(ends))
        return rounds[_ROUNDS // 4]

    with ThreadPoolExecutor(threads) as pool:
        return sum(
            2e-9 * _CHAINS * store.machine.lanes * _STEPS / seconds for seconds in pool.map(best_round, range(threads))
        )
