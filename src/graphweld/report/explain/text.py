"""An explanation for the terminal."""

import re

from graphweld.report.explain.records import Explanation, NearMiss, StepReport
from graphweld.report.table import format_names, format_shape, format_table, printable

_FEW_MISSES = 10


def as_text(explanation: Explanation, top: int | None) -> str:
    """`top` is the most rows in each list, or None for all."""
    sections = [
        _heading(explanation),
        _properties(explanation),
        _steps(explanation, top),
        _near_misses(explanation, top),
        _quantization(explanation, top),
    ]
    return "\n\n".join(filter(None, sections))


def _heading(explanation: Explanation) -> str:
    facts = [f"{name}={format_shape(shape)}" for name, shape in explanation.shapes.items()]
    facts += [f"threads: {explanation.threads}", f"steps: {len(explanation.steps)}"]
    if explanation.time_ms is not None:
        facts.append(f"time in steps: {explanation.time_ms:.3f} ms")
    if explanation.peak_gflops is not None:
        facts.append(f"machine peak: {explanation.peak_gflops:.0f} GFLOP/s")
    return printable(explanation.model) + "\n" + printable(", ".join(facts))


def _properties(explanation: Explanation) -> str:
    rows = [
        [
            report.name,
            len(report.taken),
            sum(map(len, report.taken)),
            report.near_misses,
            _percent(report.share),
            _brief(report.taken[0]) if report.taken else report.note,
        ]
        for report in explanation.properties
        if report.note != "no change"
    ]
    header = ["property", "matches", "nodes", "near misses", "time", "first match"]
    return format_table(header, rows, "<>>>><") if rows else "No property matched."


def _steps(explanation: Explanation, top: int | None) -> str:
    steps = sorted(explanation.steps, key=lambda step: -(step.time_ms or 0))
    shown, rest = steps[:top], steps[len(steps[:top]) :]
    # A fallback is worth knowing about even if it is quick on this input.
    shown += [step for step in rest if step.tier == "reference"]
    rest = [step for step in rest if step.tier != "reference"]
    header = ["ms", "share", "property", "kernel", "tier", "nodes", "why"]
    table = format_table(header, list(map(_step_row, shown)), ">><<<<<")
    if not rest:
        return table
    share = "" if explanation.time_ms is None else f", with {sum(step.share or 0 for step in rest):.1%} of the time"
    return f"{table}\n... and {len(rest)} more steps{share}. --all lists them."


def _step_row(step: StepReport) -> list[str]:
    time = "" if step.time_ms is None else f"{step.time_ms:.3f}"
    return [time, _percent(step.share), step.property or "-", step.kernel, step.tier, _brief(step.nodes), step.verdict]


def _near_misses(explanation: Explanation, top: int | None) -> str:
    # A deep model has the same near miss in every layer, under names that differ only in their numbers.
    condense = top is not None and len(explanation.near_misses) > _FEW_MISSES
    alike: dict[object, list[NearMiss]] = {}
    for position, miss in enumerate(explanation.near_misses):
        key = (miss.property, re.sub(r"\d+", "", miss.reason)) if condense else position
        alike.setdefault(key, []).append(miss)
    lines = []
    for first, *others in list(alike.values())[:top]:
        more = f", and {len(others)} more like it" if others else ""
        lines += [f"  not fused: {first.reason}", f"      by {first.property}, at {_brief(first.nodes)}{more}"]
    if top is not None and len(alike) > top:
        lines.append(f"  ... and {len(alike) - top} other kinds. --all lists them.")
    return "\n".join(["Near misses", *map(printable, lines)]) if lines else ""


def _brief(names: list[str]) -> str:
    return format_names(names, 4 if sum(map(len, names[:4])) < 60 else 1)


def _quantization(explanation: Explanation, top: int | None) -> str:
    layers = sorted(explanation.quantization, key=lambda layer: -(layer.error or 0))
    rows = [
        [layer.node, layer.precision, "" if layer.error is None else f"{layer.error:.2e}", layer.reason]
        for layer in layers[:top]
    ]
    return format_table(["layer", "precision", "quantization error", ""], rows, "<<><") if rows else ""


def _percent(share: float | None) -> str:
    return "" if share is None else f"{share:.1%}"
