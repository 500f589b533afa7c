"""Finds the matrices that products and embeddings read."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from graphweld.graph.plain import to_array
from graphweld.graph.queries import constant_tensor, is_op, producer_of
from graphweld.runtime.streams.counters import COUNTERS

_TYPES = (ir.DataType.FLOAT, ir.DataType.FLOAT16)
_VIEWS = ("Cast", "Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze")
# Of the mean. A small gain is often there to tame a loud channel.
_LEAST_IMPORTANCE = 0.1
# The position of the gain among each norm's inputs.
_GAINS = {
    "LayerNormalization": 1,
    "RMSNormalization": 1,
    "SimplifiedLayerNormalization": 1,
    "SkipLayerNormalization": 2,
    "SkipSimplifiedLayerNormalization": 2,
}


@dataclass(frozen=True)
class Site:
    """A node and its weights, which have a row for each output of a product, or for each entry of a table."""

    node: ir.Node
    source: ir.Value
    tensor: ir.TensorProtocol
    transposed: bool

    @property
    def is_table(self) -> bool:
        return self.node.op_type == "Gather"

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.tensor.shape.numpy())[:: -1 if self.transposed else 1]

    def matrix(self) -> np.ndarray:
        return to_array(self.tensor).T if self.transposed else to_array(self.tensor)


def find_site(node: ir.Node) -> Site | None:
    if is_op(node, "MatMul", "Gemm"):
        value, transposed = node.inputs[1], not node.attributes.get_int("transB", 0)
    elif is_op(node, "Gather") and node.attributes.get_int("axis", 0) in (0, -2):
        value, transposed = node.inputs[0], False
    else:
        return None
    while (view := producer_of(value, "Transpose", "Identity")) is not None:
        transposed ^= view.op_type == "Transpose" and tuple(view.attributes.get_ints("perm", (1, 0))) == (1, 0)
        value = view.inputs[0]
    tensor = _weights_of(value)
    if value is None or tensor is None or len(tensor.shape) != 2 or tensor.dtype not in _TYPES or not tensor.size:
        return None
    return Site(node, value, tensor, transposed)


def _weights_of(value: ir.Value | None) -> ir.TensorProtocol | None:
    """Some exporters list every weight among the inputs."""
    return value.const_value if value is not None and value.is_initializer() else constant_tensor(value)


def is_indexed_by_tokens(site: Site) -> bool:
    """A table of positions or of rotary angles is indexed by something else, and needs its precision."""
    index = site.node.inputs[1]
    while (view := producer_of(index, *_VIEWS)) is not None:
        index = view.inputs[0]
    return index is not None and index.is_graph_input() and index.name not in COUNTERS


def chooses_experts(site: Site) -> bool:
    readers = list(site.node.outputs[0].consumers())
    while len(readers) == 1 and is_op(readers[0], "Add", "Softmax", "Sigmoid", *_VIEWS):
        readers = list(readers[0].outputs[0].consumers())
    return any(reader.op_type in ("MoE", "QMoE", "TopK") for reader in readers) and site.shape[0] <= 1024


def importance_of(site: Site) -> np.ndarray | None:
    """How large each channel of a product's input tends to be, as far as the gain of a norm before it tells."""
    value = None if site.is_table or site.node.attributes.get_int("transA") else site.node.inputs[0]
    while (view := producer_of(value, "Gather", "Slice", *_VIEWS)) is not None:
        value = view.inputs[0]
    norm = producer_of(value)
    if norm is None or value is not norm.outputs[0]:
        return None
    positions = (0, 1) if is_op(norm, "Mul") else [_GAINS[norm.op_type]] if norm.op_type in _GAINS else ()
    for tensor in (_weights_of(norm.inputs[position]) for position in positions):
        if tensor is not None and tensor.shape.numpy() == site.shape[1:]:
            squares = np.square(to_array(tensor).astype(np.float64))
            if 0 < squares.mean() < np.inf:
                return (squares / squares.mean() + _LEAST_IMPORTANCE).astype(np.float32)
    return None
