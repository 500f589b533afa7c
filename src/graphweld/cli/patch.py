"""`graphweld patch`."""

import argparse
import os
import sys

from graphweld import GraphweldError
from graphweld.cli.options import UsageError


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--compare", action="store_true", help="keep ONNX Runtime's answers, and compare the two engines at exit"
    )
    parser.add_argument(
        "program",
        nargs=argparse.REMAINDER,
        metavar="PROGRAM ...",
        help="a Python script or any command, with arguments",
    )


def main(arguments: argparse.Namespace) -> None:
    from graphweld.drop_in.patching import patch_environment

    words = arguments.program[arguments.program[:1] == ["--"] :]
    if not words:
        raise UsageError("name a program, as in: graphweld patch app.py")
    command = [sys.executable, *words] if words[0].endswith(".py") else words
    environment = dict(os.environ)
    patch_environment(environment, arguments.compare)
    try:
        os.execvpe(command[0], command, environment)
    except OSError as error:
        raise GraphweldError(f"cannot run {command[0]}: {error.strerror}") from error
