"""Finds the convolutions and dense layers, and gives their weights one layout."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from graphweld.errors import GraphweldError
from graphweld.graph.queries import constant_of, input_at, is_constant, is_op


@dataclass(frozen=True)
class Layer:
    """A Conv, MatMul or Gemm whose second input is a float32 constant."""

    node: ir.Node
    data: ir.Value
    stored_weights: np.ndarray

    @property
    def name(self) -> str:
        return self.node.name or ""

    @property
    def is_dense(self) -> bool:
        return self.node.op_type != "Conv"

    @property
    def data_axis(self) -> int:
        """The axis of the channels of the input."""
        return -1 if self.is_dense else 1

    @property
    def weight_axis(self) -> int:
        """The axis of the stored weights that runs over output channels."""
        return 1 if self.is_dense and not self.node.attributes.get_int("transB", 0) else 0

    @property
    def groups(self) -> int:
        return self.node.attributes.get_int("group", 1)

    @property
    def is_depthwise(self) -> bool:
        return self.groups > 1 and self.stored_weights.shape[1] == 1

    @property
    def input_channels(self) -> int:
        return self.stored_weights.shape[1 - self.weight_axis] * self.groups

    def rows(self) -> np.ndarray:
        """Return the weights as a matrix with a row for each output channel."""
        if not np.isfinite(self.stored_weights).all():
            raise GraphweldError(f"cannot quantize node {self.name!r}: its weights hold NaN or infinity")
        weights = self.stored_weights.T if self.weight_axis else self.stored_weights
        return weights.reshape(len(weights), -1)

    def as_stored(self, rows: np.ndarray) -> np.ndarray:
        """Undo `rows`."""
        return np.ascontiguousarray(rows.T if self.weight_axis else rows.reshape(self.stored_weights.shape))

    def respond(self, rows: np.ndarray, channels: np.ndarray) -> np.ndarray:
        """Return what these weights make of an input that holds one number throughout each channel."""
        per_group = self.input_channels // self.groups
        taps = rows.reshape(self.groups, len(rows) // self.groups, per_group, -1).sum(axis=3)
        product = np.einsum("goi,gi->go", taps, channels.reshape(self.groups, per_group))
        return product.ravel() * self.node.attributes.get_float("alpha", 1.0)

    def bias_place(self) -> tuple[ir.Node, int] | None:
        """Return the node and the input that hold a constant bias, which for a MatMul is the Add after it."""
        if self.node.op_type != "MatMul":
            plain = self.node.attributes.get_float("beta", 1.0) == 1.0
            return (self.node, 2) if plain and self._is_bias(input_at(self.node, 2)) else None
        product = self.node.outputs[0]
        uses = list(product.uses())
        if len(uses) != 1 or product.is_graph_output() or not is_op(uses[0].node, "Add"):
            return None
        add, other = uses[0].node, 1 - uses[0].idx
        return (add, other) if self._is_bias(add.inputs[other]) else None

    def _is_bias(self, value: ir.Value | None) -> bool:
        bias, channels = constant_of(value), self.stored_weights.shape[self.weight_axis]
        return bias is not None and bias.ndim > 0 and bias.size == bias.shape[-1] == channels


def as_layer(node: ir.Node) -> Layer | None:
    if not is_op(node, "Conv", "MatMul", "Gemm") or node.attributes.get_int("transA"):
        return None
    data, weights = node.inputs[0], constant_of(node.inputs[1])
    if data is None or is_constant(data) or weights is None or weights.dtype != np.float32 or weights.size == 0:
        return None
    return Layer(node, data, weights) if node.op_type == "Conv" or weights.ndim == 2 else None


def is_embedding(node: ir.Node) -> bool:
    """Whether the node looks up rows of a constant, finite float32 matrix."""
    if not is_op(node, "Gather") or node.attributes.get_int("axis", 0) != 0:
        return False
    table = constant_of(node.inputs[0])
    if table is None or table.dtype != np.float32 or table.ndim != 2:
        return False
    return table.size > 0 and bool(np.isfinite(table).all())
