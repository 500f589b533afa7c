"""Values with arithmetic operators, so that a rule reads like its formula."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from graphweld.operators.dtypes import ElementType
from graphweld.operators.sizes import Dim, UnknownError

if TYPE_CHECKING:
    import onnx_ir as ir

    from graphweld.graph.building import Builder


_ARITHMETIC = ("Add", "Div", "Mul", "Sub")


class Arithmetic:
    """Python's operators for a value that can `apply` ONNX's. A number takes the type of the value beside it."""

    __array_ufunc__ = None  # NumPy then leaves `array * term` to the term

    def apply(self, op_type: str, *operands: Any, **attributes: Any) -> Self:
        raise NotImplementedError

    def like(self, operand: Any) -> Self:
        raise NotImplementedError

    def __add__(self, other: Self | float) -> Self:
        return self.apply("Add", other)

    def __radd__(self, other: float) -> Self:
        return self.like(other).apply("Add", self)

    def __sub__(self, other: Self | float) -> Self:
        return self.apply("Sub", other)

    def __rsub__(self, other: float) -> Self:
        return self.like(other).apply("Sub", self)

    def __mul__(self, other: Self | float) -> Self:
        return self.apply("Mul", other)

    def __rmul__(self, other: float) -> Self:
        return self.like(other).apply("Mul", self)

    def __truediv__(self, other: Self | float) -> Self:
        return self.apply("Div", other)

    def __rtruediv__(self, other: float) -> Self:
        return self.like(other).apply("Div", self)

    def __pow__(self, other: Self | float) -> Self:
        return self.apply("Pow", other)

    def __matmul__(self, other: Self | float) -> Self:
        return self.apply("MatMul", other)

    def __and__(self, other: Self | float) -> Self:
        return self.apply("And", other)

    def __or__(self, other: Self | float) -> Self:
        return self.apply("Or", other)

    def __gt__(self, other: Self | float) -> Self:
        return self.apply("Greater", other)

    def __ge__(self, other: Self | float) -> Self:
        return self.apply("GreaterOrEqual", other)

    def __lt__(self, other: Self | float) -> Self:
        return self.apply("Less", other)

    def __le__(self, other: Self | float) -> Self:
        return self.apply("LessOrEqual", other)

    def __neg__(self) -> Self:
        return self.apply("Neg")

    def __abs__(self) -> Self:
        return self.apply("Abs")

    def __invert__(self) -> Self:
        return self.apply("Not")

    # For sizes, which are not negative.
    __floordiv__, __rfloordiv__ = __truediv__, __rtruediv__


class Term(Arithmetic):
    """A value, and the builder that makes the nodes of whatever is computed from it."""

    def __init__(self, builder: Builder, value: ir.Value) -> None:
        self.builder, self.value = builder, value

    def __bool__(self) -> bool:
        if self.is_condition:
            raise TypeError("a condition has no value until the model runs. Use `where`")
        return True

    @property
    def is_condition(self) -> bool:
        with contextlib.suppress(UnknownError):
            return self.dtype == ElementType.BOOL
        return False

    @property
    def dtype(self) -> ir.DataType:
        return self.builder.dtype(self.value)

    @property
    def rank(self) -> int:
        return len(self.builder.shape(self.value))

    @property
    def dims(self) -> tuple[Dim, ...] | None:
        """What is known of its shape before it runs. Two sizes that compare equal are equal on every run."""
        with contextlib.suppress(UnknownError):
            return self.builder.shape(self.value)
        return None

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
        refuse_truth_value(operand)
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
        if op_type in _ARITHMETIC and len(operands) == 1:
            self, *others = _as_numbers(self, operands[0])
            operands = tuple(others)
        inputs = [self, *(self._operand(op_type, position, item) for position, item in enumerate(operands, 1))]
        return [Term(self.builder, value) for value in self.builder.ops(op_type, inputs, count, **attributes)]  # type: ignore[arg-type]

    def _operand(self, op_type: str, position: int, item: Any) -> Any:
        # A list of plain numbers stays one, as an old operator set may want it for an attribute.
        if item is None or _is_plain_list(item):
            return item
        if isinstance(item, int | np.integer | np.ndarray) and self.builder.takes_indices(op_type, position):
            return self.builder.constant(np.asarray(item).astype(np.int64, casting="same_kind"))
        return self.like(item)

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


def _as_numbers(term: Term, other: Operand | None) -> tuple[Term, Operand | None]:
    """As in NumPy, a condition counts as 0 or 1."""
    if isinstance(other, Term) and other.is_condition != term.is_condition:
        return (term.cast(other.dtype), other) if term.is_condition else (term, other.cast(term.dtype))
    if term.is_condition:
        raise TypeError("arithmetic on a condition needs a term of numbers beside it. Use `where`")
    return term, other


def refuse_truth_value(operand: object) -> None:
    """`==` on terms gives one, which would pass for a constant."""
    if isinstance(operand, bool):
        raise TypeError("a term cannot be combined with True or False. To compare terms, use `equals`")


def _is_plain_list(operand: Operand) -> bool:
    return isinstance(operand, Sequence) and not any(isinstance(item, Term) for item in operand)


# A size is an integer where shape inference knows it, and otherwise a vector of one element.
Count = int | Term
Operand = Term | float | Sequence[Count]
