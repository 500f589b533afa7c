"""Reads an ONNX model, and says what is wrong with one that cannot be read."""

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from graphweld.errors import GraphweldError
from graphweld.formats.onnx import SAME_FILE, ExternalData, Malformed
from graphweld.formats.onnx.constants import merge_constants
from graphweld.formats.onnx.storage import SMALLEST_MAPPED_FILE, Storage, forget_pages, refuse_lookalike
from graphweld.formats.onnx.structure import check_structure, declared_types, nested_bodies
from graphweld.formats.onnx.tensors import as_array_tensor, densify, mapped_files, replace_tensors
from graphweld.formats.onnx.wire import without_weights
from graphweld.graph.maps import hide_map, is_or_holds_map


def read_model(source: object, external: ExternalData) -> ir.Model:
    if isinstance(source, ir.Model):
        for file in mapped_files(source):
            file.check()
        return source
    storage = Storage(external)
    name = source if isinstance(source, str) else "the model"
    try:
        if isinstance(source, str | bytes | bytearray | memoryview):
            storage.open_model(source if isinstance(source, str) else bytes(source))
            if name.lower().endswith(".gweld"):
                raise Malformed("a compiled file; pass it to graphweld.compile")
            return read_stored(storage, name)
        if isinstance(source, onnx.ModelProto):
            return _convert(source, storage)
    except Malformed as error:
        raise GraphweldError(f"{name}: {error}") from error
    raise GraphweldError(f"expected a path, bytes, a ModelProto or an onnx_ir.Model, not {type(source).__name__}")


def read_stored(storage: Storage, name: str, merged: list[str] | None = None) -> ir.Model:
    """The model that `storage` has opened. Given `merged`, repeated constants are dropped, and named there."""
    try:
        proto = _parse(data := storage.files[SAME_FILE])
        forget_pages(data)
        return _convert(proto, storage, merged)
    except Malformed as error:
        raise GraphweldError(f"{name}: {error}") from error


def _parse(data: memoryview) -> onnx.ModelProto:
    refuse_lookalike(data)
    try:
        return onnx.ModelProto.FromString(bytes(data) if len(data) < SMALLEST_MAPPED_FILE else without_weights(data))
    except DecodeError as error:
        raise Malformed("cut short, damaged, nested too deeply, or not an ONNX model") from error


def _convert(proto: onnx.ModelProto, storage: Storage, merged: list[str] | None = None) -> ir.Model:
    in_order = check_structure(proto)
    if in_order and merged is not None:
        merged += merge_constants(proto.graph)
    try:
        model = ir.serde.deserialize_model(_without_maps(_without_sparse_tensors(proto)))
    except (ir.serde.SerdeError, ValueError, TypeError) as error:
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        raise Malformed(f"not a valid ONNX model: {cause}") from error
    if not model.opset_imports:  # before IR version 3, there was only opset 1
        model.opset_imports[""] = 1
    replace_tensors(model, lambda tensor: as_array_tensor(tensor, storage))
    if not in_order:
        for graph in (model.graph, *(function.graph for function in model.functions.values())):
            graph.sort()
    return model


def _without_maps(proto: onnx.ModelProto) -> onnx.ModelProto:
    """`onnx_ir` has no map type, so put a stand-in for each, in a copy."""
    if not any(map(is_or_holds_map, declared_types(proto))):
        return proto
    copy = onnx.ModelProto()
    copy.CopyFrom(proto)
    for kind in declared_types(copy):
        hide_map(kind)
    return copy


def _without_sparse_tensors(proto: onnx.ModelProto) -> onnx.ModelProto:
    """`onnx_ir` has no sparse tensors, so make them dense, in a copy."""
    if not any(_sparse_parts(proto)):
        return proto
    dense = onnx.ModelProto()
    dense.CopyFrom(proto)
    graphs, attributes = _sparse_parts(dense)
    for graph in graphs:
        graph.initializer.extend(densify(sparse) for sparse in graph.sparse_initializer)
        del graph.sparse_initializer[:]
    for attribute in attributes:
        attribute.CopyFrom(onnx.helper.make_attribute("value", densify(attribute.sparse_tensor)))
    return dense


def _sparse_parts(proto: onnx.ModelProto) -> tuple[list[onnx.GraphProto], list[onnx.AttributeProto]]:
    bodies = [body for root in (proto.graph, *proto.functions) for body in nested_bodies(root)]
    constants = [node for body in bodies for node in body.node if node.op_type == "Constant"]
    return (
        [body for body in bodies if isinstance(body, onnx.GraphProto) and body.sparse_initializer],
        [attribute for node in constants for attribute in node.attribute if attribute.HasField("sparse_tensor")],
    )
