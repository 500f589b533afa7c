"""Writes an ONNX model, with external data if it is too large for one file."""

import os
from typing import BinaryIO

import onnx_ir as ir
from google.protobuf.message import EncodeError

from graphweld.errors import GraphweldError
from graphweld.formats.onnx.structure import declared_types
from graphweld.formats.onnx.tensors import labels_of, mapped_files, replace_tensors
from graphweld.graph.copying import copy_model
from graphweld.graph.maps import reveal_map
from graphweld.system.file_kinds import Kind
from graphweld.system.files import write_atomically
from graphweld.system.mapped_files import guarded

# Protobuf stops at 2 GiB. The rest is room for the graph.
LARGEST_INLINE_WEIGHTS = 2**31 - 2**27

_SMALLEST_EXTERNAL = 1024  # shape inference cannot read external tensors, so shapes and axes stay inline
_PAGE = 4096


def write_model(model: ir.Model, path: str) -> None:
    sizes, files = [], mapped_files(model)

    def take_in(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        sizes.append(tensor.nbytes)
        if not isinstance(tensor, ir.ExternalTensor):
            return tensor
        # Its location is relative to the folder it came from.
        return ir.Tensor(tensor.numpy(), tensor.dtype, **labels_of(tensor))

    try:
        model = copy_model(model)
        replace_tensors(model, take_in)
        with write_atomically(path, Kind.ONNX) as file:
            if sum(sizes) <= LARGEST_INLINE_WEIGHTS:
                file.write(guarded(files, lambda: _serialize(model)))
                return
            with write_atomically(f"{path}.data", Kind.EXTERNAL_DATA) as data:
                location = f"{os.path.basename(path)}.data"
                replace_tensors(model, lambda tensor: _move_out(tensor, data, location))
                file.write(guarded(files, lambda: _serialize(model)))
                file.flush()
                os.fsync(file.fileno())  # so that a full disk stops both files, not just the second
    except (ir.serde.SerdeError, EncodeError, OSError, ValueError) as error:
        raise GraphweldError(f"cannot write {path}: {error.__cause__ or error}") from error


def _serialize(model: ir.Model) -> bytes:
    proto = ir.serde.serialize_model(model)
    for kind in declared_types(proto):
        reveal_map(kind)
    return proto.SerializeToString(deterministic=True)


def _move_out(tensor: ir.TensorProtocol, data: BinaryIO, location: str) -> ir.TensorProtocol:
    if tensor.dtype == ir.DataType.STRING or tensor.nbytes < _SMALLEST_EXTERNAL:
        return tensor
    data.write(bytes(-data.tell() % _PAGE))
    offset = data.tell()
    data.write(tensor.tobytes() if tensor.dtype.bitwidth < 8 else tensor.numpy().ravel().view("uint8").data)
    shape = ir.Shape(tensor.shape.numpy())
    return ir.ExternalTensor(location, offset, tensor.nbytes, tensor.dtype, shape=shape, **labels_of(tensor))
