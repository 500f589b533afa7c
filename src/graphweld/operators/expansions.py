"""What expansions share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import onnx_ir as ir

    from graphweld.graph.building import Builder


def add(build: Builder, value: ir.Value, term: ir.Value | None) -> ir.Value:
    return value if term is None else build.op("Add", value, term)


def divide_by_root_mean_square(build: Builder, x: ir.Value, epsilon: float, axes: Sequence[int] = (-1,)) -> ir.Value:
    mean_square = build.reduce("ReduceMean", build.op("Pow", x, 2.0), axes)
    return build.op("Div", x, build.op("Sqrt", build.op("Add", mean_square, epsilon)))


def standardize(build: Builder, x: ir.Value, epsilon: float) -> ir.Value:
    return divide_by_root_mean_square(build, build.op("Sub", x, build.reduce("ReduceMean", x, [-1])), epsilon)
