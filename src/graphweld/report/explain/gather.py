"""Builds an explanation from the partitioner's decisions and a session's placement and profile."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from graphweld.graph.copying import copy_model
from graphweld.graph.lineage import Lineage, credited_to, following
from graphweld.partitioner import Decision
from graphweld.report.explain.records import (
    Explanation,
    NearMiss,
    PropertyReport,
    QuantizedLayer,
    StepReport,
)
from graphweld.report.explain.rewritten import Rewritten
from graphweld.report.explain.run_shapes import annotate_as_run
from graphweld.report.explain.stories import UserNames, tell_stories
from graphweld.report.explain.summary import noise_warnings, summarize
from graphweld.report.explain.verdict import Limits, judge
from graphweld.runtime.interface import bind_defaults, select_outputs
from graphweld.runtime.profile import Profile
from graphweld.runtime.recipe import optimize_in_place
from graphweld.runtime.session import Session


def explain(
    title: str,
    model: ir.Model,
    session: Session,
    settings: Mapping[str, Any],
    feeds: Mapping[str, np.ndarray],
    runs: int,
    quantization: Sequence[QuantizedLayer] = (),
) -> Explanation:
    """`session` is `model` compiled with `settings`. With no `runs`, nothing is timed."""
    report = Explanation(1, title, {name: list(np.shape(array)) for name, array in feeds.items()}, session.threads)
    # The placement is that of the defaults, so an optional input must keep its default here too.
    optional = {port.name for port in session.inputs if port.optional and port.name in model.graph.initializers}
    profile = session._profile({name: feeds[name] for name in feeds.keys() - optional}, runs) if runs else None
    lineage, decisions = _partition(model, settings)
    if profile is not None:
        annotate_as_run(lineage.model, profile)
    rewritten, names = Rewritten(lineage), UserNames(lineage)

    placement = session._steps() if profile is None else profile.steps
    members = [rewritten.members_of(step) for step in placement]
    steps_of: dict[str | None, list[int]] = {}
    for position, (step, nodes) in enumerate(zip(placement, members, strict=True)):
        report.steps.append(rewritten.describe(step, nodes, names))
        for node in nodes:
            steps_of.setdefault(node.name, []).append(position)
    limits = Limits(session.threads)
    if profile is not None:
        _add_times(report, profile)
    for described in report.steps:
        judge(described, limits)
    report.peaks, report.peak_gflops, report.memory_gb_per_s = limits.peaks, limits.peaks.get("f32"), limits.bandwidth

    decisions = [dataclasses.replace(item, nodes=tuple(names.of_all(item.nodes))) for item in decisions]
    report.properties = _tally(decisions, report.steps)
    report.near_misses = [
        NearMiss(item.property, list(item.nodes), names.in_sentence(item.reason or ""))
        for item in decisions
        if item.nodes and not item.taken
    ]
    report.graph, drawn_at = rewritten.draw(steps_of)
    report.nodes = tell_stories(lineage, report.steps, steps_of, drawn_at, report.near_misses)
    _add_errors(report, quantization)
    report.summary = summarize(report)
    report.warnings = [] if profile is None else noise_warnings(profile.seconds.sum(axis=1), report.steps)
    if placement != session._steps():
        report.warnings.append("these inputs break the shapes that the file declares, so some stories may be off")
    return report


def _partition(model: ir.Model, settings: Mapping[str, Any]) -> tuple[Lineage, list[Decision]]:
    """Partition a copy as `compile` does."""
    model = copy_model(model)
    with following(model) as lineage:
        if settings.get("outputs"):
            with credited_to("--outputs", model):
                select_outputs(model, settings["outputs"])
        bind_defaults(model, ())
        decisions = optimize_in_place(model, settings["backend"], False, settings["disable"], settings["options"])
    return lineage, decisions


def _add_times(report: Explanation, profile: Profile) -> None:
    low, middle, high = np.percentile(profile.seconds * 1e3, [25, 50, 75], axis=0).tolist()
    first, report.time_ms, third = np.percentile(profile.seconds.sum(axis=1) * 1e3, [25, 50, 75]).tolist()
    report.quartiles_ms = [first, third]
    for at, step in enumerate(report.steps):
        step.calls = int(profile.calls[at])
        step.flops, step.bytes = step.flops * step.calls, step.bytes * step.calls
        step.time_ms, step.quartiles_ms = middle[at], [low[at], high[at]]
        step.share = middle[at] / (sum(middle) or 1)
        step.gflops = step.flops / middle[at] / 1e6 if step.flops and middle[at] > 0 else None


def _add_errors(report: Explanation, layers: Sequence[QuantizedLayer]) -> None:
    """Tie each quantized layer to its step, so that cost can be set against error."""
    running = [node for node in report.nodes if node.steps]
    step_of = {name: node.steps[0] for node in reversed(running) for name in node.replaces}
    step_of |= {node.name: node.steps[0] for node in running}
    for layer in layers:
        error = layer.error if layer.error is not None and math.isfinite(layer.error) else None
        report.quantization.append(dataclasses.replace(layer, error=error, step=step_of.get(layer.node)))
        if layer.node in step_of and error is not None and layer.precision != "f32":
            step = report.steps[step_of[layer.node]]
            step.quantization_error = max(error, step.quantization_error or 0)


def _tally(decisions: Sequence[Decision], steps: Sequence[StepReport]) -> list[PropertyReport]:
    reports: dict[str, PropertyReport] = {}
    for decision in decisions:
        report = reports.setdefault(decision.property, PropertyReport(decision.property))
        if not decision.nodes:
            report.note = decision.reason or "changed the graph"
        elif decision.taken:
            report.taken.append(list(decision.nodes))
        else:
            report.near_misses += 1
    for step in steps:
        if step.property is not None:
            report = reports.setdefault(step.property, PropertyReport(step.property, note="already in the model"))
            if step.share is not None:
                report.share = (report.share or 0) + step.share
    return list(reports.values())
