"""A piece as an ONNX model whose weights are still inputs."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import onnx_ir as ir
import torch
from torch import fx
from torch.export import Dim

from graphweld.formats.pytorch import export_to_onnx, load_pytorch
from graphweld.pytorch.support import value_of


class Export:
    """`inputs` has the position of each of the model's inputs among the piece's."""

    def __init__(self, module: fx.GraphModule, examples: Sequence[Any]) -> None:
        declared = [value_of(node) for node in module.graph.find_nodes(op="placeholder")]
        # A new thread has none of the caller's modes, under which the exporter cannot trace.
        with ThreadPoolExecutor(1) as thread:
            converted = thread.submit(_convert, module, examples, declared).result()
        self.model = load_pytorch(converted)
        traced = converted.exported_program
        names = [spec.arg.name for spec in traced.graph_signature.input_specs if spec.kind.name == "USER_INPUT"]
        self.inputs = {str(value.name): names.index(value.name) for value in self.model.graph.inputs}
        for value in self.model.graph.inputs:
            _name_axes(value, declared[self.inputs[str(value.name)]])
        values = {node.name: value_of(node) for node in traced.graph.find_nodes(op="placeholder")}
        self._sizes = sizes_of([values[name] for name in names])

    def holds_for(self, sizes: Sequence[int]) -> bool:
        """The exporter may have assumed more of the sizes than Dynamo checks, such as that one divides another."""
        pairs = list(zip(self._sizes, sizes, strict=True))
        if any(isinstance(traced, int) and traced != size for traced, size in pairs):
            return False
        if free := [(traced, size) for traced, size in pairs if not isinstance(traced, int)]:
            symbols, values = zip(*free, strict=True)
            return bool(symbols[0].node.shape_env.evaluate_guards_for_args(symbols, values))
        return True


def _convert(module: fx.GraphModule, examples: Sequence[Any], declared: Sequence[Any]) -> Any:
    stand_ins, free_axes = tuple(map(_stand_in, examples)), tuple(map(_free_axes, declared))
    return export_to_onnx(torch.export.export(module, stand_ins, dynamic_shapes=free_axes), optimize=False)


def sizes_of(values: Sequence[Any]) -> list[Any]:
    return [size for value in values for size in (value.shape if isinstance(value, torch.Tensor) else (value,))]


def _stand_in(example: Any) -> Any:
    """Of its own, since the exporter would take two arguments that are one tensor for one input."""
    if not isinstance(example, torch.Tensor):
        return example
    return torch.empty_strided(example.shape, example.stride(), dtype=example.dtype, device="cpu")


def _free_axes(declared: Any) -> Any:
    if isinstance(declared, torch.Tensor):
        return {axis: Dim.AUTO for axis, size in enumerate(declared.shape) if _is_free(size)}
    return Dim.AUTO if _is_free(declared) else None


def _is_free(size: Any) -> bool:
    return isinstance(size, torch.SymInt) and not size.node.expr.is_number


def _name_axes(value: ir.Value, declared: Any) -> None:
    """Dynamo knows better which sizes are equal."""
    if isinstance(declared, torch.Tensor) and value.shape is not None:
        axes = zip(value.shape, declared.shape, strict=True)
        value.shape = ir.Shape(axis if isinstance(axis, int) else str(size) for axis, size in axes)
