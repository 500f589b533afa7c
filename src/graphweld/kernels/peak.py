"""Measures this machine's limits: the rate of each kind of multiply-add, and that of reading memory."""

import itertools
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from graphweld.kernels.language import F32, I32, Code, Pointer, Term
from graphweld.kernels.microkernels.matrices import Matrix
from graphweld.kernels.microkernels.microkernel import Dot, Microkernel
from graphweld.kernels.microkernels.table import float32_microkernel
from graphweld.kernels.store import Store

_CHAINS = 12
_STEPS = 1_000_000
_ROUNDS = 20
# Larger than what one process gets of any cache.
_STREAMED_BYTES = 256 << 20
# Each is read sooner than another process would take its turn.
_PIECES = 16
_STREAMS = 4


def multiply_and_add(code: Code, row: Microkernel) -> None:
    """The row's inner step, on registers alone."""
    (steps,) = code.parameters(1)
    step = row.step
    is_integer = isinstance(step, Dot) or row.activations.sums_integers
    factor = (steps.to(I32) if is_integer else 1.0 / steps.to(F32)).splat(code.lanes)
    operands, starts = [factor] * row.unroll, [factor + index for index in range(_CHAINS)]
    chains = [
        code.variable(step.add(code, None, factor, start) if isinstance(step, Dot) else start) for start in starts
    ]
    for _ in code.range(steps):
        for chain in chains:
            sums = chain.get()
            if isinstance(step, Dot):  # on fixed operands, its products would be hoisted out of the loop
                chain.set(step.add(code, sums, factor, sums.reinterpret(I32)))
            elif isinstance(step, Matrix):
                chain.set(step.add(code, sums, factor, factor))
            else:
                chain.set(step(code, sums, operands, operands))
    code.leave((sum(chains[1:], chains[0].get()).fold(Term.__add__).lane(0) > 0).select(1, 0))


def add_up(code: Code) -> None:
    """Reads a few stretches side by side, as a product does its panels."""
    address, count = code.parameters(2)
    words, total = Pointer.at(address, I32), code.variable(code.vector(0, I32))
    for at in code.range(0, count, code.lanes):
        total.set(sum(((words + (count * stream + at)).load(code.lanes) for stream in range(_STREAMS)), total.get()))
    code.leave((total.fold(Term.__add__).lane(0) > 0).select(1, 0))


def measure_peak(threads: int, row: Microkernel | None = None) -> float:
    """Billions of operations a second in the row's arithmetic, by default float32's, at two for a multiply-add."""
    store = Store(threads)
    row = row or float32_microkernel(store.machine)
    store.run(multiply_and_add, (row,), 1)
    terms = _CHAINS * store.machine.lanes * row.activations.terms_per_word * row.unroll * _STEPS
    return 2e-9 * terms * _rounds_a_second(threads, _ROUNDS, lambda _: store.run(multiply_and_add, (row,), _STEPS))


def measure_bandwidth(threads: int) -> float:
    """GB/s of reading from beyond the caches."""
    store = Store(threads)
    count = _STREAMED_BYTES // threads // _PIECES // _STREAMS // 64 * 16
    words = np.ones((threads, _PIECES, _STREAMS, count), np.int32)
    store.run(add_up, (), words, 0)
    pieces = [itertools.cycle(own) for own in words]
    rate = _rounds_a_second(threads, 4 * _PIECES, lambda thread: store.run(add_up, (), next(pieces[thread]), count))
    return 1e-9 * words[0, 0].nbytes * rate


def _rounds_a_second(threads: int, rounds: int, work: Callable[[int], object]) -> float:
    """Of all threads together, each by one of its quicker rounds."""

    def quick_round(thread: int) -> float:
        ends = [time.perf_counter()]
        for _ in range(rounds):
            work(thread)
            ends.append(time.perf_counter())
        return sorted(end - start for start, end in itertools.pairwise(ends))[rounds // 4]

    with ThreadPoolExecutor(threads) as pool:
        return sum(1 / seconds for seconds in pool.map(quick_round, range(threads)))
