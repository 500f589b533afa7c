"""Options that several commands share. Nothing slow is imported here, so that `--help` is instant."""

import argparse
import json
import os
import re
from typing import Any

from graphweld.system.file_kinds import Kind
from graphweld.system.files import write_atomically


class UsageError(Exception):
    """The options make no sense together."""


def add_model(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", metavar="MODEL", help="an ONNX file, hf:OWNER/REPO/FILE, an MXNet symbol file or a .gweld file"
    )
    weights = parser.add_mutually_exclusive_group()
    weights.add_argument("--params", metavar="FILE", help="an MXNet model's weights (default: the latest beside it)")
    weights.add_argument("--epoch", type=count, metavar="N", help="take an MXNet model's weights from this epoch")
    parser.add_argument(
        "--shape",
        type=_named_shapes,
        action="extend",
        default=[],
        metavar="NAME=1x3x224x224",
        help="the shape of an input; may be repeated",
    )
    parser.add_argument(
        "--import",
        dest="imports",
        type=lambda name: os.path.abspath(name) if name.endswith(".py") else name,
        action="append",
        default=[],
        metavar="MODULE",
        help="first import a module or a .py file that defines operators or registers backends; may be repeated",
    )


def add_backend(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--backend", type=names, action="extend", metavar="A,B", help="backends to run, in order (default: cpu)"
    )
    parser.add_argument(
        "--disable", type=names, action="extend", default=[], metavar="A,B", help="properties or kernels to switch off"
    )
    parser.add_argument(
        "--option", type=_option, action="append", default=[], metavar="KEY=VALUE", help="an option for the backend"
    )


def add_session(parser: argparse.ArgumentParser) -> None:
    add_backend(parser)
    parser.add_argument("--threads", type=positive, metavar="N", help="default: as many as this process may use")
    parser.add_argument("--precision", choices=["f32", "bf16"], default="f32", help="default: f32")
    parser.add_argument("--tune", action="store_true", help="choose kernels by measuring, and remember the choice")
    parser.add_argument("--outputs", type=names, action="extend", metavar="A,B", help="compute only these outputs")


def add_feeds(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--input", "-i", metavar="FILE", help="arrays by input name, as .npz (default: seeded data)")
    parser.add_argument("--seed", type=count, default=0, metavar="N", help="for the seeded data (default: 0)")


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", nargs="?", const="-", metavar="FILE", help="print JSON, or write it to FILE")


def backend_settings(arguments: argparse.Namespace) -> dict[str, Any]:
    """What `add_backend` collected, as keywords for `compile`."""
    backends = arguments.backend or ["cpu"]
    return {
        "backend": backends[0] if len(backends) == 1 else backends,
        "disable": tuple(arguments.disable),
        "options": dict(arguments.option) or None,
    }


def session_settings(arguments: argparse.Namespace) -> dict[str, Any]:
    """What `add_session` collected, as keywords for `compile`."""
    plain = {name: getattr(arguments, name) for name in ("threads", "precision", "tune", "outputs")}
    return backend_settings(arguments) | plain


def show(arguments: argparse.Namespace, data: object, text: str) -> None:
    """Print `text`, or `data` as `add_json` asked."""
    if arguments.json not in (None, "-"):
        with write_atomically(arguments.json, Kind.REPORT) as file:
            file.write(json.dumps(data, indent=2).encode() + b"\n")
    print(json.dumps(data, indent=2) if arguments.json == "-" else text)


def names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]


def count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"expected a whole number, not {text!r}")
    return int(text)


def positive(text: str) -> int:
    if not count(text):
        raise argparse.ArgumentTypeError("expected 1 or more")
    return int(text)


def amount(text: str) -> float:
    if not re.fullmatch(r"(\d+\.?\d*|\.\d+)([eE][-+]?\d{1,2})?", text):
        raise argparse.ArgumentTypeError(f"expected a number from 0 up, not {text!r}")
    return float(text)


def _named_shapes(text: str) -> list[tuple[str, tuple[int, ...]]]:
    return [_named_shape(part) for part in re.split(r",(?=[^,]*=)", text)]


def _named_shape(text: str) -> tuple[str, tuple[int, ...]]:
    match = re.fullmatch(r"(.+)=(\d+([x,]\d+)*)?", text)
    if match is None:
        raise argparse.ArgumentTypeError(f"expected NAME=SIZES, such as x=1x3x224x224, not {text!r}")
    return match[1], tuple(map(int, re.findall(r"\d+", match[2] or "")))


def _option(text: str) -> tuple[str, object]:
    key, equals, value = text.partition("=")
    if not key or not equals:
        raise argparse.ArgumentTypeError(f"expected KEY=VALUE, not {text!r}")
    try:
        return key, json.loads(value.lower() if value in ("True", "False") else value)
    except ValueError:
        return key, value
