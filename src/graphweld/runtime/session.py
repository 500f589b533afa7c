"""A compiled model, ready to run."""

from collections.abc import Callable, Mapping
from typing import Any, Self

from graphweld.errors import GraphweldError
from graphweld.runtime.engine import Engine
from graphweld.runtime.placement import Step


class Session:
    """What `graphweld.compile` returns."""

    def __init__(self, engine: Engine, rebuild: Callable[[frozenset[str]], Engine]) -> None:
        self.inputs = list(engine.program.inputs)
        self.outputs = list(engine.program.outputs)
        self.threads = engine.store.threads
        self._engine: Engine | None = engine
        self._rebuild = rebuild
        self._variants: dict[frozenset[str], Engine] = {}

    def run(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        return self._engine_for(feeds).run(feeds)

    def placement(self) -> list[Step]:
        return list(self._engine_for({}).executor.steps)

    def close(self) -> None:
        engine, self._engine = self._engine, None
        if engine is not None:
            engine.executor.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _profile(self, feeds: Mapping[str, Any], runs: int) -> list[float]:
        return self._engine_for(feeds).profile(feeds, runs)

    def _engine_for(self, feeds: Mapping[str, Any]) -> Engine:
        engine = self._engine
        if engine is None:
            raise GraphweldError("the session is closed")
        if type(feeds) is not dict and not isinstance(feeds, Mapping):
            raise GraphweldError(f"run takes a dict from the names of inputs to arrays, not {type(feeds).__name__}")
        if not engine.defaults or not (given := engine.defaults.intersection(feeds)):
            return engine
        if given not in self._variants:
            self._variants[given] = self._rebuild(given)
        return self._variants[given]
