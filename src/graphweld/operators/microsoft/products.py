"""The convolutions and matrix products that ONNX Runtime's optimizer fuses."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from graphweld.operators.expansions import add
from graphweld.operators.microsoft.activations import gelu
from graphweld.operators.record import Operator
from graphweld.operators.registry import define
from graphweld.operators.signatures import Signature

if TYPE_CHECKING:
    import onnx_ir as ir

    from graphweld.graph.building import Builder
    from graphweld.graph.expansion.use import Use


# Each activation, with the attributes that its parameters stand for.
_ACTIVATIONS = {
    **dict.fromkeys(("HardSwish", "Relu", "Sigmoid", "Softplus", "Softsign", "Tanh"), ()),
    **dict.fromkeys(("Elu", "LeakyRelu", "ThresholdedRelu"), ("alpha",)),
    "Clip": ("min", "max"),
    "HardSigmoid": ("alpha", "beta"),
    "Selu": ("alpha", "gamma"),
}


def _activate(build: Builder, x: ir.Value, name: str, parameters: dict[str, Any]) -> ir.Value:
    if name == "Clip":
        return build.op("Clip", x, parameters.get("min"), parameters.get("max"))
    return build.op(name, x, **{key: parameters[key] for key in _ACTIVATIONS[name] if key in parameters}) if name else x


def _own_attributes(use: Use) -> dict[str, Any]:
    return {
        name: value for name, value in use.op.attributes.items() if not name.startswith("activation") and value != ()
    }


def _fused_conv_expansion(build: Builder, use: Use) -> list[ir.Value]:
    total = add(build, build.op("Conv", use[0], use[1], use.optional(2), **_own_attributes(use)), use.optional(3))
    name = use.attribute("activation", "")
    parameters = dict(zip(_ACTIVATIONS.get(name, ()), use.attribute("activation_params", ()), strict=False))
    return [_activate(build, total, name, parameters)]


define(
    Operator(
        "com.microsoft::FusedConv",
        expand=_fused_conv_expansion,
        signature=Signature(
            4,
            "activation_params auto_pad dilations group kernel_shape pads strides",
            {"activation": ("", *_ACTIVATIONS)},
        ),
    )
)


def _fused_gemm_expansion(build: Builder, use: Use) -> list[ir.Value]:
    result = build.op("Gemm", use[0], use[1], use.optional(2), **_own_attributes(use))
    given = {name.removeprefix("activation_"): value for name, value in use.op.attributes.items() if "_" in name}
    return [_activate(build, result, use.attribute("activation", ""), given)]


define(
    Operator(
        "com.microsoft::FusedGemm",
        expand=_fused_gemm_expansion,
        signature=Signature(
            3,
            "activation_alpha activation_beta activation_gamma alpha beta transA transB",
            {"activation": ("", *_ACTIVATIONS)},
        ),
    )
)


def _fused_matmul_expansion(build: Builder, use: Use) -> list[ir.Value]:
    operands = []
    for operand, side in ((use[0], "A"), (use[1], "B")):
        matrix, batch = use.attribute(f"trans{side}"), use.attribute(f"transBatch{side}")
        if (matrix or batch) and (rank := len(build.shape(operand))) > 1:
            *leading, rows, columns = [*range(1, rank - 1), 0, rank - 1] if batch else range(rank)
            operand = build.transpose(operand, [*leading, *((columns, rows) if matrix else (rows, columns))])
        operands.append(operand)
    result, alpha = build.op("MatMul", *operands), use.attribute("alpha", 1.0)
    return [result if alpha == 1 else build.op("Mul", result, alpha)]


define(
    Operator(
        "com.microsoft::FusedMatMul",
        expand=_fused_matmul_expansion,
        signature=Signature(2, "alpha transA transB transBatchA transBatchB"),
    ),
    Operator(
        "com.microsoft::TransposeMatMul", expand=_fused_matmul_expansion, signature=Signature(2, "alpha transA transB")
    ),
)


def _gemm_fast_gelu_expansion(build: Builder, use: Use) -> list[ir.Value]:
    return [gelu(build, add(build, build.op("MatMul", use[0], use[1]), use.optional(2)), approximate=True)]


define(Operator("com.microsoft::GemmFastGelu", expand=_gemm_fast_gelu_expansion, signature=Signature(3)))
