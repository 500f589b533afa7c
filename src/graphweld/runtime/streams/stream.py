"""One sequence of runs, whose state stays in the engine."""

from __future__ import annotations

import copy
import operator
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from graphweld.errors import GraphweldError
from graphweld.runtime.feeds import check_shapes, convert_feed
from graphweld.runtime.program import Port
from graphweld.runtime.regions.caches import Cache, as_array
from graphweld.runtime.streams.counters import COUNTERS, MASKS, Progress
from graphweld.runtime.streams.pairs import Pair
from graphweld.runtime.streams.state import State, copied, cut_back, make_room

# Runs the model on feeds and state. It gives the outputs, and leaves those that are named as they come.
Advance = Callable[[Mapping[str, np.ndarray], State, frozenset[str]], dict[str, Any]]
_MOST_SNAPSHOTS, _MOST_SNAPSHOT_BYTES = 1024, 64 << 20


class _Snapshot(NamedTuple):
    """Before a run. A number stands for a cache of that length."""

    length: int
    state: dict[str, np.ndarray | int]
    size: int


class Stream:
    """What `Session.stream` returns. `length` counts the tokens so far, and `state` maps inputs to outputs.

    A stream serves one thread at a time. Different streams of a session may run at once.
    """

    def __init__(self, advance: Advance, inputs: Sequence[Port], pairs: Sequence[Pair], half: bool) -> None:
        self.length, self.state = 0, {pair.input.name: pair.output.name for pair in pairs}
        self._advance, self._pairs, self._half = advance, pairs, half
        self._in_place = [pair for pair in pairs if pair.in_place]
        self._kept = frozenset(self.state.values())
        self._ports = {port.name: port for port in inputs}
        others = [port for port in inputs if port.name not in self.state and not port.optional]
        self._counters = [port for port in others if port.name in COUNTERS]
        self._mask_name = next((name for name in MASKS[::-1] if name in self._ports), None)
        # An encoder's results hold for the whole of decoding.
        self._lasting = {port.name for port in others if port.name.startswith("encoder_")}
        self._data = [port.name for port in others if port.name not in {*COUNTERS, *self._lasting}]
        self._cross = [name for name in self.state if re.search("encoder|cross", name)]
        self._values: State = {}
        self._given: dict[str, np.ndarray] = {}
        self._mask: np.ndarray | None = None
        self._snapshots: list[_Snapshot] = []
        self._appended_since: dict[str, int] = {}  # the length after the last run that did more than add entries
        self._idle = [None]

    def run(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        """Take the new tokens, and return every output but the state. After an error the stream is as it was."""
        if not isinstance(feeds, Mapping):
            raise GraphweldError(f"run takes a dict of the inputs by name, not {type(feeds).__name__}")
        try:
            self._idle.pop()
        except IndexError:
            raise GraphweldError("another thread is running this stream. Give each thread one of its own") from None
        try:
            return self._run({name: self._converted(name, given) for name, given in feeds.items()})
        finally:
            self._idle.append(None)

    def rewind(self, length: int) -> None:
        """Forget all but the first `length` tokens. Recurrent state can go back only to a recent run's start."""
        if isinstance(length, bool) or not hasattr(length, "__index__") or not 0 <= length <= self.length:
            raise GraphweldError(f"cannot rewind to {length!r}: the stream has {self.length} tokens")
        length = operator.index(length)
        if length == 0:
            self._values, self._given = {}, {}
        elif length < self.length:
            self._values = {pair.input.name: self._as_it_was(pair, length) for pair in self._pairs}
        self._snapshots = [snapshot for snapshot in self._snapshots if snapshot.length < length]
        self._appended_since = {name: min(since, length) for name, since in self._appended_since.items()}
        self._mask = None if self._mask is None or length == 0 else self._mask[:, :length]
        self.length = length

    def fork(self) -> Stream:
        """A stream that starts where this one is, and goes its own way."""
        other = copy.copy(self)
        other._values, other._snapshots, other._idle = copied(self._values), [*self._snapshots], [None]
        return other

    def __repr__(self) -> str:
        return f"<graphweld stream of {self.length} tokens>"

    def _converted(self, name: str, given: Any) -> Any:
        """The engine words the error for an unknown name."""
        return convert_feed(self._ports[name], given) if name in self._ports else given

    def _run(self, feeds: dict[str, Any]) -> dict[str, Any]:
        shape = next((feeds[name].shape for name in self._data if hasattr(feeds.get(name), "shape")), ())
        batch, new = (*shape, 1, 1)[:2]
        state, past = self._values, self.length
        if not past or not self.state.keys().isdisjoint(feeds):
            state, past = self._starting_state(feeds, batch)
        progress = Progress(batch, past, new, self._mask_for(feeds, batch, past, new))
        for port in self._counters:
            if port.name not in feeds:
                array = COUNTERS[port.name](progress).astype(port.dtype, copy=False)
                feeds[port.name] = array.reshape(()) if port.shape == () else array
        given = self._given | {name: feeds[name].copy() for name in self._lasting.intersection(feeds)}
        make_room(state, self._in_place, new, self._half)
        outputs = self._advance(given | feeds, state, self._kept)
        values = {name: outputs.pop(result) for name, result in self.state.items()}
        # A merged decoder gives its cross-attention cache on the first run alone.
        values |= {name: state[name] for name in self._cross if name in state and 0 in values[name].shape}
        self._remember(state, values, past, new)
        self._values, self._given, self._mask, self.length = values, given, progress.mask, past + new
        return outputs

    def _starting_state(self, feeds: dict[str, Any], batch: int) -> tuple[State, int]:
        """The state that the caller gives, which leaves `feeds`, and zeros for what has no value yet."""
        sizes = {
            axis: size
            for name, array in feeds.items()
            if name in self._ports and hasattr(array, "shape")
            for axis, size in zip(self._ports[name].shape or (), array.shape, strict=False)
            if isinstance(axis, str)
        }
        state, past = dict(self._values), self.length
        for pair in self._pairs:
            port = pair.input
            if port.name in feeds:
                array = state[port.name] = feeds.pop(port.name).copy()
                check_shapes([port], [array])
                past = past if pair.axis is None or pair.is_fixed else array.shape[pair.axis]
            elif port.name not in state and not port.optional:
                state[port.name] = np.zeros(pair.first_shape(sizes, batch), port.dtype)
        return state, past

    def _mask_for(self, feeds: Mapping[str, Any], batch: int, past: int, new: int) -> np.ndarray | None:
        mask = feeds.get(self._mask_name or "")
        if mask is None or mask.ndim != 2:
            earlier = self._mask
            if earlier is None or earlier.shape != (batch, past):
                return None
            return np.concatenate([earlier, np.ones((batch, new), earlier.dtype)], 1)
        if mask.shape[1] != past + new and not any(pair.is_fixed for pair in self._in_place):
            raise GraphweldError(
                f"input {self._mask_name!r} covers {mask.shape[1]} tokens, but must cover the {past} so far "
                f"and the {new} new ones"
            )
        return None if mask.all() else mask[:, : past + new].copy()

    def _remember(self, before: State, after: State, past: int, new: int) -> None:
        """Note what `rewind` could not work out: state that changed, and not by an entry for each token."""
        changed: dict[str, np.ndarray | int] = {}
        length = past + new
        for pair, now in zip(self._pairs, after.values(), strict=True):
            if type(now) is Cache and now.length == length:
                continue
            old = before.get(pair.input.name)
            if old is None or old is now:
                continue
            if not pair.is_fixed and (
                pair.axis is None or now.shape[pair.axis] != length or not _only_adds(pair, old, now)
            ):
                changed[pair.input.name] = old.length if isinstance(old, Cache) else old
        if changed:
            self._appended_since = self._appended_since | dict.fromkeys(changed, length)
            size = sum(old.nbytes for old in changed.values() if isinstance(old, np.ndarray))
            self._snapshots.append(_Snapshot(past, changed, size))
            if len(self._snapshots) > _MOST_SNAPSHOTS or len(self._snapshots) * size > _MOST_SNAPSHOT_BYTES:
                del self._snapshots[0]

    def _as_it_was(self, pair: Pair, length: int) -> np.ndarray | Cache:
        name = pair.input.name
        held: np.ndarray | Cache = self._values[name]
        if pair.is_fixed or (
            name in self._cross and not any(name in old.state for old in self._snapshots if old.length)
        ):
            return held
        if (
            pair.axis is not None
            and held.shape[pair.axis] == self.length
            and length >= self._appended_since.get(name, 0)
        ):
            return cut_back(held, pair.axis, length)
        for snapshot in self._snapshots:
            if snapshot.length == length and name in snapshot.state:
                old = snapshot.state[name]
                return cut_back(held, pair.axis or 0, old) if isinstance(old, int) else old
        raise GraphweldError(f"cannot rewind to {length}: {name!r} is kept only for the starts of recent runs")


def _only_adds(pair: Pair, old: np.ndarray | Cache, now: np.ndarray | Cache) -> bool:
    """Where the graph does not show it, the contents must: a model may put the newest entry first."""
    axis = pair.axis or 0
    if pair.in_place or not old.shape[axis]:
        return True
    return np.array_equal(as_array(now)[(slice(None),) * axis + (slice(old.shape[axis]),)], as_array(old))
