"""Values with arithmetic operators, so that a gradient rule reads like its formula."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from graphweld.graph.queries import constant_of

_BOOL, _INT64 = ir.DataType.BOOL, ir.DataType.INT64
_RESULT_TYPES = {
    **dict.fromkeys(("Equal", "Greater", "GreaterOrEqual", "IsNaN", "Less", "LessOrEqual"), _BOOL),
    **dict.fromkeys(("NonZero", "Shape", "Size"), _INT64),
}


class NoGradient(Exception):
    """Why a rule cannot differentiate its node."""


class Builder:
    """Collects new nodes, in order. They belong to no graph yet, and their values have no names."""

    def __init__(self, opset: int) -> None:
        self.opset = opset
        self.nodes: list[ir.Node] = []
        self._constants: dict[tuple[Any, ...], Term] = {}

    def constant(self, numbers: Any, dtype: ir.DataType = _INT64) -> Term:
        array = np.asarray(numbers).astype(dtype.numpy())
        key = (dtype, array.shape, array.tobytes())
        if key not in self._constants:
            self._constants[key] = self.emit("Constant", [], [dtype], {"value": ir.tensor(array)})[0]
        return self._constants[key]

    def vector(self, sizes: Sequence[Size]) -> Term:
        """Join integers, and vectors that are known only at run time, into one vector."""
        if not any(isinstance(size, Term) for size in sizes):
            return self.constant(sizes)
        first, *rest = (size if isinstance(size, Term) else self.constant([size]) for size in sizes)
        return first.apply("Concat", *rest, axis=0) if rest else first

    def emit(
        self, op_type: str, inputs: Sequence[Term | None], types: Sequence[ir.DataType], attributes: dict[str, Any]
    ) -> list[Term]:
        outputs = [ir.Value(type=ir.TensorType(dtype)) for dtype in types]
        values = [None if term is None else term.value for term in inputs]
        self.nodes.append(ir.node(op_type, values, attributes, outputs=outputs))
        return [Term(self, value) for value in outputs]


def _operator(op_type: str, swapped: bool = False) -> Any:
    def method(self: Term, other: Term | float) -> Term:
        return self.like(other).apply(op_type, self) if swapped else self.apply(op_type, other)

    return method


@dataclass(frozen=True, eq=False)
class Term:
    """A value of the model or of its gradient. Only the model's own values have inferred shapes."""

    builder: Builder
    value: ir.Value

    __add__, __radd__ = _operator("Add"), _operator("Add", True)
    __sub__, __rsub__ = _operator("Sub"), _operator("Sub", True)
    __mul__, __rmul__ = _operator("Mul"), _operator("Mul", True)
    __truediv__, __rtruediv__ = _operator("Div"), _operator("Div", True)
    __floordiv__, __rfloordiv__ = _operator("Div"), _operator("Div", True)  # For sizes, which are not negative.
    __pow__, __matmul__, __and__ = _operator("Pow"), _operator("MatMul"), _operator("And")
    __gt__, __ge__ = _operator("Greater"), _operator("GreaterOrEqual")
    __lt__, __le__ = _operator("Less"), _operator("LessOrEqual")

    def __neg__(self) -> Term:
        return self.apply("Neg")

    @property
    def dtype(self) -> ir.DataType:
        if self.value.dtype is None:
            raise NoGradient(f"the type of {self.value.name!r} is not known")
        return self.value.dtype

    @property
    def rank(self) -> int:
        if self.value.shape is None:
            raise NoGradient(f"the rank of {self.value.name!r} is not known. Give the model's inputs shapes")
        return len(self.value.shape)

    @property
    def constant(self) -> np.ndarray | None:
        return constant_of(self.value)

    def size(self, axis: int) -> Size:
        known = None if self.value.shape is None else self.value.shape[axis]
        if isinstance(known, int):
            return known
        return self.apply("Shape", start=axis, **({} if axis == -1 else {"end": axis + 1}))

    def sizes(self) -> list[Size]:
        return [self.size(axis) for axis in range(self.rank)]

    def shape(self) -> Term:
        static = self.value.shape is not None and self.value.shape.is_static()
        return self.builder.vector(self.sizes()) if static else self.apply("Shape")

    def like(self, operand: Operand) -> Term:
        """A number as a constant of this term's type, and a list as a vector of sizes."""
        if isinstance(operand, Term):
            return operand
        if isinstance(operand, Sequence):
            return self.builder.vector(operand)
        return self.builder.constant(operand, self.dtype)

    def apply(self, op_type: str, *operands: Operand | None, **attributes: Any) -> Term:
        """Add a node whose first input is this term."""
        inputs = [self, *(None if operand is None else self.like(operand) for operand in operands)]
        return self.builder.emit(op_type, inputs, [_RESULT_TYPES.get(op_type) or self.dtype], attributes)[0]

    def cast(self, dtype: ir.DataType) -> Term:
        return self if dtype == self.dtype else self.builder.emit("Cast", [self], [dtype], {"to": int(dtype)})[0]

    def equals(self, other: Term | float) -> Term:
        return self.apply("Equal", other)

    def where(self, condition: Term, otherwise: Term | float = 0) -> Term:
        """This term where the condition holds."""
        return self.builder.emit("Where", [condition, self, self.like(otherwise)], [self.dtype], {})[0]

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
        return self if list(order) == sorted(order) else self.apply("Transpose", perm=list(order))

    def reduce(self, op_type: str, axes: Sequence[int] | Term, keep: bool = True) -> Term:
        """Reduce along `axes`. An empty list, unlike in ONNX, means none."""
        if isinstance(axes, Term):
            return self.apply(op_type, axes, keepdims=int(keep), noop_with_empty_axes=1)
        if not axes:
            return self
        if op_type == "ReduceSum" or self.builder.opset >= 18:
            return self.apply(op_type, list(axes), keepdims=int(keep))
        return self.apply(op_type, axes=list(axes), keepdims=int(keep))

    def sum(self, axes: Sequence[int] | Term, keep: bool = True) -> Term:
        return self.reduce("ReduceSum", axes, keep)

    def mean(self, axes: Sequence[int]) -> Term:
        return self.reduce("ReduceMean", axes)


# A size is an integer where shape inference knows it, and otherwise a vector of one element.
Size = int | Term
Operand = Term | float | Sequence[Size]
