"""Backends by name: those that packages offer through entry points, and those that `register` adds."""

import os
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from importlib import metadata
from types import ModuleType
from typing import Any

import onnx_ir as ir

from graphweld.errors import GraphweldError
from graphweld.partitioner.properties import Property
from graphweld.partitioner.selectors import Selector

Stage = Property | Callable[[ir.Model], Any]
Backend = str | Stage | Sequence[str | Stage]

_ENTRY_POINTS = "graphweld.backends"
_DISABLE_VARIABLE = "GRAPHWELD_DISABLE"
# What MXNet's users call the CPU backend, in any case.
_ALIASES = {"onednn": "cpu", "mkldnn": "cpu", "onednn_quantize": "cpu_quantize", "mkldnn_quantize": "cpu_quantize"}

_registered: dict[str, list[Stage]] = {}
# Entry points that have called `register`, and would add their properties again.
_spent: set[str] = set()


@dataclass(frozen=True)
class Listing:
    """A backend's properties and passes in order, as (name, summary). `error` says why it could not be loaded."""

    name: str
    properties: tuple[tuple[str, str], ...]
    error: str | None = None


def register(name: str, *properties: Stage) -> None:
    """Append properties or whole-graph passes to the named backend, which is made if it is new."""
    if not isinstance(name, str) or not name:
        raise GraphweldError(f"register needs the backend's name first, not {name!r}")
    stages = [_checked(stage) for stage in properties]
    _registered.setdefault(_canonical(name), []).extend(stages)


def is_extended(name: str) -> bool:
    """Whether anyone else's properties are part of this backend."""
    offered = _entry_points(tuple(sys.path)).get(name, ())
    return name in _registered or not all(entry.value.startswith("graphweld.") for entry in offered)


def resolve(backend: Backend) -> list[Stage]:
    """The stages in the order in which they run."""
    return sorted(_flatten(backend), key=lambda stage: isinstance(stage, Property) and stage.runs_last)


def _flatten(backend: Backend) -> list[Stage]:
    if isinstance(backend, str):
        return _stages_of(backend)
    if isinstance(backend, Iterable) and not callable(backend):
        return [stage for item in backend for stage in _flatten(item)]
    return [_checked(backend)]


def list_backends() -> list[Listing]:
    listings = []
    for name in _backend_names():
        try:
            listings.append(Listing(name, tuple((name_of(stage), _summary(stage)) for stage in _stages_of(name))))
        except GraphweldError as error:
            listings.append(Listing(name, (), str(error)))
    return listings


def name_of(stage: Stage) -> str:
    return getattr(stage, "name", None) or getattr(stage, "__name__", None) or type(stage).__name__


def disabled_names(stages: list[Stage], disable: Iterable[str] | str | None, switches: Iterable[str] = ()) -> set[str]:
    """Return the names that the argument and the environment switch off."""
    known = list(dict.fromkeys((*map(name_of, stages), *switches)))
    given = _split(disable) if isinstance(disable, str) else list(disable or ())
    inherited = _split(os.environ.get(_DISABLE_VARIABLE, ""))
    for name in given:
        if name not in known:
            raise GraphweldError(f"cannot disable {name!r}: the known names are {', '.join(known) or 'none'}")
    if not set(inherited) <= set(known):
        # The variable holds for the whole process, so it may name a property of another backend.
        known += [name for listing in list_backends() for name, _ in listing.properties]
        for name in inherited:
            if name not in known:
                names = ", ".join(dict.fromkeys(known))
                raise GraphweldError(f"{_DISABLE_VARIABLE} cannot disable {name!r}: the known names are {names}")
    return {*given, *inherited}


def _split(names: str) -> list[str]:
    return [name.strip() for name in names.split(",") if name.strip()]


def _canonical(name: str) -> str:
    return _ALIASES.get(name.lower(), name)


def _backend_names() -> list[str]:
    _entry_points.cache_clear()
    return sorted({*_entry_points(tuple(sys.path)), *_registered})


@lru_cache(maxsize=1)
def _entry_points(search_path: tuple[str, ...]) -> dict[str, list[metadata.EntryPoint]]:
    """Scanning the installed packages takes tens of milliseconds, so it is done once for each `sys.path`."""
    found: dict[str, list[metadata.EntryPoint]] = {}
    for entry in sorted(metadata.entry_points(group=_ENTRY_POINTS), key=lambda entry: entry.value):
        found.setdefault(entry.name, []).append(entry)
    return found


def _stages_of(given_name: str) -> list[Stage]:
    name = _canonical(given_name)
    if name not in _registered and name not in _entry_points(tuple(sys.path)) and name not in _backend_names():
        raise GraphweldError(f"there is no backend {given_name!r}: the known ones are {', '.join(_backend_names())}")
    offered = [stage for entry in _entry_points(tuple(sys.path)).get(name, ()) for stage in _load(entry)]
    return offered + _registered.get(name, [])


def _load(entry: metadata.EntryPoint) -> list[Stage]:
    """An entry point names a property, a list of them, or a function that returns either or calls `register`."""
    if entry.value in _spent:
        return []
    try:
        offered = entry.load()
        if callable(offered) and not isinstance(offered, Property | ir.passes.PassBase):
            offered = offered()
        if offered is None:
            _spent.add(entry.value)
        if offered is None or isinstance(offered, ModuleType):
            return []
        return resolve(offered)
    except Exception as error:
        raise GraphweldError(f"backend {entry.name!r} could not be loaded from {entry.value}: {error}") from error


def _checked(stage: Any) -> Stage:
    if isinstance(stage, type):
        raise GraphweldError(f"a backend holds instances, so write {stage.__name__}() in place of {stage.__name__}")
    if isinstance(stage, Selector):
        raise GraphweldError(f"{type(stage).__name__} is a selector: return it from a Property's create_selector")
    if not isinstance(stage, Property) and not callable(stage):
        raise GraphweldError(f"a backend holds properties and whole-graph passes, not {stage!r}")
    if not isinstance(name_of(stage), str):
        raise GraphweldError(f"the name of {type(stage).__name__} must be a string, not {name_of(stage)!r}")
    return stage


def _summary(stage: Stage) -> str:
    return (stage.__doc__ or "").strip().partition("\n")[0]
