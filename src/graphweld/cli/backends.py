"""`graphweld backends`."""

import argparse

from graphweld import GraphweldError
from graphweld.cli import options


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", nargs="?", metavar="NAME", help="list only this backend")
    options.add_json(parser)


def main(arguments: argparse.Namespace) -> None:
    from graphweld import kernels
    from graphweld.partitioner import list_backends

    every = list_backends()
    listings = [listing for listing in every if arguments.name in (None, listing.name)]
    if not listings:
        known = ", ".join(listing.name for listing in every)
        raise GraphweldError(f"there is no backend {arguments.name!r}: the known ones are {known}")
    lines = []
    for listing in listings:
        width = max((len(name) for name, _ in listing.properties), default=0)
        lines.append(f"{listing.name} (unavailable: {listing.error})" if listing.error else listing.name)
        for position, (name, summary) in enumerate(listing.properties, 1):
            lines.append(f"  {position:2}. {name:{width}}  {summary}".rstrip())
        lines.append("")
    lines.append(f"Kernel choices that --disable also takes: {', '.join(kernels.SWITCHES)}")
    backends = [
        {
            "name": listing.name,
            "properties": [{"name": name, "summary": summary} for name, summary in listing.properties],
            "error": listing.error,
        }
        for listing in listings
    ]
    options.show(arguments, {"version": 1, "backends": backends, "switches": list(kernels.SWITCHES)}, "\n".join(lines))
