"""A Program with its kernels built."""

import copy
import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from graphweld.errors import GraphweldError, warn
from graphweld.kernels.nodes import Node
from graphweld.kernels.store import Store
from graphweld.runtime.denormals import flushing_nodes
from graphweld.runtime.executor import Executor
from graphweld.runtime.feeds import FeedChecker, convert_feed
from graphweld.runtime.host import Plugin
from graphweld.runtime.placement import PlacedStep
from graphweld.runtime.profile import Profile
from graphweld.runtime.program import Port, Program
from graphweld.runtime.regions.caches import Cache, as_array
from graphweld.runtime.shared_axes import SharedAxes


class Engine:
    """Runs a model for one choice of optional inputs. `defaults` names those that were compiled in."""

    def __init__(self, program: Program, store: Store, plugins: Mapping[Node, Plugin]) -> None:
        self.program, self.store, self.plugins = program, store, plugins
        with store.compiling_in_background():
            store.flushing = flushing_nodes(program.graph, store)
            self.executor = Executor(program.graph, store, plugins)
        ports = {port.name: port for port in program.inputs}
        fed = [ports.pop(value.name) for value in program.graph.inputs]
        self.defaults = frozenset(ports)
        self._fed, self._ignored = fed, (*ports, *program.unused)
        self._checkers_beside_state: dict[frozenset[str], tuple[FeedChecker, list[str]]] = {}
        self._axes = SharedAxes(fed, program.branch_inputs)
        self._axes_beside_pruned: dict[tuple[str, ...], tuple[SharedAxes, list[Port]]] = {}
        self._checker = FeedChecker(fed, self._ignored, self._axes)
        self._names = [port.name for port in program.outputs]
        self._borrowed = [index for index, fresh in enumerate(self.executor.fresh) if not fresh]

    def run(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        arrays = self._checker.arrays(feeds)
        if self.program.pruned_axes:
            self._check_pruned(feeds, arrays)
        if self.executor.uses_host:
            with np.errstate(all="ignore"):  # infinities and NaNs are answers like any other
                results = self.executor.run(arrays)
        else:
            results = self.executor.run(arrays)
        for index in self._borrowed:
            results[index] = _owned(self._names[index], results[index])
        return dict(zip(self._names, results))  # noqa: B905 (a keyword makes zip slower)

    def advance(self, feeds: Mapping[str, Any], state: Mapping[str, Any], kept: frozenset[str]) -> dict[str, Any]:
        """Like `run`, for a stream. Its state needs no conversion, and the outputs that it keeps may be caches."""
        key = frozenset(state)
        if key not in self._checkers_beside_state:
            ports = [port for port in self._fed if port.name not in key]
            self._checkers_beside_state[key] = FeedChecker(ports, self._ignored), [port.name for port in ports]
        checker, names = self._checkers_beside_state[key]
        given = {**state, **dict(zip(names, checker.arrays(feeds), strict=True))}
        arrays = [given[port.name] for port in self._fed]
        self._axes.check(arrays)
        if self.program.pruned_axes:
            self._check_pruned(feeds, arrays)
        with np.errstate(all="ignore"):
            results = self.executor.run(arrays)
        outputs = dict(zip(self._names, results, strict=True))
        for name in outputs.keys() - kept:
            if type(outputs[name]) is Cache:
                outputs[name] = _owned(name, outputs[name])
        for index in self._borrowed:
            name, result = self._names[index], results[index]
            if type(result) is not Cache and (name not in kept or all(result is not held for held in state.values())):
                outputs[name] = _owned(name, result)
        return outputs

    def _check_pruned(self, feeds: Mapping[str, Any], arrays: list[Any]) -> None:
        names = tuple(name for name in self.program.pruned_axes if feeds.get(name) is not None)
        if not names:
            return
        if names not in self._axes_beside_pruned:
            ports = [Port(name, None, tuple(self.program.pruned_axes[name])) for name in names]
            self._axes_beside_pruned[names] = SharedAxes([*self._fed, *ports], self.program.branch_inputs), ports
        axes, ports = self._axes_beside_pruned[names]
        axes.check([*arrays, *(convert_feed(port, feeds[port.name]) for port in ports)])

    def profile(self, feeds: Mapping[str, Any], runs: int) -> Profile:
        arrays = self._checker.arrays(feeds)
        tallies = np.zeros((1 + max(runs, 1), len(self.executor.steps), 2))
        profile = Profile(self.executor.steps, tallies[1:, :, 0], tallies[0, :, 1])
        with np.errstate(all="ignore"):
            self.executor.profile(arrays, tallies[0], profile.see)  # builds the plans
            for tally in tallies[1:]:
                self.executor.profile(arrays, tally)
        return profile

    def placement(self) -> list[PlacedStep]:
        def origins(step: PlacedStep) -> tuple[str, ...]:
            return tuple(dict.fromkeys(name for node in step.nodes for name in self.program.origins.get(node, [node])))

        return [dataclasses.replace(step, nodes=origins(step)) for step in self.executor.steps]

    def warn_of_reference_tier(self) -> None:
        steps = [step for step in self.executor.steps if step.tier == "reference"]
        if steps:
            kernels = ", ".join(sorted({step.kernel for step in steps}))
            others = f" and {len(steps) - 1} more" if len(steps) > 1 else ""
            message = f"ONNX's slow reference evaluator runs {kernels}: node {steps[0].nodes[0]!r}{others}"
            warn(message)


def _owned(name: str, result: Any) -> Any:
    try:
        return _copy(result)
    except MemoryError as error:
        raise GraphweldError(f"output {name!r}: out of memory. {error}") from error


def _copy(result: Any) -> Any:
    if isinstance(result, np.ndarray | Cache):
        return np.array(as_array(result), order="C")
    return [_copy(item) for item in result] if isinstance(result, list) else copy.copy(result)
