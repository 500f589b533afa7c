"""Writes an ONNX model, with external data if it is too large for one file."""

import glob
import os
import secrets
from typing import BinaryIO

import onnx_ir as ir
from google.protobuf.message import EncodeError

from graphweld.errors import GraphweldError
from graphweld.formats.onnx.structure import declared_types
from graphweld.formats.onnx.tensors import labels_of, mapped_files, replace_tensors
from graphweld.graph.copying import copy_model
from graphweld.graph.maps import reveal_map
from graphweld.system.file_kinds import Kind, refuse_other_kind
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

    def write_pair(model: ir.Model, data_path: str, like: str | None = None) -> None:
        with write_atomically(path, Kind.ONNX) as file, write_atomically(data_path, Kind.EXTERNAL_DATA, like) as data:
            replace_tensors(model, lambda tensor: _move_out(tensor, data, os.path.basename(data_path)))
            file.write(guarded(files, lambda: _serialize(model)))
            file.flush()
            os.fsync(file.fileno())  # so that a full disk stops both files, not just the second

    try:
        model = copy_model(model)
        replace_tensors(model, take_in)
        if sum(sizes) <= LARGEST_INLINE_WEIGHTS:
            with write_atomically(path, Kind.ONNX) as file:
                file.write(guarded(files, lambda: _serialize(model)))
            return
        data = f"{path}.data"
        if os.path.isfile(path) and os.path.isfile(data):
            # Two files cannot be renamed at once, and the old model must never meet the new data.
            refuse_other_kind(data, Kind.EXTERNAL_DATA)
            write_pair(copy_model(model), f"{path}.{secrets.token_hex(8)}.data", like=data)
        write_pair(model, data)
        for interim in glob.glob(f"{glob.escape(path)}.{'[0-9a-f]' * 16}.data"):
            os.remove(interim)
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
