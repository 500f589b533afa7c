"""Reads the types and shapes that `prepare` wrote on the values, and writes those of new nodes."""

import itertools
from collections.abc import Iterable

import onnx_ir as ir

from graphweld.graph.copying import copy_type
from graphweld.graph.inference import NOT_NAMES, Inference
from graphweld.graph.inference.facts import Fact
from graphweld.graph.queries import constant_tensor
from graphweld.operators.sizes import Dim, Size, named

_NO_MODEL = ir.Model(ir.Graph((), (), nodes=()), ir_version=10)


def sizes_of(value: ir.Value | None) -> tuple[Dim | None, ...] | None:
    """The value's shape, if its rank is known. Two sizes are equal on every run if they compare equal, None apart."""
    if value is None:
        return None
    if value.shape is not None:
        return tuple(
            size if isinstance(size, int) else None if size.value in NOT_NAMES else named(size.value)
            for size in value.shape
        )
    if value.const_value is not None and not value.is_graph_input():
        return tuple(value.const_value.shape.numpy())
    return None


def to_shape(sizes: Iterable[Dim | None]) -> ir.Shape:
    """The reverse of `sizes_of`."""
    return ir.Shape([size.text if isinstance(size, Size) else size for size in sizes])


class Annotations(Inference):
    """Inference that starts from the annotations of a node's operands, and so needs no pass over the model."""

    def __init__(self, model: ir.Model = _NO_MODEL) -> None:
        super().__init__(model)
        self.facts.clear()
        self.fresh_names = (f"?{number}" for number in itertools.count())
        self._read: set[Dim | None] = set()

    def fact(self, value: ir.Value) -> Fact:
        if value in self.facts or constant_tensor(value) is not None:
            return super().fact(value)
        sizes = sizes_of(value)
        self._read.update(sizes or ())
        return Fact.of_type(value.type, self.complete(value, sizes))

    def add(self, node: ir.Node) -> None:
        """Annotate the node's outputs, and keep what they have already."""
        self.visit(node)
        for value in node.outputs:
            fact = self.facts[value]
            if value.type is None and fact.dtype is not None:
                value.type = copy_type(fact.container) or ir.TensorType(fact.dtype)
            if value.shape is None and fact.shape is not None:
                # The names that inference makes up here mean nothing to the rest of the model.
                value.shape = to_shape(dim if isinstance(dim, int) or dim in self._read else None for dim in fact.shape)
            if fact.content is None:
                del self.facts[value]


def typed_like(value: ir.Value, pattern: ir.Value, dtype: ir.DataType | None = None) -> ir.Value:
    """Give the value the pattern's shape, and its type unless another is named."""
    value.type = copy_type(pattern.type) if dtype is None else ir.TensorType(dtype)
    value.shape = None if pattern.shape is None else pattern.shape.copy()
    return value
