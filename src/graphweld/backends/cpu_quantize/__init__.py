"""The CPU backend for quantized models.

It first brings every spelling to one form, float operators between DequantizeLinear and QuantizeLinear. The float
backend's own properties then group those operators, and the post-quantize ones add the conversions to the groups.
"""

from typing import Any

import onnx_ir as ir

from graphweld.backends import cpu
from graphweld.backends.cpu.inverted_block import InvertedBlock
from graphweld.backends.cpu_quantize import folding
from graphweld.backends.cpu_quantize.alignment import AlignScales, UnsignedActivations
from graphweld.backends.cpu_quantize.attention import RoundedAttention
from graphweld.backends.cpu_quantize.constants import DequantizeConstants, TransposeQuantizedWeights
from graphweld.backends.cpu_quantize.integer_products import ExpandIntegerProducts
from graphweld.backends.cpu_quantize.merge_projections import MergeQuantizedProjections
from graphweld.backends.cpu_quantize.movement import move_quantization
from graphweld.backends.cpu_quantize.qlinear import QLINEAR_OPERATORS, ExpandQLinear
from graphweld.backends.cpu_quantize.wide_codes import ExpandWideCodes
from graphweld.backends.static_shape import StaticShape
from graphweld.rules import Stage, graphs_within, is_group, update_opset

_SIGNS_OF_QUANTIZATION = (
    QLINEAR_OPERATORS
    | {
        ("", op_type)
        for op_type in ("ConvInteger", "DequantizeLinear", "DynamicQuantizeLinear", "MatMulInteger", "QuantizeLinear")
    }
    | {("com.microsoft", "QAttention")}
)


def properties() -> list[Stage]:
    fusions = cpu.fusions()
    return [
        cpu.first_expansion(),
        update_opset,
        ExpandWideCodes(),
        ExpandQLinear(),
        # Those operators hid the shapes that an expansion may need.
        *cpu.expansions(),
        ExpandIntegerProducts(),
        TransposeQuantizedWeights(),
        UnsignedActivations(),
        AlignScales(),
        move_quantization,
        DequantizeConstants(),
        *cpu.rewrites(),
        MergeQuantizedProjections(),
        RoundedAttention(),
        *(fusion for fusion in fusions if not isinstance(fusion, InvertedBlock)),
        folding.separate_dequantize,
        folding.QuantizedConv(),
        folding.QuantizedDense(),
        folding.QuantizedAttention(),
        folding.QuantizedRows(),
        folding.QuantizedPool(),
        folding.QuantizedElementwise(),
        # Its kernel is for floats, so it gets only the convolutions that are left.
        InvertedBlock(),
        StaticShape(runs_last=True),
    ]


def is_quantized(model: ir.Model) -> bool:
    """Whether the model has quantized operators that are not in groups already."""
    roots = [model.graph, *(function.graph for function in model.functions.values() if not is_group(function))]
    nodes = (node for root in roots for graph in graphs_within(root) for node in graph)
    return any((node.domain, node.op_type) in _SIGNS_OF_QUANTIZATION for node in nodes)


def backend_for(model: ir.Model, backend: Any) -> Any:
    """Return the backend, or list of backends, with `cpu_quantize` in place of `cpu` if the model is quantized."""
    if isinstance(backend, list | tuple):
        return [backend_for(model, item) for item in backend]
    return "cpu_quantize" if isinstance(backend, str) and backend == "cpu" and is_quantized(model) else backend
