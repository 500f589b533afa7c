"""Tells whether a calibration table was made for a model."""

import hashlib
from collections.abc import Iterable

import numpy as np
import onnx_ir as ir
import xxhash

from graphweld.graph.plain import to_array
from graphweld.quantization.layers import as_layer


def fingerprint(model: ir.Model) -> str:
    """Hash all that decides the activations: operators, attributes, wiring and every weight.

    Give it the model as loaded, which unlike a folded one is the same on every CPU and in every release.
    Metadata, declared shapes, and the names and order of nodes do not count.
    """
    functions = [
        _digest([function.identifier(), _graph(function.graph), *map(_attribute, function.attributes.values())])
        for function in model.functions.values()
    ]
    return _digest([_graph(model.graph), sorted(functions)])


def layers_fingerprint(folded: ir.Model) -> str:
    """What tables of version 1 hold: the layers' shapes, and the high bits of 64 weights of each."""
    digest = hashlib.sha256()
    for layer in filter(None, map(as_layer, folded.graph)):
        weights = layer.stored_weights
        spread = weights.flat[:: max(weights.size // 64, 1)]
        digest.update(repr(weights.shape).encode() + (spread.view(np.uint32) >> 20).astype("<u2").tobytes())
    return digest.hexdigest()[:32]


def _digest(parts: Iterable[object]) -> str:
    return xxhash.xxh3_128_hexdigest(ascii(list(parts)).encode())


def _graph(graph: ir.Graph) -> str:
    used = {node.domain for node in graph.all_nodes()}
    opsets = {"" if domain == "ai.onnx" else domain: version for domain, version in graph.opset_imports.items()}
    return _digest(
        [
            sorted(item for item in opsets.items() if item[0] in used),
            [(value.name, value.dtype and int(value.dtype)) for value in graph.inputs],
            [value.name for value in graph.outputs],
            sorted((name, _tensor(value.const_value)) for name, value in graph.initializers.items()),
            sorted(map(_node, graph)),
        ]
    )


def _node(node: ir.Node) -> str:
    wiring = [[value.name if value else "" for value in side] for side in (node.inputs, node.outputs)]
    return _digest([node.op_identifier(), wiring, sorted(map(_attribute, node.attributes.values()))])


def _attribute(attribute: ir.Attr) -> str:
    items = attribute.value if isinstance(attribute.value, list | tuple) else [attribute.value]
    return _digest([attribute.name, attribute.ref_attr_name, *map(_item, items)])


def _item(item: object) -> object:
    if isinstance(item, ir.Graph):
        return _graph(item)
    if isinstance(item, float):  # as a file would store it
        return float(np.float32(item))
    return _tensor(item) if isinstance(item, ir.TensorProtocol) else str(item)


def _tensor(tensor: ir.TensorProtocol | None) -> str:
    if tensor is None:
        return ""
    array = to_array(tensor)
    content = array.tolist() if array.dtype.hasobject else xxhash.xxh3_128_hexdigest(array.ravel().view(np.uint8).data)
    return _digest([int(tensor.dtype), array.shape, content])
