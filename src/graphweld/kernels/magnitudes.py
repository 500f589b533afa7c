"""The range of sizes in a constant or an input, in one pass over it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from graphweld.kernels.arguments import Arguments, Input, Integer, Output
from graphweld.kernels.kernel import Planner
from graphweld.kernels.language import I32, I64, Code, Pointer, Term
from graphweld.kernels.nodes import Value
from graphweld.kernels.store import Store
from graphweld.kernels.tensors import Tensor
from graphweld.system.pages import release

_MAGNITUDE = 0x7FFFFFFF
# Times an ordinary input, a weight below this may give a denormal number.
_TINY = 2.0**-110
# Times an input up to this, a denormal weight is still below that.
_LARGEST_ORDINARY = int(np.float32(2.0**16).view(np.int32))


class Magnitudes(NamedTuple):
    """A NaN counts as infinite."""

    smallest: float
    largest: float
    has_tiny: bool  # zeros aside


def magnitudes_of(array: np.ndarray, store: Store) -> Magnitudes:
    with np.errstate(all="ignore"):
        values = np.ascontiguousarray(array.ravel("K"), np.float32)
    bits = np.empty(3, np.int32)
    store.run(_scan, (), values, values.size, bits)
    release(array)
    smallest, largest, below_smallest_nonzero = np.minimum(bits, 0x7F800000).view(np.float32).tolist()
    return Magnitudes(smallest, largest, below_smallest_nonzero < _TINY)


def _scan(code: Code) -> None:
    """Magnitudes are ordered as their bits are. Less one, the bits of zero wrap round to the top."""
    values, count, results = code.parameters(3)
    smallest, largest, nonzero = (code.variable(code.vector(first, I32)) for first in (_MAGNITUDE, 0, _MAGNITUDE))
    for offset, mask in code.vectors(count):
        bits = (Pointer.at(values, I32) + offset).load(code.lanes, mask) & _MAGNITUDE
        smallest.set(smallest.at_most(bits if mask is None else mask.select(bits, _MAGNITUDE)))
        largest.set(largest.at_least(bits))
        nonzero.set(nonzero.at_most((bits - 1) & _MAGNITUDE))
    for index, (lanes, pick) in enumerate(
        [(smallest, Term.at_most), (largest, Term.at_least), (nonzero, Term.at_most)]
    ):
        Pointer.at(results, I32)[index] = lanes.get().fold(pick).lane(0)


class _Check(Arguments):
    values: Input[np.float32]
    count: Integer
    earlier: Input[np.int64]
    verdict: Output[np.int64]


class InputCheck:
    """Finds on each run whether a node's inputs are all small enough for its denormal weights not to count."""

    def __init__(self, store: Store) -> None:
        self._routine = store.routine(_check)

    def plan(self, planner: Planner, inputs: Sequence[Value]) -> Tensor | None:
        """A word that is 1 if they are."""
        verdict = None
        for tensor in map(planner.tensor, inputs):
            if tensor.dtype == np.float32 and tensor.size:
                earlier, verdict = verdict, planner.allocate((1,), np.dtype(np.int64))
                values = planner.arranged(tensor, tensor.memory_order())
                job = _Check(values=values, count=tensor.size, earlier=earlier, verdict=verdict)
                planner.call(job.call(self._routine, cycles=tensor.size / 4))
        return verdict


def _check(code: Code) -> None:
    job, _, _ = code.task(_Check)
    largest = code.variable(code.vector(0, I32))
    for offset, mask in code.vectors(job.count):
        largest.set(largest.at_least((job.values.of(I32) + offset).load(code.lanes, mask) & _MAGNITUDE))
    job.verdict[0] = (largest.get().fold(Term.at_least).lane(0) <= _LARGEST_ORDINARY).select(1, 0).to(I64)
    with code.when(job.earlier.is_given):
        job.verdict[0] = job.verdict[0] & job.earlier[0]
