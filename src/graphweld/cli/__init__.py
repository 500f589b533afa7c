"""The `graphweld` command.

A command is a line in `COMMANDS` and a module of that name with `configure(parser)` and `main(arguments)`.
It fails by raising `GraphweldError` (exit status 1) or `options.UsageError` (2).
"""

import argparse
import importlib
import io
import itertools
import os
import re
import sys
import warnings
from collections.abc import Sequence

from graphweld import GraphweldError, __version__
from graphweld.cli.destinations import check_destinations
from graphweld.cli.options import UsageError
from graphweld.report.table import printable
from graphweld.system.imports import import_modules

COMMANDS = {
    "run": "run a model once",
    "generate": "write text with a language model",
    "bench": "time a model, alone or against other engines",
    "explain": "show what was fused, what was not, and where the time goes",
    "verify": "compare the optimized model with the unfused one",
    "optimize": "partition a model and write it as ONNX",
    "quantize": "write a model in int8, or with 4-bit or 8-bit weights",
    "convert": "write an MXNet or Hub model as plain ONNX",
    "compile": "write a compiled file, which starts quickly",
    "batch": "run a model over Parquet files, with Ray Data",
    "patch": "run a program that uses ONNX Runtime on graphweld instead",
    "backends": "list the backends and their properties",
}

_MODEL_NAME = re.compile(r"^hf:|(\.onnx|\.gweld|\.params|-symbol\.json)$", re.IGNORECASE)


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(prog="graphweld", description="Partition neural networks and run them on the CPU.")
    parser.add_argument("--version", action="version", version=f"graphweld {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        subparser = commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        if words[:1] == [name]:  # only the chosen command is imported
            importlib.import_module(f"graphweld.cli.{name}").configure(subparser)
    arguments = parser.parse_args(words if words[:1] == ["patch"] else _protect_model(words))
    try:
        return _run(arguments)
    except UsageError as error:
        commands.choices[arguments.command].error(str(error))


def _protect_model(words: list[str]) -> list[str]:
    """The file after `--json` or `--html` is optional, so in `--json m.onnx` the model must not be taken for it."""
    for at, (word, following) in enumerate(itertools.pairwise(words)):
        if word in ("--json", "--html") and _MODEL_NAME.search(following):
            return [*words[:at], *words[at + 1 :], word]
    return words


def _run(arguments: argparse.Namespace) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a node's name may hold anything
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _tell(f"warning: {message}")
            check_destinations(arguments)
            import_modules(getattr(arguments, "imports", ()))
            importlib.import_module(f"graphweld.cli.{arguments.command}").main(arguments)
        sys.stdout.flush()
    except UsageError:
        raise
    except KeyboardInterrupt:
        _tell("interrupted")
        return 130
    except BrokenPipeError:  # as under `| head`; Python would complain again when it flushes at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except Exception as error:
        if os.environ.get("GRAPHWELD_TRACEBACK"):
            raise
        _tell(f"error: {_describe(error)}")
        return 1
    return 0


def _describe(error: Exception) -> str:
    if isinstance(error, GraphweldError | OSError):
        return str(error)
    if isinstance(error, MemoryError):
        return f"out of memory. {error}"
    return f"{type(error).__name__}: {error}\nThis is a bug in graphweld. Set GRAPHWELD_TRACEBACK=1 to see where."


def _tell(message: str) -> None:
    print(*map(printable, f"graphweld: {message}".splitlines()), sep="\n", file=sys.stderr)
