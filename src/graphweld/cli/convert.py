"""`graphweld convert`."""

import argparse

from graphweld import formats
from graphweld.cli import loading, options
from graphweld.formats.mxnet import OPSETS


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser)
    parser.add_argument("--output", "-o", required=True, metavar="FILE", help="the ONNX file to write")
    parser.add_argument(
        "--opset", type=int, choices=OPSETS, metavar="N", help="for MXNet: 14 to 24 (default 21, or 19 for int8)"
    )


def main(arguments: argparse.Namespace) -> None:
    model = loading.load_model(arguments, pin_shapes=True, opset=arguments.opset)
    formats.save(model, arguments.output)
    print(f"Wrote {arguments.output}: {len(model.graph)} nodes")
