"""Builds an explanation from the partitioner's decisions and a session's placement and profile."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from graphweld.graph.copying import copy_model
from graphweld.graph.groups import kind_of, operators_in, original_names
from graphweld.graph.opening import open_groups, open_static_regions
from graphweld.graph.queries import bodies_of
from graphweld.graph.shapes import infer_shapes
from graphweld.kernels.peak import measure_peak
from graphweld.partitioner import Decision
from graphweld.report.arithmetic import count_bytes, count_operations, with_shapes_of
from graphweld.report.explain.records import (
    Explanation,
    GraphNode,
    NearMiss,
    PropertyReport,
    QuantizedLayer,
    StepReport,
)
from graphweld.report.explain.verdict import judge
from graphweld.report.table import format_shape
from graphweld.runtime.interface import bind_defaults, select_outputs
from graphweld.runtime.placement import PlacedStep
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
    opened, decisions = _partition(model, settings)
    open_static_regions(opened)
    calls = filter(kind_of, _operators(opened.graph))
    subgraphs = {node.name: number for number, call in enumerate(calls) for node in operators_in(opened, call)}
    open_groups(opened)
    opened = with_shapes_of(opened, feeds)
    infer_shapes(opened)
    operators = list(_operators(opened.graph))
    placement = session.placement()
    step_named = {name: index for index, step in enumerate(placement) for name in step.nodes}
    step_of = {
        node: next((step_named[name] for name in _names(node) if name in step_named), None) for node in operators
    }
    members: dict[int | None, list[ir.Node]] = {}
    for node, index in step_of.items():
        members.setdefault(index, []).append(node)
    errors = {layer.node: layer.error for layer in quantization if layer.precision.startswith("int")}
    steps = [_describe(step, members.get(index, []), errors) for index, step in enumerate(placement)]

    total = peak = None
    if runs:
        total = _time_steps(steps, model, session, feeds, runs)
        peak = measure_peak(session.threads) if any(step.flops for step in steps) else None
    for step in steps:
        step.verdict = judge(step, peak)

    misses = [NearMiss(d.property, list(d.nodes), d.reason or "") for d in decisions if d.nodes and not d.taken]
    return Explanation(
        version=1,
        model=title,
        shapes={name: list(np.shape(array)) for name, array in feeds.items()},
        threads=session.threads,
        time_ms=total,
        peak_gflops=peak,
        properties=_tally(decisions, steps),
        steps=steps,
        near_misses=misses,
        quantization=list(quantization),
        graph=_draw(opened.graph, step_of, subgraphs),
    )


def _time_steps(
    steps: Sequence[StepReport], model: ir.Model, session: Session, feeds: Mapping[str, np.ndarray], runs: int
) -> float:
    """Fill in each step's time, and return their sum in milliseconds."""
    # The placement is that of the defaults, so an optional input must keep its default here too.
    optional = {port.name for port in session.inputs if port.optional and port.name in model.graph.initializers}
    seconds = session._profile({name: feeds[name] for name in feeds.keys() - optional}, runs)
    total = sum(seconds) * 1e3
    for step, spent in zip(steps, seconds, strict=True):
        step.time_ms, step.share = spent * 1e3, spent * 1e3 / total if total else 0.0
        step.gflops = step.flops / spent / 1e9 if step.flops and spent > 0 else None
    return total


def _partition(model: ir.Model, settings: Mapping[str, Any]) -> tuple[ir.Model, list[Decision]]:
    """Partition as `compile` does."""
    model = copy_model(model)
    if settings.get("outputs"):
        select_outputs(model, settings["outputs"])
    bind_defaults(model, ())
    decisions = optimize_in_place(model, settings["backend"], False, settings["disable"], settings["options"])
    return model, decisions


def _operators(graph: ir.Graph) -> Iterator[ir.Node]:
    """Every node after those it reads, so a control-flow node comes after its bodies."""
    for node in graph:
        for body in bodies_of(node):
            yield from _operators(body)
        yield node


def _names(node: ir.Node) -> list[str]:
    return [node.name or "", *original_names(node)]


def _describe(step: PlacedStep, members: Sequence[ir.Node], errors: Mapping[str, float | None]) -> StepReport:
    known = [error for name in step.nodes if (error := errors.get(name)) is not None and math.isfinite(error)]
    return StepReport(
        nodes=list(step.nodes),
        operators=[node.op_type for node in members],
        property=step.property,
        kernel=step.kernel,
        tier=step.tier,
        reason=step.reason,
        flops=sum(map(count_operations, members)),
        bytes=count_bytes(members),
        quantization_error=max(known, default=None),
    )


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


def _draw(
    graph: ir.Graph, step_of: Mapping[ir.Node, int | None], subgraphs: Mapping[str | None, int]
) -> list[GraphNode]:
    drawn = [GraphNode(value.name or "", "input", _shape(value), []) for value in graph.inputs]
    position = {value: index for index, value in enumerate(graph.inputs)}

    def sources(values: Sequence[ir.Value | None]) -> list[int]:
        return list(dict.fromkeys(position[value] for value in values if value is not None and value in position))

    for node, step in step_of.items():
        reads = sources([*node.inputs, *(value for body in bodies_of(node) for value in body.outputs)])
        position.update(dict.fromkeys(node.outputs, len(drawn)))
        name, *merged = dict.fromkeys(original_names(node) or _names(node))
        shape = _shape(next(iter(node.outputs), None))
        drawn.append(GraphNode(name, node.op_type, shape, reads, step, subgraphs.get(node.name), merged))
    return drawn + [GraphNode(value.name or "", "output", _shape(value), sources([value])) for value in graph.outputs]


def _shape(value: ir.Value | None) -> str:
    if value is None or value.shape is None:
        return ""
    return format_shape([size if isinstance(size, int) else "?" for size in value.shape])
