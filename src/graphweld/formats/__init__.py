"""Turns ONNX and MXNet files into models, and models into ONNX files.

`onnx` is imported only once it is needed, because that is slow.
"""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, TypeAlias

from graphweld.errors import GraphweldError
from graphweld.formats import hub
from graphweld.formats.mxnet import is_mxnet_source, load_mxnet
from graphweld.formats.mxnet.retranslation import fitted_to_shapes, with_inner_outputs
from graphweld.formats.onnx import ExternalData
from graphweld.formats.pytorch import is_pytorch_source, load_pytorch

if TYPE_CHECKING:
    import onnx
    import onnx_ir as ir

Source: TypeAlias = "str | os.PathLike[str] | bytes | onnx.ModelProto | ir.Model"
Shapes: TypeAlias = Mapping[str, Sequence[int | str | None]]


def load(
    source: Source,
    params: str | os.PathLike[str] | None = None,
    epoch: int | None = None,
    shapes: Shapes | None = None,
    *,
    opset: int | None = None,
) -> ir.Model:
    """Read a model from a path, `hf:OWNER/REPO/FILE`, bytes or a `ModelProto`. An `onnx_ir.Model` is passed through.

    It also takes PyTorch's `ExportedProgram` and `ONNXProgram`.
    `params` or `epoch` chooses an MXNet model's weights, and `opset` the operator set that it is translated to.
    `shapes` narrows the shapes of inputs. A later write into the file does not change the model.
    """
    return load_with(ExternalData(), source, params, epoch, shapes, opset)


def load_with(
    external: ExternalData,
    source: Source,
    params: str | os.PathLike[str] | None = None,
    epoch: int | None = None,
    shapes: Shapes | None = None,
    opset: int | None = None,
    outputs: Sequence[str] = (),
) -> ir.Model:
    """`outputs` names inner values that the caller will select, which a translated model might otherwise lack."""
    if isinstance(source, str | os.PathLike):
        source = os.fsdecode(source)
        if is_mxnet_source(source):
            if hub.is_address(source):
                source, params = hub.fetch_checkpoint(source, params, epoch)
                epoch = None
            return load_mxnet(source, params=params, epoch=epoch, shapes=shapes, opset=opset, outputs=outputs)
    name = source if isinstance(source, str) else "the model"
    if opset is not None:
        raise GraphweldError(f"opset chooses what an MXNet model is translated to, and {name} is not one")
    if params is not None or epoch is not None:
        raise GraphweldError(f"params and epoch choose the weights of an MXNet model, and {name} is not one")

    from graphweld.formats.onnx.reader import read_model
    from graphweld.formats.onnx.shapes import with_input_shapes

    model = load_pytorch(source) if is_pytorch_source(source) else read_model(source, external)
    model = with_inner_outputs(model, outputs)
    return with_input_shapes(fitted_to_shapes(model, shapes), shapes) if shapes else model


def save(model: ir.Model | onnx.ModelProto, path: str | os.PathLike[str]) -> None:
    """Write an ONNX file, whole or not at all. Weights that would take it past 2 GB go in `PATH.data` beside it."""
    if not isinstance(path, str | os.PathLike):
        raise GraphweldError(f"save takes a model and then a path, not {type(path).__name__}")
    if os.fsdecode(path).lower().endswith(".gweld"):
        raise GraphweldError(f"{path}: that name is for compiled files; use session.save or `graphweld compile`")

    from graphweld.formats.onnx.writer import write_model

    write_model(load(model), os.fsdecode(path))
