"""`graphweld batch`."""

import argparse
import importlib.util
from functools import partial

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
        raise GraphweldError("batch needs Ray Data: pip install 'ray[data]>=2.61' 'pyarrow>=21'")

    from graphweld.batch.job import Job, run_job
    from graphweld.cli.progress import Progress

    threads = arguments.threads or 1
    job = Job(
        arguments.input,
        arguments.output,
        arguments.address,
        arguments.actors,
        threads,
        arguments.batch_size,
        arguments.keep,
        arguments.imports,
    )
    with Progress(" rows") as progress:
        rows = run_job(job, lambda: loading.open_session(arguments, threads=threads), partial(progress.show, "running"))
    print(f"Wrote {rows} rows to {arguments.output}")
