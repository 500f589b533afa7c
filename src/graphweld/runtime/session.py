"""A compiled model, ready to run."""

from __future__ import annotations

import contextlib
import dataclasses
import gc
import os
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn, Self, TypeVar

from graphweld.errors import GraphweldError
from graphweld.kernels.nodes import Node
from graphweld.runtime.compiled import save_compiled
from graphweld.runtime.engine import Engine
from graphweld.runtime.feeds import BadFeed, RankDiffers, Ranks
from graphweld.runtime.placement import PlacedStep
from graphweld.runtime.shared_axes import Apart, AxesDiffer
from graphweld.runtime.streams.pairs import Pair, find_pairs
from graphweld.runtime.streams.stream import Stream
from graphweld.system.caching import cached_property
from graphweld.system.mapped_files import MappedFile, guarded
from graphweld.system.pages import trim_heap

if TYPE_CHECKING:
    from graphweld.runtime.profile import Profile
    from graphweld.runtime.recipe import Recipe

_Result = TypeVar("_Result")

# A variant is compiled, with packed weights of its own, for each set of optional inputs that callers give, for each way
# in which axes of one name differ, and for each set of ranks other than those inferred for an MXNet model.
_KEPT_VARIANTS = 8
# A model's nodes and values form cycles, so only the collector frees its weights. It is too slow to run for a few.
_WORTH_COLLECTING = 4 << 20


@dataclasses.dataclass
class _Open:
    """All that closing lets go of. The recipe comes on demand, because that of a compiled file is slow to read."""

    engine: Engine
    recipe: Callable[[], Recipe]
    files: Sequence[MappedFile]  # those that weights are mapped from
    variants: dict[tuple[frozenset[str], Apart, Ranks], Engine] = dataclasses.field(default_factory=dict)
    recipe_at_ranks: Callable[[Mapping[str, int]], Recipe] | None = None
    cache_writer: threading.Thread | None = None
    compile_again: Callable[[], Session] | None = None  # if it came from the cache, which has no partitioned model

    @cached_property
    def pairs(self) -> list[Pair]:
        return find_pairs(self.engine.program, None)

    def check(self) -> None:
        for file in self.files:
            file.check()

    def variant(self, given: frozenset[str], apart: Apart, ranks: Ranks = frozenset()) -> Engine:
        variant = self.variants.get((given, apart, ranks))
        if variant is None:
            source = self.recipe_at_ranks(dict(ranks)) if ranks and self.recipe_at_ranks else self.recipe()
            recipe = source.with_axes_apart(apart) if apart else source
            if recipe is None:
                raise GraphweldError("this model was rewritten with those axes equal, so use the original one")
            variant, _ = recipe.build(dataclasses.replace(self.engine.store, packed={}, code={}), given)
            self.check()
            for oldest in list(self.variants)[: -_KEPT_VARIANTS + 1]:
                self.variants.pop(oldest, None)  # not closed, since another thread may be running it
            self.variants[given, apart, ranks] = variant
        return variant

    def close(self) -> int:
        """Return the bytes of the model's weights, counted once for each reader."""
        if self.cache_writer is not None:
            self.cache_writer.join()
        for engine in (self.engine, *self.variants.values()):
            engine.executor.close()
        return _weight_bytes(self.engine.program.graph.nodes)


def _weight_bytes(nodes: Iterable[Node]) -> int:
    total = 0
    for node in nodes:
        total += sum(value.constant.nbytes for value in node.inputs if value and value.constant is not None)
        total += sum(map(_weight_bytes, (node.body or (), *(graph.nodes for graph in node.graphs.values()))))
    return total


class Session:
    """What `graphweld.compile` returns. `inputs` and `outputs` have a `name`, `dtype`, `shape` and `optional` each.

    A run takes no lock, so that a forked child cannot inherit one that is held. What threads share is changed only by
    single operations on lists and dicts, which are atomic.
    """

    def __init__(
        self,
        engine: Engine,
        recipe: Callable[[], Recipe],
        files: Sequence[MappedFile],
        constant_names: Sequence[str],
        recipe_at_ranks: Callable[[Mapping[str, int]], Recipe] | None = None,
    ) -> None:
        self.inputs = list(engine.program.inputs)
        self.outputs = list(engine.program.outputs)
        self.threads = engine.store.threads
        self._metadata = engine.program.metadata
        self._constant_names = constant_names  # in the model as it was loaded
        self._open: _Open | None = _Open(engine, recipe, files, recipe_at_ranks=recipe_at_ranks)
        self._unreleased = [self._open]
        self._calls: list[None] = []  # one item for each call in flight
        self._has_been_called = False
        engine.warn_of_reference_tier()

    def run(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        """Return new arrays, in the order of `outputs`. Any number of threads may call this at once."""
        self._calls.append(None)
        try:
            state = self._state()
            if state.files:
                return guarded(state.files, lambda: self._call(state, feeds, Engine.run, feeds))
            return self._call(state, feeds, Engine.run, feeds)
        finally:
            self._leave()

    def stream(self, cache: str = "float32", state: Mapping[str, str] | None = None) -> Stream:
        """Return a sequence of runs that keeps the model's state, such as a decoder's cache, from one to the next.

        cache: "float16" halves the memory that float32 caches take, and rounds them.
        state: for each input that is state, the output that feeds it. By default they are found.
        """
        if cache not in ("float32", "float16"):
            raise GraphweldError(f"cache must be 'float32' or 'float16', not {cache!r}")
        if state is not None and not isinstance(state, Mapping):
            raise GraphweldError(f"state must be a dict from inputs to outputs, not {state!r}")
        opened = self._state()
        pairs = opened.pairs if state is None else find_pairs(opened.engine.program, state)
        return Stream(self._advance, self.inputs, pairs, cache == "float16")

    def placement(self) -> list[PlacedStep]:
        """Return the steps in the order in which they run. Those of a body follow its control-flow node."""
        return self._state().engine.placement()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a compiled file, whole or not at all. `compile` opens it if its name ends in .gweld."""
        if not isinstance(path, str | os.PathLike):
            raise GraphweldError(f"save takes a path, not {type(path).__name__}")
        self._calls.append(None)
        try:
            state = self._state()
            if state.compile_again is not None:
                with state.compile_again() as session:
                    return session.save(path)
            name, constants = os.fsdecode(path), self._constant_names
            guarded(state.files, lambda: save_compiled(name, state.recipe(), state.engine, constants, state.check))
        finally:
            self._leave()

    def close(self) -> None:
        """Free the weights, plans and arenas. Runs that have begun finish first, and later ones are refused."""
        self._calls.append(None)
        self._open = None
        self._leave()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(port.name for port in ports) for ports in (self.inputs, self.outputs))
        return f"<{'closed ' if self._open is None else ''}graphweld session ({inputs}) -> ({outputs})>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("a session cannot be pickled or copied. Save it, and compile the file in the other process")

    def _advance(self, feeds: Mapping[str, Any], held: Mapping[str, Any], kept: frozenset[str]) -> dict[str, Any]:
        self._calls.append(None)
        try:
            state = self._state()
            names = {**feeds, **held} if state.engine.defaults else feeds
            return guarded(state.files, lambda: self._call(state, names, Engine.advance, feeds, held, kept))
        finally:
            self._leave()

    def _steps(self) -> list[PlacedStep]:
        """Like `placement`, with the names that the nodes have after rewriting."""
        return list(self._state().engine.executor.steps)

    def _profile(self, feeds: Mapping[str, Any], runs: int) -> Profile:
        """Time each step of `placement`."""
        self._calls.append(None)
        try:
            state = self._state()
            return guarded(state.files, lambda: self._call(state, feeds, Engine.profile, feeds, runs))
        finally:
            self._leave()

    def _timed_steps(self, feeds: Mapping[str, Any]) -> list[tuple[PlacedStep, float]]:
        def measure(engine: Engine) -> list[tuple[PlacedStep, float]]:
            return list(zip(engine.placement(), engine.profile(feeds, 1).seconds[0].tolist(), strict=True))

        state = self._state()
        return guarded(state.files, lambda: self._call(state, feeds, measure))

    def _state(self) -> _Open:
        state = self._open
        if state is None:
            raise GraphweldError("the session is closed")
        return state

    def _call(self, state: _Open, feeds: Mapping[str, Any], method: Callable[..., _Result], *arguments: Any) -> _Result:
        """Call a method of the engine that suits these feeds."""
        if type(feeds) is not dict and not isinstance(feeds, Mapping):
            names = ", ".join(port.name for port in self.inputs)
            raise BadFeed(f"run takes a dict of the inputs by name ({names}), not {type(feeds).__name__}")
        engine = state.engine
        given = engine.defaults and engine.defaults.intersection(feeds)
        try:
            return method(state.variant(given, frozenset()) if given else engine, *arguments)
        except AxesDiffer as clash:
            try:
                return method(state.variant(given, clash.apart), *arguments)
            except GraphweldError as error:
                raise GraphweldError(f"{clash}; {error}") from error
        except RankDiffers as clash:
            if state.recipe_at_ranks is None:
                advice = "this rank was inferred; to choose another, load that file with shapes= (--shape)"
                raise BadFeed(f"{clash}. An MXNet symbol file gives no shapes, so {advice}") from None
            try:
                engine = state.variant(given, frozenset(), clash.ranks)
            except GraphweldError as error:
                raise BadFeed(f"{clash}; {error}") from error
            return method(engine, *arguments)

    def _leave(self) -> None:
        self._calls.pop()
        self._has_been_called = True
        if self._open is None and not self._calls:
            with contextlib.suppress(IndexError):  # another thread was first
                if self._unreleased.pop().close() >= _WORTH_COLLECTING:
                    gc.collect()
                trim_heap()
