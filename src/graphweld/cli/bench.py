"""`graphweld bench`."""

import argparse
import tempfile

from graphweld.cli import loading, options

_PEERS = ("onnxruntime", "openvino")


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser)
    options.add_feeds(parser)
    parser.add_argument(
        "--against", type=_peers, action="extend", default=[], metavar="A,B", help=f"any of {', '.join(_PEERS)}"
    )
    length = parser.add_mutually_exclusive_group()
    length.add_argument("--seconds", type=options.amount, default=5.0, metavar="S", help="time to spend (default: 5)")
    length.add_argument("--rounds", type=options.positive, metavar="N", help="run this many rounds instead")
    options.add_session(parser)
    options.add_json(parser)


def main(arguments: argparse.Namespace) -> None:
    from graphweld.report.arithmetic import stored_precision
    from graphweld.report.race import Entrant, check_installed, format_race, race
    from graphweld.report.table import format_inputs
    from graphweld.runtime.resources import default_thread_count

    check_installed(arguments.against)
    model = loading.load_model(arguments)
    feeds = loading.read_feeds(arguments, model)
    settings = options.session_settings(arguments) | {"threads": arguments.threads or default_thread_count()}
    with tempfile.TemporaryDirectory(prefix="graphweld-bench-") as folder:
        theirs = loading.as_plain_file(arguments, model, folder)
        ours = arguments.model if loading.is_compiled(arguments) else theirs
        entrants = [Entrant("graphweld", "graphweld", ours, settings, imports=arguments.imports)]
        entrants += [Entrant(peer, peer, theirs, settings) for peer in dict.fromkeys(arguments.against)]
        engines = race(entrants, [feeds], arguments.seconds, arguments.rounds)
    for peer in engines.keys() - {"graphweld"}:  # they do not tell what their kernels were, so go by the file
        engines[peer]["precision"] = stored_precision(model) or engines[peer]["precision"]

    shapes = {name: array.shape for name, array in feeds.items()}
    data = {
        "version": 1,
        "model": arguments.model,
        "shapes": shapes,
        "threads": settings["threads"],
        "engines": engines,
    }
    lines = [f"{arguments.model}: {format_inputs(feeds)}; threads: {settings['threads']}", format_race(engines)]
    if arguments.against:
        lines.append("The ratio is graphweld's speed over that engine's: above 1, graphweld is faster.")
    options.show(arguments, data, "\n".join(lines))


def _peers(text: str) -> list[str]:
    peers = options.names(text.lower())
    if unknown := [name for name in peers if name not in _PEERS]:
        raise argparse.ArgumentTypeError(f"unknown engine {unknown[0]}; choose from {', '.join(_PEERS)}")
    return peers
