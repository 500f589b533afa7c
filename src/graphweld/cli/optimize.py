"""`graphweld optimize`."""

import argparse
from collections import Counter

from graphweld import formats
from graphweld.cli import loading, options
from graphweld.report.table import format_table


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser)
    parser.add_argument("--output", "-o", required=True, metavar="FILE", help="the ONNX file to write")
    options.add_backend(parser)
    parser.add_argument("--training", action="store_true", help="skip the properties that are for inference only")


def main(arguments: argparse.Namespace) -> None:
    from graphweld.runtime.compiler import optimize

    model = loading.load_model(arguments, pin_shapes=True)
    optimized, decisions = optimize(model, training=arguments.training, **options.backend_settings(arguments))
    formats.save(optimized, arguments.output)
    if taken := Counter(decision.property for decision in decisions if decision.taken):
        print(format_table(["property", "matches"], list(taken.items()), "<>"))
    print(f"Wrote {arguments.output}")
