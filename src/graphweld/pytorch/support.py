"""Says which nodes of an ATen graph are not for the ONNX exporter."""

import functools
import operator
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils._pytree import tree_leaves

from graphweld.formats.pytorch import exporter_hushed

SCALARS = (torch.SymInt, torch.SymFloat, torch.SymBool, int, float, bool)


def value_of(node: fx.Node) -> Any:
    return node.meta.get("val")


def is_view(node: fx.Node) -> bool:
    if node.target is operator.getitem:
        return is_view(node.all_input_nodes[0])
    return isinstance(node.target, torch._ops.OpOverload) and node.target.is_view


def is_arithmetic(node: fx.Node) -> bool:
    """On sizes, in Python."""
    is_python = node.op == "call_function" and not isinstance(node.target, torch._ops.OperatorBase)
    return is_python and all(isinstance(value_of(item), SCALARS) for item in (node, *node.all_input_nodes))


def objection_to(node: fx.Node) -> str | None:
    """Empty for what is not worth a warning: assertions, and reading a size."""
    target, values = node.target, tree_leaves([value_of(item) for item in (node, *node.all_input_nodes)])
    if target is operator.getitem:
        return None if objection_to(node.all_input_nodes[0]) is None else ""
    if not any(isinstance(value, torch.Tensor) for value in tree_leaves(value_of(node))):
        return ""
    for tensor in (value for value in values if isinstance(value, torch.Tensor)):
        if tensor.device.type != "cpu" or tensor.layout != torch.strided or tensor.is_quantized or tensor.is_complex():
            return "only real, dense tensors on the CPU are exported"
    if any(free_unbacked_symbols(value) for value in values if isinstance(value, (torch.Tensor, *SCALARS[:3]))):
        return "a size or a number depends on the data"
    if not isinstance(target, torch._ops.OpOverload) or not _can_export(target):
        return "the exporter does not know it"
    if target.name().startswith("aten::as_strided"):
        return "it depends on how a tensor lies in memory"
    return "it draws from PyTorch's random generator" if _is_random(node, target) else None


def _is_random(node: fx.Node, target: Any) -> bool:
    if torch.Tag.nondeterministic_seeded not in target.tags:
        return False
    arguments = target._schema.arguments
    given = {item.name: item.default_value for item in arguments}
    given |= dict(zip(given, node.args, strict=False)) | node.kwargs
    return given.get("dropout_p") != 0 and given.get("train") is not False


def _can_export(target: Any) -> bool:
    registry, decompositions = _exporter_tables()
    return registry.is_registered(target) or target in decompositions or target._can_decompose()


@functools.cache
def _exporter_tables() -> tuple[Any, Any]:
    from torch.onnx._internal.exporter import _decomp, _registration

    with exporter_hushed():
        registry = _registration.ONNXRegistry.from_torchlib()
    return registry, _decomp.create_onnx_friendly_decomposition_table(set())
