"""Turns a model's stored tensors into arrays, and refuses those whose data does not fit their shape."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from graphweld.formats.onnx import SAME_FILE, Malformed
from graphweld.formats.onnx.storage import Storage
from graphweld.graph.queries import all_graphs
from graphweld.system.mapped_files import PreservedFile
from graphweld.system.pages import mapping_of

_LARGEST_SPARSE_TENSOR = 2**31  # bytes, once dense

Replace = Callable[[ir.TensorProtocol], ir.TensorProtocol]


def replace_tensors(model: ir.Model, replace: Replace) -> None:
    """Swap every initializer and tensor attribute, at any depth, for what `replace` returns."""
    for graph in all_graphs(model):
        for value in graph.initializers.values():
            if value.const_value is not None:
                value.const_value = replace(value.const_value)
        for node in graph:
            for name, attribute in list(node.attributes.items()):
                if attribute.type == ir.AttributeType.TENSOR and not attribute.is_ref():
                    node.attributes[name] = ir.AttrTensor(name, replace(attribute.value), attribute.doc_string)
                elif attribute.type == ir.AttributeType.TENSORS and not attribute.is_ref():
                    tensors = [replace(tensor) for tensor in attribute.value]
                    node.attributes[name] = ir.AttrTensors(name, tensors, attribute.doc_string)


def mapped_files(model: ir.Model) -> list[PreservedFile]:
    """The files that the model's weights are mapped from. What is made of them holds once these pass `check`."""
    tensors: list[object] = []
    for graph in all_graphs(model):
        tensors += (value.const_value for value in graph.initializers.values())
        for attribute in (attribute for node in graph for attribute in node.attributes.values()):
            if attribute.type == ir.AttributeType.TENSOR:
                tensors.append(attribute.value)
            elif attribute.type == ir.AttributeType.TENSORS:
                tensors += attribute.value or ()
    mappings = (mapping_of(tensor.raw) for tensor in tensors if isinstance(tensor, ir.Tensor))
    return list(dict.fromkeys(mapping for mapping in mappings if isinstance(mapping, PreservedFile)))


def labels_of(tensor: ir.TensorProtocol) -> dict[str, Any]:
    return {"name": tensor.name, "doc_string": tensor.doc_string, "metadata_props": dict(tensor.metadata_props)}


def as_array_tensor(tensor: ir.TensorProtocol, storage: Storage) -> ir.TensorProtocol:
    """A tensor that holds a read-only array. One that is mapped from a file may be unaligned."""
    try:
        shape = tensor.shape.numpy()
        if min(shape, default=0) < 0:
            raise Malformed(f"its shape {list(shape)} has a negative size")
        if isinstance(tensor, ir.StringTensor):
            _check_size(len(tensor.raw), math.prod(shape), "strings", shape)
            return tensor
        array = _read_external(tensor, storage) if isinstance(tensor, ir.ExternalTensor) else _read_inline(tensor)
        array.flags.writeable = False
        return ir.Tensor(array, tensor.dtype, **labels_of(tensor))
    except (Malformed, ValueError, TypeError, OverflowError, AssertionError) as error:
        kind = type(error) if isinstance(error, Malformed) else Malformed
        raise kind(f"tensor {tensor.name or '(unnamed)'}: {error}") from error


def _read_external(tensor: ir.ExternalTensor, storage: Storage) -> np.ndarray:
    location, shape, size = str(tensor.location), tensor.shape.numpy(), _size_in_bytes(tensor)
    if location != SAME_FILE and (given := storage.external.tensors.get(tensor.name or "")) is not None:
        if (given.dtype, given.shape) != (tensor.dtype.numpy(), shape):
            raise Malformed(f"it is {tensor.dtype} {list(shape)}, but {given.dtype} {list(given.shape)} was given")
        return given
    # Some writers give the length 0 for "as long as the shape says".
    if tensor.length or location == SAME_FILE:
        _check_size(tensor.length or 0, size, "bytes", shape)
    data = storage.read(location, tensor.offset or 0, size) if size else memoryview(b"")
    if tensor.dtype.bitwidth < 8:
        packed = onnx.TensorProto(data_type=int(tensor.dtype), dims=shape, raw_data=bytes(data))
        return ir.serde.TensorProtoTensor(packed).numpy()
    return np.frombuffer(data, tensor.dtype.numpy()).reshape(shape)


def _read_inline(tensor: ir.TensorProtocol) -> np.ndarray:
    proto, shape = tensor.raw, tensor.shape.numpy()
    if proto.HasField("raw_data") and tensor.dtype.bitwidth >= 8:
        data = proto.raw_data
        _check_size(len(data), _size_in_bytes(tensor), "bytes", shape)
        return np.frombuffer(data, tensor.dtype.numpy()).reshape(shape)
    fields = (proto.float_data, proto.int32_data, proto.int64_data, proto.double_data, proto.uint64_data)
    stored = sum(map(len, fields)) or len(proto.raw_data)
    if tensor.dtype.bitwidth >= 8:
        _check_size(stored, math.prod(shape) * (2 if tensor.dtype.numpy().kind == "c" else 1), "values", shape)
    elif stored < _size_in_bytes(tensor):
        _check_size(stored, _size_in_bytes(tensor), "bytes", shape)
    return tensor.numpy()


def _size_in_bytes(tensor: ir.TensorProtocol) -> int:
    return (math.prod(tensor.shape.numpy()) * tensor.dtype.bitwidth + 7) // 8


def _check_size(stored: int, needed: int, unit: str, shape: Sequence[int]) -> None:
    if stored != needed:
        raise Malformed(f"its shape {list(shape)} needs {needed} {unit}, but it holds {stored}")


def densify(sparse: onnx.SparseTensorProto) -> onnx.TensorProto:
    name, shape = sparse.values.name, tuple(sparse.dims)
    values, indices = (
        as_array_tensor(ir.serde.deserialize_tensor(part), Storage()).numpy()
        for part in (sparse.values, sparse.indices)
    )
    if math.prod(shape) * values.itemsize > _LARGEST_SPARSE_TENSOR:
        raise Malformed(f"sparse tensor {name} would be over the limit of 2 GB once dense")
    try:
        dense = np.zeros(shape, values.dtype)
        if indices.ndim == 1:
            dense.reshape(-1)[indices] = values
        else:
            dense[tuple(indices.T)] = values
    except (IndexError, ValueError) as error:
        raise Malformed(f"sparse tensor {name}: {error}") from error
    return onnx.numpy_helper.from_array(dense, name)
