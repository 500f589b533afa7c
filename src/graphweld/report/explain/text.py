"""An explanation for the terminal."""

import re

from graphweld.report.explain.records import Advice, Explanation, NearMiss, NodeReport, QuantizedLayer, StepReport
from graphweld.report.table import format_names, format_shapes, format_table, format_time, printable

_FEW_MISSES = 10


def as_text(explanation: Explanation, top: int | None) -> str:
    """`top` is the most rows in each list, or None for all."""
    sections = [
        _heading(explanation),
        _advice(explanation.advice),
        _steps(explanation, top),
        _properties(explanation),
        _near_misses(explanation, top),
        _quantization(explanation, top),
    ]
    return "\n\n".join(filter(None, sections))


def _heading(explanation: Explanation) -> str:
    facts = filter(None, [format_shapes(explanation.shapes), f"threads: {explanation.threads}"])
    limits = [f"{name} {peak:.0f} {'GFLOP' if 'f' in name else 'GOP'}/s" for name, peak in explanation.peaks.items()]
    limits += [f"memory {explanation.memory_gb_per_s:.0f} GB/s"] if explanation.memory_gb_per_s else []
    rows = [*explanation.summary, *([("Machine", ", ".join(limits))] if limits else [])]
    rows += [("Warning", warning) for warning in explanation.warnings]
    if explanation.advice is None and explanation.time_ms is not None:
        rows.append(("Next", "--advise tries the options that apply, and --node NAME tells what became of a node"))
    lines = [f"{explanation.model}: {', '.join(facts)}", *(f"  {title:<8} {text}" for title, text in rows)]
    return "\n".join(map(printable, lines))


def _advice(tried: list[Advice] | None) -> str:
    if tried is None:
        return ""
    lines = ["Advice" if any(item.outcome == "faster" for item in tried) else "Advice: no option made it faster."]
    for item in tried:
        if item.outcome == "faster":
            lines += [f"  {item.command}", f"      {item.title}: {_measured(item)}"]
        else:
            lines.append(f"  {item.outcome}: {item.title}: {_measured(item)}")
    return "\n".join(map(printable, lines))


def _measured(item: Advice) -> str:
    if item.gain is None or item.gain_quartiles is None or item.time_ms is None:
        return item.note
    low, high = item.gain_quartiles
    error = ""
    if item.relative_error is not None and item.cosine_error is not None:
        error = f"error {item.relative_error:.1e} of the largest output, 1 - cosine {item.cosine_error:.1e}"
    speed = f"{item.gain:.2f}x (quartiles {low:.2f} to {high:.2f}), {format_time(item.time_ms)} ms"
    return "; ".join(filter(None, [speed, "the same outputs" if item.relative_error == 0 else error, item.note]))


def stories_as_text(nodes: list[NodeReport]) -> str:
    lines = [line for node in nodes for line in (f"{node.name} ({node.operator})", f"    {node.story}")]
    return "\n".join(map(printable, lines))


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
    header = ["ms", "spread", "share", "step", "shapes", "property", "kernel", "tier", "why"]
    table = format_table(header, list(map(_step_row, shown)), ">>><<<<<<")
    if not rest:
        return table
    share = "" if explanation.time_ms is None else f", with {sum(step.share or 0 for step in rest):.1%} of the time"
    return f"{table}\n... and {len(rest)} more steps{share}. --all lists them."


def _step_row(step: StepReport) -> list[str]:
    time = "" if step.time_ms is None else f"{step.time_ms:.3f}"
    spread = (
        f"{(step.quartiles_ms[1] - step.quartiles_ms[0]) / step.time_ms:.0%}"
        if step.quartiles_ms and step.time_ms
        else ""
    )
    nodes = _brief(list(dict.fromkeys([step.name, *step.nodes])))
    return [
        time,
        spread,
        _percent(step.share),
        nodes,
        step.shapes,
        step.property or "-",
        step.kernel,
        step.tier,
        step.verdict,
    ]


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
    def share(layer: QuantizedLayer) -> str:
        return "" if layer.step is None else _percent(explanation.steps[layer.step].share)

    layers = sorted(explanation.quantization, key=lambda layer: -(layer.error or 0))
    rows = [
        [layer.node, layer.precision, "" if layer.error is None else f"{layer.error:.2e}", share(layer), layer.reason]
        for layer in layers[:top]
    ]
    header = ["layer", "precision", "quantization error", "its step's share", ""]
    return format_table(header, rows, "<<>><") if rows else ""


def _percent(share: float | None) -> str:
    return "" if share is None else f"{share:.1%}"
