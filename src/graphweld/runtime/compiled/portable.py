"""The ONNX model inside a compiled file. Its tensors point at the file's arrays, which the Program shares."""

import numpy as np
import onnx
import onnx_ir as ir

from graphweld.formats.onnx.tensors import replace_tensors
from graphweld.graph.copying import copy_model
from graphweld.graph.plain import to_array
from graphweld.runtime.compiled.arrays import ArrayReader, ArrayWriter

# The location of every external tensor. Its offset is the number of an array.
_LOCATION = "array"


def encode_model(model: ir.Model, writer: ArrayWriter) -> bytes:
    def point_at_array(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        if tensor.dtype == ir.DataType.STRING:
            return tensor
        number, shape = writer.add_array(to_array(tensor)), ir.Shape(tensor.shape.numpy())
        return ir.ExternalTensor(_LOCATION, number, None, tensor.dtype, shape=shape, name=tensor.name or "")

    model = copy_model(model)
    replace_tensors(model, point_at_array)
    return ir.serde.serialize_model(model).SerializeToString(deterministic=True)


def decode_model(data: bytes, reader: ArrayReader, copy: bool) -> ir.Model:
    def take_array(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        if not isinstance(tensor, ir.ExternalTensor):
            return tensor
        array = reader.array(tensor.offset or 0)
        return ir.Tensor(np.copy(array) if copy else array, tensor.dtype, name=tensor.name)

    model = ir.serde.deserialize_model(onnx.ModelProto.FromString(data))
    replace_tensors(model, take_array)
    return model
