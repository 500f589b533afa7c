"""`graphweld convert`."""

import argparse

from graphweld import formats
from graphweld.cli import loading, options


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser)
    parser.add_argument("--output", "-o", required=True, metavar="FILE", help="the ONNX file to write")


def main(arguments: argparse.Namespace) -> None:
    model = loading.load_model(arguments, pin_shapes=True)
    formats.save(model, arguments.output)
    print(f"Wrote {arguments.output}: {len(model.graph)} nodes")
