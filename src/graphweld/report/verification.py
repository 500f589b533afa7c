"""Compares an optimized model with the unfused one, and finds who is to blame for a difference."""

import bisect
import math
from collections.abc import Mapping, Sequence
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


class Verifier:
    """The yardstick is the model with no property and no optional kernel, in f32."""

    def __init__(self, model: ir.Model, feeds: Mapping[str, Any], settings: Mapping[str, Any], tolerance: float):
        self._model, self._feeds, self._tolerance = model, feeds, tolerance
        self._settings = dict(settings)
        self._plain: dict[str, Any] = {name: settings[name] for name in ("threads", "outputs")}
        self._plain |= {"backend": [], "disable": kernels.SWITCHES}
        self.expected = self._run(model, self._plain)[0]

    def is_random(self) -> bool:
        return self._differs(self._run(self._model, self._plain)[0])

    def find_culprit(self) -> Culprit | None:
        """Bisect for the first property that changes the outputs, and then look for the first value that it changes."""
        stages = resolve(backend_for(self._model, self._settings["backend"]))
        disabled = disabled_names(stages, self._settings["disable"], kernels.SWITCHES)
        stages = [stage for stage in stages if name_of(stage) not in disabled]
        # The first few properties cannot be expected to read every option.
        options = Options(self._settings.get("options"))
        options.count_as_read()
        settings = self._settings | {"options": options, "disable": tuple(sorted(disabled & set(kernels.SWITCHES)))}

        def differs_after(count: int) -> bool:
            return self._differs(self._run(self._model, settings | {"backend": stages[:count]})[0])

        count = bisect.bisect_left(range(len(stages) + 1), True, key=differs_after)
        if count > len(stages):
            return None
        unpartitioned: dict[str, Any] = settings | {"backend": [], "outputs": None}
        before, _ = self._partition(stages[: max(count - 1, 0)])
        after, decisions = self._partition(stages[:count])
        guilty = name_of(stages[count - 1]) if count else None
        trusted = unpartitioned if count else self._plain | {"outputs": None}
        found = self._first_change(before, trusted, after, unpartitioned, guilty)
        if found is not None:
            return found
        # Looking at the inner values hid the fault, so name the first thing that the property did.
        taken = (decision.nodes for decision in decisions if decision.taken and decision.property == guilty)
        return Culprit(guilty, next(taken, ()), None, None, math.nan)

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
        shared = _results(before).keys() & _results(after).keys()
        for model in (before, after):
            model.graph.outputs[:] = [value for name, value in _results(model).items() if name in shared]
        try:
            expected, _ = self._run(before, before_settings)
            actual, steps = self._run(after, after_settings)
        except GraphweldError:
            return None
        for value in after.graph.outputs:
            name, node = str(value.name), value.producer()
            gap = difference(actual, {name: expected[name]}).relative
            # A rewrite may rightly give an inner value another shape.
            reshaped = getattr(actual[name], "shape", None) != getattr(expected[name], "shape", None)
            if node is not None and gap > self._tolerance and (name in final or not reshaped):
                nodes = tuple(name for inner in operators_in(after, node) for name in original_names(inner))
                kernel = next((step.kernel for step in steps if not set(nodes).isdisjoint(step.nodes)), None)
                return Culprit(guilty, nodes, kernel, name, gap)
        return None

    def _run(self, model: ir.Model, settings: Mapping[str, Any]) -> tuple[dict[str, Any], list[PlacedStep]]:
        with compile(model, **settings) as session:
            return session.run(self._feeds), session.placement()

    def _differs(self, outputs: Mapping[str, Any]) -> bool:
        return difference(outputs, self.expected).relative > self._tolerance


def _results(model: ir.Model) -> dict[str, ir.Value]:
    """What the nodes of the main graph compute, in order."""
    values = (value for node in model.graph for value in node.outputs)
    return {value.name: value for value in values if value.name and (value.uses() or value.is_graph_output())}
