"""Cuts the weights out of a serialized model, so that protobuf never copies them.

Each large tensor is rewritten as external data that points back into the same file.
"""

from collections.abc import Iterator
from typing import NamedTuple

import onnx

from graphweld.formats.onnx import SAME_FILE, Malformed

_WORTH_MAPPING = 16 * 1024
_DEEPEST = 100  # protobuf's own limit
_VARINT, _FIXED64, _SIZED, _FIXED32 = 0, 1, 2, 5
_DATA_TYPE, _FLOAT_DATA, _RAW_DATA = 2, 4, 9
# For each kind of message, the fields that can lead to a tensor. Numbers are from onnx.proto.
_CHILDREN = {
    "model": {7: "graph", 25: "function"},
    "function": {7: "node"},
    "graph": {1: "node", 5: "tensor"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph", 10: "tensor", 11: "graph"},
}


class _Field(NamedTuple):
    number: int
    sized: bool
    start: int
    body: int
    end: int


def without_weights(data: memoryview) -> bytes:
    return _rewrite(data, 0, len(data), "model", 0)


def _rewrite(data: memoryview, start: int, end: int, kind: str, depth: int) -> bytes:
    if depth > _DEEPEST:
        raise Malformed("its graphs are nested too deeply")
    if kind == "tensor":
        return _rewrite_tensor(data, start, end)
    parts: list[bytes | memoryview] = []
    for field in _fields(data, start, end):
        if field.end - field.body >= _WORTH_MAPPING and (child := _CHILDREN[kind].get(field.number)):
            body = _rewrite(data, field.body, field.end, child, depth + 1)
            parts += data[start : field.start], _varint(field.number << 3 | _SIZED), _varint(len(body)), body
            start = field.end
    return b"".join([*parts, data[start:end]])


def _rewrite_tensor(data: memoryview, start: int, end: int) -> bytes:
    fields = list(_fields(data, start, end))
    stores = [field for field in fields if field.number in (_FLOAT_DATA, _RAW_DATA)]
    if len(stores) != 1 or not stores[0].sized:
        return bytes(data[start:end])
    (store,) = stores
    types = [data[field.body] for field in fields if field.number == _DATA_TYPE and not field.sized]
    if store.number == _FLOAT_DATA and types != [onnx.TensorProto.FLOAT]:  # only then is it the same as raw data
        return bytes(data[start:end])
    pointer = onnx.TensorProto(data_location=onnx.TensorProto.EXTERNAL)
    for key, value in ("location", SAME_FILE), ("offset", store.body), ("length", store.end - store.body):
        pointer.external_data.add(key=key, value=str(value))
    return b"".join([data[start : store.start], data[store.end : end], pointer.SerializeToString()])


def _fields(data: memoryview, start: int, end: int) -> Iterator[_Field]:
    while start < end:
        tag, body = _read_varint(data, start, end)
        encoding = tag & 7
        if tag < 8 or encoding not in (_VARINT, _FIXED64, _SIZED, _FIXED32):
            raise Malformed("not an ONNX model, or a damaged one")
        if encoding == _VARINT:
            _, stop = _read_varint(data, body, end)
        elif encoding == _SIZED:
            length, body = _read_varint(data, body, end)
            stop = body + length
        else:
            stop = body + (8 if encoding == _FIXED64 else 4)
        if stop > end:
            raise Malformed("cut short, or not an ONNX model")
        yield _Field(tag >> 3, encoding == _SIZED, start, body, stop)
        start = stop


def _read_varint(data: memoryview, start: int, end: int) -> tuple[int, int]:
    value = shift = 0
    for position in range(start, min(end, start + 10)):
        byte = data[position]
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value, position + 1
        shift += 7
    raise Malformed("cut short, or not an ONNX model")


def _varint(value: int) -> bytes:
    encoded = bytearray()
    while value >= 0x80:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*encoded, value])
