"""Turns nodes into the plain data that operators and kernels work on."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from graphweld.errors import GraphweldError
from graphweld.operators.op import Op
from graphweld.operators.versions import Feature, current

_Type = ir.AttributeType
_LISTS = (_Type.INTS, _Type.FLOATS, _Type.STRINGS)


def to_op(node: ir.Node, references: Mapping[str, ir.Attr] | None = None) -> Op:
    """Return the node's operator and attributes, in the current form whatever its operator set.

    For a node in a function, `references` holds the attributes of the call.
    """
    written = Op(node.op_type, opset_of(node), attributes_of(node, references), len(node.outputs), node.domain)
    try:
        return current(written)
    except ValueError as error:
        raise GraphweldError(f"node {node.name!r} ({node.op_type}): {error}") from None


def attributes_of(node: ir.Node, references: Mapping[str, ir.Attr] | None = None) -> dict[str, Any]:
    """Return the attributes as they are written, less those that are graphs."""
    attributes = {}
    for name, attribute in node.attributes.items():
        if references and attribute.ref_attr_name is not None:
            attribute = references.get(attribute.ref_attr_name, attribute)
        if attribute.type not in (_Type.GRAPH, _Type.GRAPHS) and attribute.value is not None:
            attributes[name] = _plain_value(attribute)
    return attributes


def allows(node: ir.Node, feature: Feature) -> bool:
    """Whether a new node beside this one may use the feature."""
    return opset_of(node, "") >= feature


def opset_of(node: ir.Node, domain: str | None = None) -> int:
    """Return the version of the operator set that gives the node its meaning, or of `domain` where the node is.

    A control-flow body knows its operator sets once `share_opsets` has run, as it does in
    `copy_model`, `infer_shapes` and `prepare`.
    """
    imports = {} if node.graph is None else node.graph.opset_imports
    domain = node.domain if domain is None else domain
    version = imports.get(domain, node.version if domain == node.domain else None)
    if version is None and domain == "":
        version = imports.get("ai.onnx")
    if version is None:
        domain = domain or "ai.onnx"
        raise GraphweldError(
            f"node {node.name!r} ({node.op_type}) is of operator set {domain!r}, which is not imported"
        )
    return version


def to_array(tensor: ir.TensorProtocol) -> np.ndarray:
    """Return a tensor's values, without a copy where possible. Strings become `str` objects."""
    if tensor.dtype != ir.DataType.STRING:
        return np.asarray(tensor.numpy())
    items = tensor.string_data() if hasattr(tensor, "string_data") else tensor.numpy().ravel()
    return np.array([_text(item) for item in items], dtype=object).reshape(tensor.shape.numpy())


def to_tensor(array: np.ndarray) -> ir.TensorProtocol:
    """The reverse of `to_array`. A view stays a view."""
    if array.dtype.kind not in "OSU":
        return ir.Tensor(array)
    items = [item if isinstance(item, bytes) else item.encode("utf-8", "surrogateescape") for item in array.flat]
    return ir.StringTensor(items, shape=ir.Shape(array.shape))


def _plain_value(attribute: ir.Attr) -> Any:
    if attribute.type == _Type.TENSOR:
        return to_array(attribute.value)
    if attribute.type == _Type.TENSORS:
        return tuple(to_array(tensor) for tensor in attribute.value)
    if attribute.type in _LISTS:
        items = tuple(attribute.value)
        return tuple(map(_text, items)) if attribute.type == _Type.STRINGS and bytes in map(type, items) else items
    return _text(attribute.value)


def _text(item: Any) -> Any:
    return item.decode("utf-8", "surrogateescape") if isinstance(item, bytes) else item
