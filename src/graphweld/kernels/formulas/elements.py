"""What an operator's formula is written with: its node, and elements that have arithmetic operators."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from graphweld.kernels.formulas.builder import FLAG, FLOAT, FormulaBuilder
from graphweld.kernels.formulas.expression import Expression
from graphweld.kernels.formulas.levels import split_reciprocal
from graphweld.kernels.formulas.operations import LOGIC, TESTS
from graphweld.kernels.kernel import Declined, input_at, required
from graphweld.kernels.nodes import Node, Value
from graphweld.operators import Op, lookup

_OPSET = 21
# These are quicker as products and square roots.
_SIMPLE_EXPONENTS = (0.5, 1, 2, 3, 4, 5, 6)


def _operator(instruction: str, swapped: bool = False) -> Callable[[Element, Element | float], Element]:
    def method(self: Element, other: Element | float) -> Element:
        return self.like(other).emit(instruction, self) if swapped else self.emit(instruction, other)

    return method


@dataclass(frozen=True, eq=False)
class Element:
    """Stands for each element of a tensor in turn. It is written with as a `Term` is."""

    builder: FormulaBuilder
    position: int

    __add__, __radd__ = _operator("Add"), _operator("Add", True)
    __sub__, __rsub__ = _operator("Sub"), _operator("Sub", True)
    __mul__, __rmul__ = _operator("Mul"), _operator("Mul", True)
    __truediv__, __rtruediv__ = _operator("Div"), _operator("Div", True)
    __and__, __or__, equals = _operator("And"), _operator("Or"), _operator("Equal")
    __gt__, __ge__ = _operator("Greater"), _operator("GreaterOrEqual")
    __lt__, __le__ = _operator("Less"), _operator("LessOrEqual")

    def __neg__(self) -> Element:
        return self.emit("Neg")

    def __pow__(self, exponent: Element | float) -> Element:
        if not isinstance(exponent, Element) and abs(exponent) in _SIMPLE_EXPONENTS:
            return self.emit("PowerOf", detail=(float(exponent),))
        return self.emit("Pow", exponent)

    def __bool__(self) -> NoReturn:
        raise TypeError("an element has no value until the kernel runs: use `where`")

    @property
    def dtype(self) -> np.dtype:
        return self.builder.dtypes[self.position]

    @property
    def number(self) -> float | None:
        """Its value, if that is one constant."""
        return self.builder.numbers.get(self.position)

    @property
    def instruction(self) -> str:
        return self.builder.instructions[self.position].op

    @property
    def inputs(self) -> list[Element]:
        return [Element(self.builder, position) for position in self.builder.instructions[self.position].inputs]

    @property
    def is_per_row(self) -> bool:
        return self.position in Expression(tuple(self.builder.instructions), ()).per_row()

    def like(self, operand: Element | float) -> Element:
        return operand if isinstance(operand, Element) else Element(self.builder, self.builder.scalar(operand))

    def emit(
        self, instruction: str, *operands: Element | float, detail: tuple = (), dtype: np.dtype = FLOAT
    ) -> Element:
        """Add an instruction of `operations.py` whose first input is this element."""
        inputs = [self.position, *(self.like(operand).position for operand in operands)]
        dtype = FLAG if instruction in TESTS or instruction in LOGIC else dtype
        return Element(self.builder, self.builder.add(instruction, *inputs, detail=detail, dtype=dtype))

    def apply(self, op_type: str, *operands: Element | float | None, **attributes: Any) -> Element:
        """Apply a standard element-wise operator that has a formula."""
        operator = lookup(op_type)
        if operator is None or operator.translate is None or not operator.elementwise:
            raise ValueError(f"{op_type} is not an element-wise operator with a native formula")
        inputs = tuple(None if operand is None else self._as_value(operand) for operand in (self, *operands))
        return operator.translate(Translation(self.builder, Node(op_type, Op(op_type, _OPSET, attributes), inputs, ())))

    def where(self, condition: Element, otherwise: Element | float = 0) -> Element:
        """This element where the condition holds."""
        return condition.emit("Where", self, otherwise, dtype=self.dtype)

    def unless(self, condition: Element, instead: Element | float = 0) -> Element:
        """This element where the condition does not hold."""
        return self.like(instead).where(condition, self)

    def in_steps_of(self, scale: Element) -> Element:
        """A quotient that rounds to the same 8-bit level as the exact one."""
        parts = split_reciprocal(scale.number or 0)
        return self.emit("Quotient", scale, *parts) if parts else self / scale

    def row_mean(self) -> Element:
        return self.emit("RowSum") / Element(self.builder, self.builder.add("columns"))

    def _as_value(self, operand: Element | float) -> Value:
        if not isinstance(operand, Element):
            return Value("a number", FLOAT, (), np.array(operand, FLOAT))
        value = Value("an element", operand.dtype, ())
        self.builder.define(value, operand.position)
        return value


class Translation:
    """A node as its operator's formula sees it. Inputs go by position."""

    def __init__(self, builder: FormulaBuilder, node: Node) -> None:
        self.op, self._builder, self._node = node.op, builder, node

    def get(self, name: str, default: Any = None) -> Any:
        return self.op.attributes.get(name, default)

    def has(self, position: int) -> bool:
        return input_at(self._node, position) is not None

    def constant(self, position: int) -> np.ndarray | None:
        return self._builder.constant_of(input_at(self._node, position))

    def rank(self, position: int) -> int:
        value = required(input_at(self._node, position))
        if value.shape is None:
            raise Declined(f"the rank of {value.name} is unknown")
        return len(value.shape)

    def read(self, position: int, *dtypes: np.dtype) -> Element:
        """An input that must be of one of `dtypes`, by default float32."""
        return Element(self._builder, self._builder.read(input_at(self._node, position), *dtypes or [FLOAT]))

    def read_any(self, position: int) -> Element:
        return Element(self._builder, self._builder.read(input_at(self._node, position)))

    def operands(self, count: int | None = None, dtype: np.dtype = FLOAT) -> list[Element]:
        """All the inputs, of which there must be `count`, or by default at least one."""
        given = len(self._node.inputs)
        if not given or count not in (None, given):
            raise self.refusal(f"has {given} inputs")
        return [self.read(position, dtype) for position in range(given)]

    def number(self, number: float) -> Element:
        return Element(self._builder, self._builder.scalar(number))

    def array(self, array: np.ndarray) -> Element:
        return Element(self._builder, self._builder.constant(array))

    def along(self, vector: np.ndarray, axis: int) -> np.ndarray:
        """The vector, shaped to broadcast along an axis of the first input."""
        rank = self.rank(0)
        if vector.ndim != 1 or not -rank <= axis < rank:
            raise self.refusal("has a per-channel constant that does not fit its input")
        return vector.reshape(-1, *[1] * (rank - 1 - axis % rank))

    def require_last_axis(self, axis: int) -> None:
        if axis != -1 and axis != self.rank(0) - 1:
            raise self.refusal("does not work along the last axis alone")

    def refusal(self, predicate: str) -> Declined:
        return Declined(f"{self._node.name} {predicate}")
