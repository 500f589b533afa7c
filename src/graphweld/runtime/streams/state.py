"""The values of a stream's state, and how they are started, grown, cut back and copied."""

from collections.abc import Mapping, Sequence

import numpy as np

from graphweld.runtime.regions.caches import Cache
from graphweld.runtime.streams.pairs import Pair

# By the name of the input. Arrays are never written, so snapshots and forks share them.
State = dict[str, np.ndarray | Cache]
_LEAST_CAPACITY = 256


def as_cache(pair: Pair, entries: np.ndarray, spare: int, half: bool) -> Cache:
    """With room for `spare` more. Capacities are powers of two, so that streams share plans and seldom move."""
    assert pair.axis is not None and pair.input.dtype is not None
    length, element = entries.shape[pair.axis], pair.input.dtype
    capacity = length if pair.is_fixed else max(1 << (length + spare).bit_length(), _LEAST_CAPACITY)
    stored = np.dtype(np.float16) if half and element == np.float32 else element
    return Cache.holding(entries, pair.axis, capacity, stored, element)


def make_room(state: State, pairs: Sequence[Pair], new: int, half: bool) -> None:
    """One cache moves at a time, so growing needs little more memory than it ends with."""
    for pair in pairs:
        name = pair.input.name
        held = state.get(name)
        if isinstance(held, Cache):
            held.is_extended = False
            if held.length + new > held.storage.capacity and not pair.is_fixed:
                state[name] = as_cache(pair, held.entries(), new, half)
        elif held is not None:
            state[name] = as_cache(pair, held, new, half)


def cut_back(held: np.ndarray | Cache, axis: int, length: int) -> np.ndarray | Cache:
    if isinstance(held, Cache):
        return Cache(held.storage, length, held.element)
    return held.take(range(length), axis)


def copied(state: Mapping[str, np.ndarray | Cache]) -> State:
    return {name: _copy(held) if isinstance(held, Cache) else held for name, held in state.items()}


def _copy(cache: Cache) -> Cache:
    storage = cache.storage
    return Cache.holding(cache.entries(), storage.axis, storage.capacity, storage.array.dtype, cache.element)
