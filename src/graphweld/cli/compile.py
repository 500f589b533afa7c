"""`graphweld compile`."""

import argparse
import os
from pathlib import Path

from graphweld import GraphweldError
from graphweld.cli import loading, options


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser)
    parser.add_argument("--output", "-o", metavar="FILE", help="default: the model's name with .gweld, in this folder")
    options.add_feeds(parser)
    options.add_session(parser)


def main(arguments: argparse.Namespace) -> None:
    from graphweld.runtime.compiled import SUFFIX, is_compiled

    path = arguments.output or Path(arguments.model).stem.removesuffix("-symbol") + SUFFIX
    if not is_compiled(path):
        raise options.UsageError(f"the name of a compiled file must end in {SUFFIX}, and {path} does not")
    model = None if loading.is_compiled(arguments) else loading.load_model(arguments, pin_shapes=True)
    with loading.open_session(arguments, model) as session:
        # Some kernels are generated on first use, and the file should hold them too.
        try:
            session.run(loading.read_feeds(arguments, model))
        except GraphweldError:
            if arguments.input is not None:  # seeded data need not suit the model, but the user's must
                raise
        session.save(path)
        print(f"Wrote {path}: {len(session.placement())} steps, {os.path.getsize(path) / 1e6:.1f} MB")
