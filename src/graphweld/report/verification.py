"""Compares an optimized model with the unfused one, and finds who is to blame for a difference."""

import bisect
import functools
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from graphweld import kernels
from graphweld.backends.cpu_quantize import backend_for
from graphweld.errors import GraphweldError
from graphweld.graph.copying import copy_model
from graphweld.graph.groups import operators_in, original_names
from graphweld.graph.opening import open_static_regions
from graphweld.partitioner import Decision
from graphweld.partitioner.options import Options
from graphweld.partitioner.registry import Stage, disabled_names, name_of, resolve
from graphweld.report.difference import difference
from graphweld.report.rounding import Magnifier, StepCheck, exposing, results_of
from graphweld.runtime.compiler import compile
from graphweld.runtime.interface import bind_defaults
from graphweld.runtime.placement import PlacedStep
from graphweld.runtime.recipe import optimize_in_place


@dataclass(frozen=True)
class Culprit:
    """`property` is None if the graph is right and a choice of kernel is not. `value` is the first that differs."""

    property: str | None
    nodes: tuple[str, ...]
    kernel: str | None
    value: str | None
    difference: float


@dataclass(frozen=True)
class Magnification:
    """On the same inputs no step is off by more than `largest_step_error`, unless it magnifies rounding itself."""

    largest_step_error: float
    magnifiers: list[Magnifier]


class Verifier:
    """The yardstick is the model with no property and no optional kernel, in f32."""

    def __init__(
        self,
        model: ir.Model,
        feeds: Mapping[str, Any],
        settings: Mapping[str, Any],
        tolerance: float,
        step_tolerance: float,
    ):
        self._model, self._feeds, self._tolerance, self._step_tolerance = model, feeds, tolerance, step_tolerance
        self._settings = dict(settings)
        self._plain: dict[str, Any] = {name: settings[name] for name in ("threads", "outputs")}
        self._plain |= {"backend": [], "disable": kernels.SWITCHES}
        self.expected = self._run(model, self._plain)[0]
        self._inner: dict[str, Any] = {}

    def is_random(self) -> bool:
        return self._differs(self._run(self._model, self._plain)[0])

    def find_cause(self, outputs: Collection[str]) -> Culprit | Magnification | None:
        """Why these outputs differ. Bisect for the first property at fault, and look for the first value it changes."""
        stages = resolve(backend_for(self._model, self._settings["backend"]))
        disabled = disabled_names(stages, self._settings["disable"], kernels.SWITCHES)
        stages = [stage for stage in stages if name_of(stage) not in disabled]
        # The first few properties cannot be expected to read every option.
        options = Options(self._settings.get("options"))
        options.count_as_read()
        settings = self._settings | {"options": options, "disable": tuple(sorted(disabled & set(kernels.SWITCHES)))}

        unpartitioned: dict[str, Any] = settings | {"backend": [], "outputs": None}

        @functools.cache
        def wrong_after(count: int) -> tuple[str, float] | None:
            check = whole if count == len(stages) else self._check_steps(stages[:count], unpartitioned)
            name = check and check.first_wrong(self._step_tolerance)
            return (name, check.gaps[name]) if check and name else None

        whole = self._check_steps(stages, unpartitioned)
        if whole is not None and wrong_after(len(stages)) is None:
            sound = [gap for gap in whole.gaps.values() if gap <= self._step_tolerance]
            return Magnification(max(sound, default=0.0), whole.magnifiers(outputs, self._tolerance))

        def is_faulty_after(count: int) -> bool:
            # If the model magnifies rounding as well, innocent properties change the outputs too.
            differs = self._differs(self._run(self._model, settings | {"backend": stages[:count]})[0])
            return differs and (whole is None or wrong_after(count) is not None)

        count = bisect.bisect_left(range(len(stages) + 1), True, key=is_faulty_after)
        if count > len(stages):
            return None
        before, _ = self._partition(stages[: max(count - 1, 0)])
        after, decisions = self._partition(stages[:count])
        guilty = name_of(stages[count - 1]) if count else None
        if whole is not None and (wrong := wrong_after(count)) is not None:
            return _blame(guilty, after, *wrong, self._run(after, unpartitioned)[1])
        trusted = unpartitioned if count else self._plain | {"outputs": None}
        found = self._first_change(before, trusted, after, unpartitioned, guilty)
        if found is not None:
            return found
        # Looking at the inner values hid the fault, so name the first thing that the property did.
        taken = (decision.nodes for decision in decisions if decision.taken and decision.property == guilty)
        return Culprit(guilty, next(taken, ()), None, None, math.nan)

    def _check_steps(self, stages: Sequence[Stage], settings: Mapping[str, Any]) -> StepCheck | None:
        """None if the steps cannot be judged apart, or if showing their results hides the difference."""

        def run_unfused(model: ir.Model, given: Mapping[str, Any]) -> dict[str, Any]:
            return self._run(model, self._plain | {"outputs": None}, given)[0]

        optimized, _ = self._partition(stages)
        try:
            self._inner = self._inner or run_unfused(exposing(self._model, results_of(self._model)), {})
            actual, _ = self._run(exposing(optimized, self._inner), settings)
            final = {name: value for name, value in self.expected.items() if name in actual}
            if difference(actual, final).relative <= self._tolerance:
                return None
            check = StepCheck(self._model, run_unfused, self._feeds, self._inner, actual)
        except GraphweldError:
            return None
        unjudged = {name: value for name, value in final.items() if name not in check.gaps}
        is_unexplained = difference(actual, unjudged).relative > self._tolerance
        return None if is_unexplained and check.first_wrong(self._step_tolerance) is None else check

    def _partition(self, stages: Sequence[Stage]) -> tuple[ir.Model, list[Decision]]:
        model = copy_model(self._model)
        bind_defaults(model, self._feeds)
        decisions = optimize_in_place(model, stages, False, (), self._settings.get("options"))
        open_static_regions(model)
        return model, decisions

    def _first_change(
        self,
        before: ir.Model,
        before_settings: Mapping[str, Any],
        after: ir.Model,
        after_settings: Mapping[str, Any],
        guilty: str | None,
    ) -> Culprit | None:
        final = {value.name for value in after.graph.outputs}
        shared = results_of(before).keys() & results_of(after).keys()
        before, after = exposing(before, shared), exposing(after, shared)
        try:
            expected, _ = self._run(before, before_settings)
            actual, steps = self._run(after, after_settings)
        except GraphweldError:
            return None
        for value in after.graph.outputs:
            name = str(value.name)
            gap = difference(actual, {name: expected[name]}).relative
            # A rewrite may rightly give an inner value another shape.
            reshaped = getattr(actual[name], "shape", None) != getattr(expected[name], "shape", None)
            if gap > self._tolerance and (name in final or not reshaped):
                return _blame(guilty, after, name, gap, steps)
        return None

    def _run(
        self, model: ir.Model, settings: Mapping[str, Any], given: Mapping[str, Any] | None = None
    ) -> tuple[dict[str, Any], list[PlacedStep]]:
        with compile(model, **settings) as session:
            return session.run({**self._feeds, **(given or {})}), session.placement()

    def _differs(self, outputs: Mapping[str, Any]) -> bool:
        return difference(outputs, self.expected).relative > self._tolerance


def _blame(guilty: str | None, model: ir.Model, value: str, gap: float, steps: Sequence[PlacedStep]) -> Culprit:
    node = results_of(model)[value].producer()
    assert node is not None
    nodes = tuple(name for inner in operators_in(model, node) for name in original_names(inner))
    kernel = next((step.kernel for step in steps if not set(nodes).isdisjoint(step.nodes)), None)
    return Culprit(guilty, nodes, kernel, value, gap)
