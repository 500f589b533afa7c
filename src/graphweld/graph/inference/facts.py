"""What is known about a value, and about the operands of a node."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from graphweld.graph.plain import to_array
from graphweld.operators import Op
from graphweld.operators.shapes import PartialShape, Shape
from graphweld.operators.sizes import UnknownError

# The values of tensors up to this many elements are followed. Weights are never read.
LARGEST_CONTENT = 256


# What a rule may raise on a malformed node. Running the node reports the fault, with the real operands at hand.
RULE_ERRORS = (UnknownError, ArithmeticError, AttributeError, LookupError, TypeError, ValueError)


@dataclass(frozen=True, eq=False)
class Fact:
    """`content` holds a small tensor's values. If its type is `object`, they are sizes, or None where unknown.

    A sequence or an optional has its whole type in `container`, and `dtype` and `shape` are those of its elements.
    """

    dtype: ir.DataType | None = None
    shape: Shape | None = None
    content: np.ndarray | None = None
    container: ir.TypeProtocol | None = None

    @property
    def constant(self) -> np.ndarray | None:
        return None if self.content is None or self.content.dtype == object else self.content

    @property
    def static_shape(self) -> tuple[int, ...] | None:
        sizes = tuple(dim for dim in self.shape or () if isinstance(dim, int))
        return sizes if sizes == self.shape else None

    @staticmethod
    def of_tensor(tensor: ir.TensorProtocol) -> "Fact":
        content = None
        if tensor.size <= LARGEST_CONTENT and tensor.dtype != ir.DataType.STRING:
            content = to_array(tensor)
        return Fact(tensor.dtype, tuple(tensor.shape.numpy()), content)

    @staticmethod
    def of_array(array: np.ndarray) -> "Fact":
        return Fact(ir.DataType.from_numpy(array.dtype), array.shape, array)

    @staticmethod
    def of_type(kind: ir.TypeProtocol | None, shape: Shape | None = None) -> "Fact":
        if kind is None:
            return Fact(shape=shape)
        return Fact(kind.dtype or None, shape, container=None if isinstance(kind, ir.TensorType) else kind)


@dataclass(frozen=True)
class Call:
    """An operator with the facts about its inputs. The accessors raise `UnknownError` for what is not known."""

    op: Op
    inputs: Sequence[Fact | None]

    def attribute(self, name: str, default: Any = None) -> Any:
        return self.op.attributes.get(name, default)

    def has(self, index: int) -> bool:
        return index < len(self.inputs) and self.inputs[index] is not None

    def fact(self, index: int) -> Fact:
        return (self.inputs[index] if index < len(self.inputs) else None) or Fact()

    def shape(self, index: int = 0) -> Shape:
        shape = self.fact(index).shape
        if shape is None:
            raise UnknownError
        return shape

    def sizes(self, index: int) -> list[Any]:
        """The elements of an integer input, each a size or None."""
        fact = self.fact(index)
        if fact.content is not None:
            return fact.content.ravel().tolist()
        if fact.static_shape is None or len(fact.static_shape) > 1 or sum(fact.static_shape) > LARGEST_CONTENT:
            raise UnknownError
        return [None] * (fact.static_shape or (1,))[0]

    def listed(self, index: int) -> list[Any] | None:
        """Like `sizes`, but None for an omitted input."""
        return self.sizes(index) if self.has(index) else None


def common_shape(first: PartialShape | None, second: PartialShape | None) -> PartialShape | None:
    """What holds for a value that may have either shape."""
    if first is None or second is None or len(first) != len(second):
        return None
    return tuple(left if left == right else None for left, right in zip(first, second, strict=True))
