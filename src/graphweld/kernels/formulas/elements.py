"""What an operator's formula is written with: its node, and elements that have arithmetic operators."""

from __future__ import annotations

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
from graphweld.operators.terms import Arithmetic, refuse_truth_value

_OPSET = 21
_ON_NUMBERS = ("Abs", "Add", "Div", "Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Mul", "Neg", "Sub")
# These are quicker as products and square roots.
_SIMPLE_EXPONENTS = (0.5, 1, 2, 3, 4, 5, 6)


@dataclass(frozen=True, eq=False)
class Element(Arithmetic):
    """Stands for each element of a tensor in turn. It is written with as a `Term` is."""

    builder: FormulaBuilder
    position: int

    def __pow__(self, exponent: Element | float) -> Element:
        if not isinstance(exponent, Element) and abs(exponent) in _SIMPLE_EXPONENTS:
            return self._as_number().emit("PowerOf", detail=(float(exponent),))
        return self._as_number().emit("Pow", self.like(exponent)._as_number())

    def __bool__(self) -> NoReturn:
        raise TypeError("a term has no value until the model runs. Use `where`")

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

    def depends_on(self, other: Element) -> bool:
        return other.position in Expression(tuple(self.builder.instructions), ()).ancestors([self.position])

    def like(self, operand: Element | float) -> Element:
        refuse_truth_value(operand)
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
        if op_type in _ON_NUMBERS or op_type in LOGIC:
            convert = Element._as_condition if op_type in LOGIC else Element._as_number
            first, *rest = (convert(self.like(operand)) for operand in (self, *operands) if operand is not None)
            return first.emit(op_type, *rest)
        operator = lookup(op_type)
        if operator is None or operator.translate is None or not operator.elementwise:
            raise ValueError(f"{op_type} is not an element-wise operator with a native formula")
        inputs = tuple(None if operand is None else self._as_value(operand) for operand in (self, *operands))
        return operator.translate(Translation(self.builder, Node(op_type, Op(op_type, _OPSET, attributes), inputs, ())))

    def equals(self, other: Element | float) -> Element:
        return self.apply("Equal", other)

    def where(self, condition: Element, otherwise: Element | float = 0) -> Element:
        """This element where the condition holds."""
        chosen, other = self, self.like(otherwise)
        if chosen.dtype != other.dtype:
            chosen, other = chosen._as_number(), other._as_number()
        return condition._as_condition().emit("Where", chosen, other, dtype=chosen.dtype)

    def unless(self, condition: Element, instead: Element | float = 0) -> Element:
        """This element where the condition does not hold."""
        return self.like(instead).where(condition, self)

    def in_steps_of(self, scale: Element) -> Element:
        """A quotient that rounds to the same 8-bit level as the exact one."""
        parts = split_reciprocal(scale.number or 0)
        return self.emit("Quotient", scale, *parts) if parts else self / scale

    def row_mean(self) -> Element:
        return self.emit("RowSum") / Element(self.builder, self.builder.add("columns"))

    def _as_number(self) -> Element:
        return self.emit("ToFloat") if self.dtype == FLAG else self

    def _as_condition(self) -> Element:
        return self if self.dtype == FLAG else self.emit("ToBool")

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
