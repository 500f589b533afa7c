"""PyTorch's exported programs, by way of its own ONNX exporter. Nothing here imports `torch` until one is given."""

from __future__ import annotations

import contextlib
import logging
import sys
import warnings
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from graphweld.errors import GraphweldError

if TYPE_CHECKING:
    import onnx_ir as ir


def is_pytorch_source(source: object) -> bool:
    return "torch" in sys.modules and any(kind.__module__.startswith("torch.") for kind in type(source).__mro__)


def load_pytorch(source: Any) -> ir.Model:
    """The model gets weights of its own, since PyTorch's may be written to at any time."""
    import numpy as np
    import onnx_ir as ir
    import torch

    from graphweld.formats.onnx.tensors import labels_of, replace_tensors
    from graphweld.graph.copying import copy_model

    def own_copy(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        if tensor.dtype == ir.DataType.STRING:
            return tensor
        try:
            array = np.array(tensor.numpy())
        except Exception as error:  # a fake or meta tensor
            raise GraphweldError(f"the values of {tensor.name!r} cannot be read: {error}") from error
        array.flags.writeable = False
        return ir.Tensor(array, tensor.dtype, **labels_of(tensor))

    if isinstance(source, torch.export.ExportedProgram):
        source = export_to_onnx(source)
        signature = source.exported_program.graph_signature
        if written := [*signature.buffers_to_mutate.values(), *signature.user_inputs_to_mutate.values()]:
            raise GraphweldError(
                f"the program writes into {written[0]!r}, which an ONNX model cannot do. "
                'Export it in eval mode, or use torch.compile(model, backend="graphweld")'
            )
    elif not isinstance(source, torch.onnx.ONNXProgram):
        raise GraphweldError(
            f"expected an ExportedProgram or an ONNXProgram, not {type(source).__name__}. "
            "Pass torch.export.export(model, example_inputs)"
        )
    model = copy_model(source.model)
    replace_tensors(model, own_copy)
    return model


def export_to_onnx(program: Any, **settings: Any) -> Any:
    """Return the `ONNXProgram` for an `ExportedProgram`."""
    import torch

    require_exporter()
    try:
        with exporter_hushed():
            return torch.onnx.export(program, verbose=False, **settings)
    except torch.onnx.OnnxExporterError as error:
        raise GraphweldError(f"PyTorch's ONNX exporter failed: {root_cause(error)}") from error


@contextlib.contextmanager
def exporter_hushed() -> Iterator[None]:
    """It lists each operator of torchvision's that it skips, and trips over PyTorch's own deprecations."""
    logger = logging.getLogger("torch.onnx._internal.exporter._registration")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            yield
    finally:
        logger.setLevel(level)


def require_exporter() -> None:
    try:
        import onnxscript  # noqa: F401
    except ImportError:
        raise GraphweldError("PyTorch's ONNX exporter is not installed: pip install onnxscript") from None


def root_cause(error: BaseException) -> str:
    """PyTorch wraps it in pages of advice."""
    while error.__cause__ is not None:
        error = error.__cause__
    return str(error).strip().partition("\n")[0] or type(error).__name__
