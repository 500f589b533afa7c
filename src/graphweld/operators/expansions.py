"""What expansions share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import onnx_ir as ir

    from graphweld.graph.building import Builder
    from graphweld.operators.terms import Term


def add(build: Builder, value: ir.Value, term: ir.Value | None) -> ir.Value:
    return value if term is None else build.op("Add", value, term)


def centered(x: Term, axes: Sequence[int]) -> Term:
    return x - x.mean(axes)


def unit_rows(x: Term, axes: Sequence[int], epsilon: float) -> Term:
    """`x` over its root mean square, as exporters spell it and the norm fusions match it."""
    return x / ((x**2).mean(axes) + epsilon).apply("Sqrt")
