"""Swaps ONNX's map types for the opaque types that stand in for them in `onnx_ir`, and back."""

import onnx
import onnx_ir as ir

from graphweld.operators.map_types import MapType


def is_or_holds_map(kind: onnx.TypeProto) -> bool:
    return _innermost(kind).HasField("map_type")


def hide_map(kind: onnx.TypeProto) -> None:
    inner = _innermost(kind)
    if inner.HasField("map_type"):
        key, value = inner.map_type.key_type, inner.map_type.value_type.tensor_type.elem_type
        if not (key and value and {key, value} <= set(ir.DataType)):
            raise ValueError("a map must have integers or strings as keys, and single numbers or strings as values")
        inner.opaque_type.domain, inner.opaque_type.name = MapType(key, value).stand_in()


def reveal_map(kind: onnx.TypeProto) -> None:
    inner = _innermost(kind)
    if (hidden := MapType.behind(inner.opaque_type)) is not None:
        inner.map_type.key_type, inner.map_type.value_type.tensor_type.elem_type = hidden


def _innermost(kind: onnx.TypeProto) -> onnx.TypeProto:
    while (field := kind.WhichOneof("value")) in ("sequence_type", "optional_type"):
        kind = getattr(kind, field).elem_type
    return kind
