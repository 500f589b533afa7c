"""`graphweld batch`."""

import argparse
import importlib.util
import sys
import time

from graphweld import GraphweldError
from graphweld.cli import loading, options


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser)
    parser.add_argument("--input", "-i", required=True, metavar="DIR", help="Parquet files with a column per input")
    parser.add_argument("--output", "-o", required=True, metavar="DIR", help="a new or empty folder")
    parser.add_argument(
        "--keep", type=options.names, action="extend", metavar="A,B", help="columns to copy (default: all)"
    )
    parser.add_argument(
        "--address", metavar="ADDRESS", help="a Ray cluster to join (default: start one on this machine)"
    )
    parser.add_argument("--actors", type=options.positive, metavar="N", help="default: one for each --threads cores")
    parser.add_argument("--batch-size", type=options.positive, default=32, metavar="N", help="rows a run (default: 32)")
    options.add_session(parser)
    parser.epilog = "Here --threads is for each actor, and 1 by default."


def main(arguments: argparse.Namespace) -> None:
    if not all(importlib.util.find_spec(name) for name in ("ray", "pyarrow")):
        raise GraphweldError("batch needs Ray Data: pip install 'graphweld[batch]'")

    from graphweld.batch.job import Job, run_job

    threads = arguments.threads or 1
    job = Job(
        arguments.input,
        arguments.output,
        arguments.address,
        arguments.actors,
        threads,
        arguments.batch_size,
        arguments.keep,
    )
    rows = run_job(job, lambda: loading.open_session(arguments, threads=threads), _Progress().show)
    print(f"Wrote {rows} rows to {arguments.output}")


class _Progress:
    """One line that is rewritten on a terminal, and a line for each tenth of the job in a log."""

    def __init__(self) -> None:
        self._began = time.monotonic()
        self._tenths = -1

    def show(self, done: int, rows: int) -> None:
        line = f"{done}/{rows} rows ({100 * done // rows}%) in {time.monotonic() - self._began:.0f} s"
        if sys.stderr.isatty():
            print(f"\r{line}", end="\n" if done == rows else "", file=sys.stderr, flush=True)
        elif 10 * done // rows > self._tenths:
            self._tenths = 10 * done // rows
            print(line, file=sys.stderr, flush=True)
