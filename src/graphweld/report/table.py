"""Columns of text for a terminal."""

from collections.abc import Mapping, Sequence
from typing import Any

_FEW_INPUTS = 6


def format_table(header: Sequence[str], rows: Sequence[Sequence[object]], align: str) -> str:
    """`align` has a `<` or `>` for each column."""
    cells = [[printable(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(
        "  ".join(f"{cell:{side}{width}}" for cell, side, width in zip(row, align, widths, strict=True)).rstrip()
        for row in cells
    )


def printable(text: object) -> str:
    """Names come from the model, and must not move the cursor."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in str(text))


def format_shape(shape: Sequence[object]) -> str:
    return "x".join(map(str, shape)) or "scalar"


def format_time(milliseconds: float) -> str:
    """To three figures or so, without an exponent."""
    return f"{milliseconds:.{3 if milliseconds < 1 else 2 if milliseconds < 10 else 1}f}"


def format_inputs(feeds: Mapping[str, Any]) -> str:
    return format_shapes({name: array.shape for name, array in feeds.items()})


def format_shapes(shapes: Mapping[str, Sequence[int]]) -> str:
    return printable(format_names([f"{name}={format_shape(shape)}" for name, shape in shapes.items()], _FEW_INPUTS))


def format_names(names: Sequence[str], most: int) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")
