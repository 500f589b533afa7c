"""`graphweld explain`."""

import argparse
import dataclasses
import sys

from graphweld import GraphweldError
from graphweld.cli import loading, options
from graphweld.system.file_kinds import Kind
from graphweld.system.files import write_atomically


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser)
    options.add_feeds(parser)
    options.add_json(parser)
    parser.add_argument(
        "--html", nargs="?", const="explain.html", metavar="FILE", help="write a page (default: explain.html)"
    )
    length = parser.add_mutually_exclusive_group()
    length.add_argument("--top", type=options.positive, default=30, metavar="N", help="rows in each list (default: 30)")
    length.add_argument("--all", action="store_const", const=None, default=30, dest="top", help="list every row")
    parser.add_argument(
        "--runs", type=options.count, default=10, metavar="N", help="runs to time; 0 runs nothing (default: 10)"
    )
    parser.add_argument("--node", metavar="TEXT", help="tell only what became of the nodes whose names hold this")
    parser.add_argument("--advise", action="store_true", help="try the options that apply, and print what each gains")
    parser.add_argument(
        "--seconds", type=options.amount, default=90.0, metavar="S", help="the most that --advise takes (default: 90)"
    )
    options.add_session(parser)


def main(arguments: argparse.Namespace) -> None:
    from graphweld.cli.advising import advise
    from graphweld.graph.names import make_names_unique
    from graphweld.quantization.record import read_record
    from graphweld.report.difference import difference
    from graphweld.report.explain.gather import explain
    from graphweld.report.explain.page import as_html
    from graphweld.report.explain.records import QuantizedLayer
    from graphweld.report.explain.text import as_text, stories_as_text

    if arguments.advise and (not arguments.runs or arguments.node is not None):
        raise options.UsageError("--advise goes with neither --runs 0 nor --node")
    model = loading.load_model(arguments)
    make_names_unique(model.graph)  # before anything is pruned, so that each node has one name throughout
    feeds = loading.read_feeds(arguments, model) if arguments.runs else {}
    record = read_record(model)
    layers = [QuantizedLayer(it.node, it.precision, it.error, it.reason) for it in (record.layers if record else ())]
    settings = options.session_settings(arguments)
    if loading.is_compiled(arguments):
        settings["backend"] = []
    with loading.open_session(arguments, model) as session, loading.blaming_seeded_data(arguments, feeds):
        explanation = explain(arguments.model, model, session, settings, feeds, arguments.runs, layers)
        is_random = arguments.advise and difference(session.run(feeds), session.run(feeds)).relative > 0
    if arguments.advise:
        explanation.advice = advise(arguments, model, feeds, explanation, is_random)
    text = as_text(explanation, arguments.top)
    if arguments.node is not None:
        asked = arguments.node
        nodes = [node for node in explanation.nodes if any(asked in name for name in (node.name, *node.replaces))]
        if not nodes:
            raise GraphweldError(f"no node of {arguments.model} has {asked!r} in its name")
        text = stories_as_text(nodes)
    if arguments.html is not None:
        with write_atomically(arguments.html, Kind.REPORT) as file:
            file.write(as_html(explanation).encode())
        print(f"Wrote {arguments.html}", file=sys.stderr)
    options.show(arguments, dataclasses.asdict(explanation), text)
