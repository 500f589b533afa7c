"""What is known about a value, and about the operands of a node."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from graphweld.graph.plain import to_array
from graphweld.operators import Op
from graphweld.operators.sizes import Dim, UnknownError, broadcast

# The values of tensors up to this many elements are followed. Weights are never read.
LARGEST_CONTENT = 256

Shape = tuple[Dim, ...]
# What a rule gives: None stands for a size about which nothing is known.
PartialShape = Sequence[Dim | None]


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

    def listed(self, name: str, index: int) -> list[Any] | None:
        """A list that is an attribute in old operator sets and an input in new ones. None if it is absent."""
        if name in self.op.attributes:
            return list(self.op.attributes[name])
        return self.sizes(index) if self.has(index) else None


ShapeRule = Callable[[Call], Sequence[PartialShape | None]]
SHAPE_RULES: dict[str, ShapeRule] = {}


def shape_rule(*op_types: str) -> Callable[[Callable[[Call], PartialShape]], None]:
    """Register a function that gives the one shape of all an operator's outputs."""

    def register(rule: Callable[[Call], PartialShape]) -> None:
        shapes_rule(*op_types)(lambda call: [rule(call)] * call.op.output_count)

    return register


def shapes_rule(*op_types: str) -> Callable[[ShapeRule], None]:
    """Register a function that gives a shape for each output."""
    return lambda rule: SHAPE_RULES.update(dict.fromkeys(op_types, rule))


def axis_in(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise ValueError(f"axis {axis} is out of range for rank {rank}")
    return axis % rank


def broadcast_shapes(*shapes: Shape) -> Shape:
    rank = max(map(len, shapes))
    result: list[Dim] = [1] * rank
    for shape in shapes:
        for axis, dim in enumerate(shape, rank - len(shape)):
            result[axis] = broadcast(result[axis], dim)
    return tuple(result)


def common_shape(first: PartialShape | None, second: PartialShape | None) -> PartialShape | None:
    """What holds for a value that may have either shape."""
    if first is None or second is None or len(first) != len(second):
        return None
    return tuple(left if left == right else None for left, right in zip(first, second, strict=True))
