"""The range of sizes in a constant, in one pass over it."""

from typing import NamedTuple

import numpy as np

from graphweld.kernels.language import I32, Code, Pointer, Term
from graphweld.kernels.store import Store
from graphweld.system.pages import release

_MAGNITUDE = 0x7FFFFFFF
# Times an ordinary input, a weight below this may give a denormal number.
_TINY = 2.0**-110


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
