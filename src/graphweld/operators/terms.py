"""Values with arithmetic operators, so that a rule reads like its formula."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from graphweld.operators.sizes import UnknownError

if TYPE_CHECKING:
    import onnx_ir as ir

    from graphweld.graph.building import Builder


def _operator(op_type: str, swapped: bool = False) -> Callable[[Term, Term | float], Term]:
    def method(self: Term, other: Term | float) -> Term:
        return self.like(other).apply(op_type, self) if swapped else self.apply(op_type, other)

    return method


@dataclass(frozen=True, eq=False)
class Term:
    """A value, and the builder that makes the nodes of whatever is computed from it."""

    builder: Builder
    value: ir.Value

    __add__, __radd__ = _operator("Add"), _operator("Add", True)
    __sub__, __rsub__ = _operator("Sub"), _operator("Sub", True)
    __mul__, __rmul__ = _operator("Mul"), _operator("Mul", True)
    __truediv__, __rtruediv__ = _operator("Div"), _operator("Div", True)
    __floordiv__, __rfloordiv__ = _operator("Div"), _operator("Div", True)  # For sizes, which are not negative.
    __pow__, __matmul__ = _operator("Pow"), _operator("MatMul")
    __and__, __or__ = _operator("And"), _operator("Or")
    __gt__, __ge__ = _operator("Greater"), _operator("GreaterOrEqual")
    __lt__, __le__ = _operator("Less"), _operator("LessOrEqual")

    def __neg__(self) -> Term:
        return self.apply("Neg")

    @property
    def dtype(self) -> ir.DataType:
        return self.builder.dtype(self.value)

    @property
    def rank(self) -> int:
        return len(self.builder.shape(self.value))

    @property
    def constant(self) -> np.ndarray | None:
        return self.builder.array_of(self.value)

    def size(self, axis: int) -> Count:
        with contextlib.suppress(UnknownError):
            return self.builder.fixed_size(self.value, axis)
        return Term(self.builder, self.builder.size(self.value, axis))

    def sizes(self) -> list[Count]:
        return [self.size(axis) for axis in range(self.rank)]

    def shape(self) -> Term:
        with contextlib.suppress(UnknownError):
            return self.like([self.builder.fixed_size(self.value, axis) for axis in range(self.rank)])
        return self.apply("Shape")

    def like(self, operand: Operand) -> Term:
        """A number as a constant of this term's type, and a list as a vector of sizes."""
        if isinstance(operand, Term):
            return operand
        if isinstance(operand, Sequence):
            parts = [part.value if isinstance(part, Term) else int(part) for part in operand]
            return Term(self.builder, self.builder.sizes(parts))
        return Term(self.builder, self.builder.scalar(operand, self.value))

    def integers(self, numbers: int | Sequence[int]) -> Term:
        """An int64 constant."""
        return Term(self.builder, self.builder.constant(np.array(numbers, np.int64)))

    def apply(self, op_type: str, *operands: Operand | None, **attributes: Any) -> Term:
        """Add a node whose first input is this term."""
        return self.apply_all(op_type, *operands, count=1, **attributes)[0]

    def apply_all(self, op_type: str, *operands: Operand | None, count: int, **attributes: Any) -> list[Term]:
        """Like `apply`, for a node with `count` outputs."""
        # A list of plain numbers stays one, as an old operator set may want it for an attribute.
        inputs = [self, *(item if item is None or _is_plain_list(item) else self.like(item) for item in operands)]
        return [Term(self.builder, value) for value in self.builder.ops(op_type, inputs, count, **attributes)]  # type: ignore[arg-type]

    def cast(self, dtype: int) -> Term:
        return Term(self.builder, self.builder.cast(self.value, dtype))

    def equals(self, other: Term | float) -> Term:
        return self.apply("Equal", other)

    def where(self, condition: Term, otherwise: Term | float = 0) -> Term:
        """This term where the condition holds."""
        return condition.apply("Where", self, self.like(otherwise))

    def unless(self, condition: Term, instead: Term | float = 0) -> Term:
        """This term where the condition does not hold."""
        return self.like(instead).where(condition, self)

    def full(self, number: float, shape: Operand | None = None) -> Term:
        """A tensor of this term's type and, by default, its shape."""
        return self.like(number).apply("Expand", self.shape() if shape is None else shape)

    def reshape(self, shape: Operand) -> Term:
        """In `shape`, a zero is a size of zero. A -1 must not stand beside a size that may be zero."""
        return self.apply("Reshape", shape, allowzero=1)

    def transpose(self, *order: int) -> Term:
        return Term(self.builder, self.builder.transpose(self.value, order))

    def reduce(self, op_type: str, axes: Sequence[int] | Term, keep: bool = True) -> Term:
        """Reduce along `axes`. An empty list, unlike in ONNX, means none."""
        if isinstance(axes, Term):
            return self.apply(op_type, axes, keepdims=int(keep), noop_with_empty_axes=1)
        return self.apply(op_type, list(axes), keepdims=int(keep)) if axes else self

    def sum(self, axes: Sequence[int] | Term, keep: bool = True) -> Term:
        return self.reduce("ReduceSum", axes, keep)

    def mean(self, axes: Sequence[int]) -> Term:
        return self.reduce("ReduceMean", axes)


def _is_plain_list(operand: Operand) -> bool:
    return isinstance(operand, Sequence) and not any(isinstance(item, Term) for item in operand)


# A size is an integer where shape inference knows it, and otherwise a vector of one element.
Count = int | Term
Operand = Term | float | Sequence[Count]
