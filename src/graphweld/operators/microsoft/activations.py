"""The GELU family."""

from __future__ import annotations

from typing import TYPE_CHECKING

from graphweld.operators.expansions import add
from graphweld.operators.record import Operator
from graphweld.operators.registry import define
from graphweld.operators.signatures import Signature

if TYPE_CHECKING:
    import onnx_ir as ir

    from graphweld.graph.building import Builder
    from graphweld.graph.expansion.use import Use


def gelu(build: Builder, x: ir.Value, approximate: bool = False) -> ir.Value:
    return build.op("Gelu", x, approximate="tanh" if approximate else "none")


def _gelu_expansion(build: Builder, use: Use) -> list[ir.Value]:
    return [gelu(build, add(build, use[0], use.optional(1)), use.op.type == "FastGelu")]


define(
    Operator("com.microsoft::Gelu", expand=_gelu_expansion, signature=Signature(1)),
    Operator("com.microsoft::BiasGelu", expand=_gelu_expansion, signature=Signature(2)),
    Operator("com.microsoft::FastGelu", expand=_gelu_expansion, signature=Signature(2)),
)


def _quick_gelu_expansion(build: Builder, use: Use) -> list[ir.Value]:
    alpha = use.attribute("alpha", 1.702)
    return [build.op("Mul", use[0], build.op("Sigmoid", use[0] if alpha == 1 else build.op("Mul", use[0], alpha)))]


define(Operator("com.microsoft::QuickGelu", expand=_quick_gelu_expansion, signature=Signature(1, "alpha")))


def _bias_split_gelu_expansion(build: Builder, use: Use) -> list[ir.Value]:
    values, gate = build.split(add(build, use[0], use[1]), [build.fixed_size(use[1], 0) // 2] * 2, -1)
    return [build.op("Mul", values, gelu(build, gate))]


define(Operator("com.microsoft::BiasSplitGelu", expand=_bias_split_gelu_expansion, signature=Signature(2)))


def _bias_add_expansion(build: Builder, use: Use) -> list[ir.Value]:
    return [add(build, add(build, use[0], use[1]), use[2])]


define(Operator("com.microsoft::BiasAdd", expand=_bias_add_expansion, signature=Signature(3)))
