"""`graphweld verify`."""

from __future__ import annotations

import argparse
import dataclasses
import math
from typing import TYPE_CHECKING, Any

from graphweld import GraphweldError
from graphweld.cli import loading, options
from graphweld.report.table import format_names, format_table, printable

if TYPE_CHECKING:
    from graphweld.report.verification import Culprit, Magnification

# Rounding differs between kernels. In int8 it can move a value by a whole step, and later layers carry that on.
_TOLERANCES = {"f32": 1e-4, "bf16": 5e-2, "int8": 1e-1}
_SHOWN_NODES = 8


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser)
    options.add_feeds(parser)
    parser.add_argument(
        "--tolerance",
        type=options.amount,
        metavar="T",
        help="relative to an output's largest value (default: 1e-4, or 0.05 in bf16, or 0.1 if quantized)",
    )
    options.add_session(parser)
    options.add_json(parser)


def main(arguments: argparse.Namespace) -> None:
    from graphweld.graph.names import make_names_unique
    from graphweld.graph.opening import open_groups
    from graphweld.report.difference import difference, finite_or_none
    from graphweld.report.verification import Culprit, Magnification, Verifier

    model = loading.load_model(arguments)
    lines = [f"The checksums of {arguments.model} are right."] if loading.is_compiled(arguments) else []
    feeds = loading.read_feeds(arguments, model)
    with loading.open_session(arguments, model) as session, loading.blaming_seeded_data(arguments, feeds):
        actual = session.run(feeds)
    open_groups(model)
    make_names_unique(model.graph)
    usual = _TOLERANCES[_precision(arguments, model)]
    tolerance = usual if arguments.tolerance is None else arguments.tolerance
    verifier = Verifier(model, feeds, options.session_settings(arguments), tolerance, min(tolerance, usual))
    gaps = {name: difference(actual, {name: value}) for name, value in verifier.expected.items()}
    wrong = [name for name, gap in gaps.items() if gap.relative > tolerance]
    if wrong and verifier.is_random():
        raise GraphweldError(f"{arguments.model} gives other outputs on every run, so it cannot be verified")
    cause = verifier.find_cause(wrong) if wrong else None
    culprit = cause if isinstance(cause, Culprit) else None
    rounding = cause if isinstance(cause, Magnification) else None

    rows = [
        [name, f"{gap.absolute:.1e}", f"{gap.relative:.1e}", "DIFFERS" if name in wrong else "ok"]
        for name, gap in gaps.items()
    ]
    lines.append(format_table(["output", "largest difference", "relative", ""], rows, "<>><"))
    if wrong:
        lines.append(_excuse(rounding) if rounding else _blame(culprit))
    else:
        lines.append(f"OK: the optimized and unfused models agree within {tolerance:g}.")
    data = {
        "version": 1,
        "ok": not wrong,
        "tolerance": tolerance,
        "outputs": {
            name: {"absolute": finite_or_none(gap.absolute), "relative": finite_or_none(gap.relative)}
            for name, gap in gaps.items()
        },
        "culprit": culprit and dataclasses.asdict(culprit) | {"difference": finite_or_none(culprit.difference)},
        "rounding": rounding
        and {
            "largest_step_error": rounding.largest_step_error,
            "magnifiers": [dataclasses.asdict(it) | {"after": finite_or_none(it.after)} for it in rounding.magnifiers],
        },
    }
    options.show(arguments, data, "\n".join(lines))
    if wrong:
        why = f", because of property {culprit.property}" if culprit and culprit.property else ""
        why = ", because the model magnifies rounding" if rounding else why
        raise GraphweldError(f"{arguments.model}: {', '.join(wrong)} differs from the unfused model's{why}")


def _precision(arguments: argparse.Namespace, model: Any) -> str:
    from graphweld.backends.cpu_quantize import is_quantized
    from graphweld.runtime.compiled import CompiledFile

    if is_quantized(model):
        return "int8"
    if loading.is_compiled(arguments) and arguments.precision == "f32":
        return CompiledFile(arguments.model).precision
    return str(arguments.precision)


def _excuse(rounding: Magnification) -> str:
    lines = [
        "No kernel is wrong: the model magnifies rounding.",
        f"On the same inputs the steps agree within {rounding.largest_step_error:.1e}, or as far as rounding allows.",
    ]
    for item in rounding.magnifiers:
        after = f"{item.after:.1e}" if math.isfinite(item.after) else "an infinite one"
        lines.append(f"  {item.node} ({item.operator}) turns a difference of {item.before:.1e} into {after}")
    return "\n".join(map(printable, lines))


def _blame(culprit: Culprit | None) -> str:
    if culprit is None:
        return "Partitioning the model afresh gives the right outputs, so the fault is in the groups that it came with."
    lines = []
    if culprit.nodes:
        kernel = f" (kernel {culprit.kernel})" if culprit.kernel else ""
        lines.append(f"First step that differs: {format_names(culprit.nodes, _SHOWN_NODES)}{kernel}")
    if culprit.value is not None:
        lines.append(f"Its result {culprit.value} is off by {culprit.difference:.1e}, relative to its largest value.")
    if culprit.property is None:
        lines.append("No property is at fault: the difference comes from the precision or the choice of kernel.")
    else:
        lines.append(f"Property: {culprit.property}. Switch it off with --disable {culprit.property}")
    return "\n".join(map(printable, lines))
