"""Scalars and vectors with Python's operators. Numbers and scalars widen to fit the other operand."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from llvmlite import ir

BOOL, I8, I16, I32, I64 = (ir.IntType(bits) for bits in (1, 8, 16, 32, 64))
F32, F64 = ir.FloatType(), ir.DoubleType()


class _BFloatType(ir.Type):  # type: ignore[misc]
    """LLVM has it, and llvmlite does not. It is only passed to instructions."""

    def _to_string(self) -> str:
        return "bfloat"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _BFloatType)

    def __hash__(self) -> int:
        return hash(_BFloatType)


BF16 = _BFloatType()


def bits_of(element: ir.Type) -> int:
    return element.width if isinstance(element, ir.IntType) else 32 if element == F32 else 64


def element_of(dtype: np.dtype) -> ir.Type:
    """Floats narrower than float32 are integers of their width, for the routine to widen."""
    return F32 if dtype == np.float32 else F64 if dtype == np.float64 else ir.IntType(8 * dtype.itemsize)


def call_intrinsic(builder: ir.IRBuilder, name: str, result: ir.Type, *arguments: ir.Value) -> "Term":
    function = builder.module.globals.get(name)
    if function is None:
        function = ir.Function(builder.module, ir.FunctionType(result, [item.type for item in arguments]), name)
    return Term(builder, builder.call(function, arguments))


def _arithmetic(on_integers: str, on_floats: str = "", swapped: bool = False) -> Callable[["Term", Any], "Term"]:
    def apply(self: "Term", other: Any) -> "Term":
        left, right = self.match(other)
        emit = getattr(self.builder, on_floats if left.is_float else on_integers)
        return Term(self.builder, emit(right.raw, left.raw) if swapped else emit(left.raw, right.raw))

    return apply


def _comparison(operator: str) -> Callable[["Term", Any], "Term"]:
    def apply(self: "Term", other: Any) -> "Term":
        left, right = self.match(other)
        floats = self.builder.fcmp_unordered if operator == "!=" else self.builder.fcmp_ordered
        return Term(
            self.builder, (floats if left.is_float else self.builder.icmp_signed)(operator, left.raw, right.raw)
        )

    return apply


class Term:
    """Integers are signed, except that `//` and `%` take both sides to be positive."""

    def __init__(self, builder: ir.IRBuilder, raw: ir.Value) -> None:
        self.builder, self._raw, self.type = builder, raw, raw.type

    @property
    def raw(self) -> ir.Value:
        return self._raw

    @property
    def lanes(self) -> int:
        """Zero for a scalar."""
        return int(self.type.count) if isinstance(self.type, ir.VectorType) else 0

    @property
    def element(self) -> ir.Type:
        return self.type.element if self.lanes else self.type

    @property
    def is_float(self) -> bool:
        return not isinstance(self.element, ir.IntType)

    @property
    def suffix(self) -> str:
        """How an intrinsic's name spells this type."""
        scalar = f"{'f' if self.is_float else 'i'}{bits_of(self.element)}"
        return f"v{self.lanes}{scalar}" if self.lanes else scalar

    __add__ = __radd__ = _arithmetic("add", "fadd")
    __mul__ = __rmul__ = _arithmetic("mul", "fmul")
    __sub__, __rsub__ = _arithmetic("sub", "fsub"), _arithmetic("sub", "fsub", swapped=True)
    __truediv__, __rtruediv__ = _arithmetic("", "fdiv"), _arithmetic("", "fdiv", swapped=True)
    __floordiv__, __mod__ = _arithmetic("udiv"), _arithmetic("urem")
    __and__, __or__, __xor__ = _arithmetic("and_"), _arithmetic("or_"), _arithmetic("xor")
    __lshift__, __rshift__ = _arithmetic("shl"), _arithmetic("ashr")
    __lt__, __le__, __gt__, __ge__ = _comparison("<"), _comparison("<="), _comparison(">"), _comparison(">=")
    equals, differs = _comparison("=="), _comparison("!=")

    def __divmod__(self, other: Any) -> tuple["Term", "Term"]:
        return self // other, self % other

    def __pow__(self, exponent: int) -> "Term":
        if type(exponent) is not int or exponent < 1:
            raise TypeError(f"a term's exponent must be a whole number from 1, not {exponent!r}")
        return self if exponent == 1 else self * self ** (exponent - 1)

    def __neg__(self) -> "Term":
        return Term(self.builder, self.builder.fneg(self.raw)) if self.is_float else 0 - self

    def __invert__(self) -> "Term":
        return self ^ -1

    def __abs__(self) -> "Term":
        return self.intrinsic("fabs")

    def __bool__(self) -> bool:
        raise TypeError("a term has no value until the kernel runs: use `code.when` or `select`")

    def like(self, number: float) -> "Term":
        """A constant of this type."""
        scalar = ir.Constant(self.element, float(number) if self.is_float else int(number))
        return Term(self.builder, ir.Constant(self.type, [scalar] * self.lanes) if self.lanes else scalar)

    def match(self, other: Any) -> tuple["Term", "Term"]:
        if not isinstance(other, Term):
            return self, self.like(other)
        if self.lanes and not other.lanes:
            return self, other.to(self.element).splat(self.lanes)
        if other.lanes and not self.lanes:
            return self.to(other.element).splat(other.lanes), other
        return self, other

    def splat(self, lanes: int) -> "Term":
        if self.lanes:
            return self
        empty = ir.Constant(ir.VectorType(self.type, lanes), ir.Undefined)
        return Term(self.builder, self.builder.insert_element(empty, self.raw, I32(0))).shuffle([0] * lanes)

    def shuffle(self, order: Sequence[int], other: "Term | None" = None) -> "Term":
        """Pick lanes from this vector followed by `other`."""
        picks = ir.Constant(ir.VectorType(I32, len(order)), list(order))
        second = ir.Constant(self.type, ir.Undefined) if other is None else other.raw
        return Term(self.builder, self.builder.shuffle_vector(self.raw, second, picks))

    def lane(self, index: "Term | int") -> "Term":
        position = index.raw if isinstance(index, Term) else I32(index)
        return Term(self.builder, self.builder.extract_element(self.raw, position))

    def fold(self, combine: Callable[["Term", "Term"], "Term"]) -> "Term":
        """Combine all lanes, and leave the result in each of them."""
        result, distance = self, self.lanes // 2
        while distance:
            result = combine(result, result.shuffle([lane ^ distance for lane in range(self.lanes)]))
            distance //= 2
        return result

    def any(self) -> "Term":
        return self.reinterpret(ir.IntType(self.lanes), 0).differs(0)

    def to(self, element: ir.Type, unsigned: bool = False) -> "Term":
        """Convert by value. `unsigned` says how to read an integer source."""
        if element == self.element:
            return self
        unsigned, wider = unsigned or self.element == BOOL, bits_of(element) > bits_of(self.element)
        if not isinstance(element, ir.IntType):
            name = ("fpext" if wider else "fptrunc") if self.is_float else "uitofp" if unsigned else "sitofp"
        else:
            name = "fptosi" if self.is_float else "trunc" if not wider else "zext" if unsigned else "sext"
        target = ir.VectorType(element, self.lanes) if self.lanes else element
        return Term(self.builder, getattr(self.builder, name)(self.raw, target))

    def reinterpret(self, element: ir.Type, lanes: int | None = None) -> "Term":
        lanes = self.lanes * bits_of(self.element) // bits_of(element) if lanes is None else lanes
        return Term(self.builder, self.builder.bitcast(self.raw, ir.VectorType(element, lanes) if lanes else element))

    def select(self, chosen: Any, otherwise: Any) -> "Term":
        """This condition picks `chosen` where it holds. Two plain numbers are taken as 64-bit integers."""
        if isinstance(chosen, Term):
            chosen, otherwise = chosen.match(otherwise)
        elif isinstance(otherwise, Term):
            otherwise, chosen = otherwise.match(chosen)
        else:
            chosen, otherwise = Term(self.builder, I64(chosen)).match(otherwise)
        if self.lanes:
            chosen, otherwise = chosen.splat(self.lanes), otherwise.splat(self.lanes)
        return Term(self.builder, self.builder.select(self.raw, chosen.raw, otherwise.raw))

    def at_least(self, bound: Any) -> "Term":
        """A NaN here stays, and a NaN bound is ignored. That is one instruction on x86."""
        return (self < bound).select(bound, self)

    def at_most(self, bound: Any) -> "Term":
        return (self > bound).select(bound, self)

    def sqrt(self) -> "Term":
        return self.intrinsic("sqrt")

    def times_plus(self, factor: Any, addend: Any) -> "Term":
        left, right = self.match(factor)
        return left.intrinsic("fmuladd", right, addend)

    def intrinsic(self, name: str, *others: Any) -> "Term":
        """Call an LLVM intrinsic whose operands and result all have this type."""
        operands = [self.raw, *(self.match(other)[1].raw for other in others)]
        return call_intrinsic(self.builder, f"llvm.{name}.{self.suffix}", self.type, *operands)


class Variable(Term):
    """A term that can be assigned. Each use reads what it holds at that point."""

    def __init__(self, first: Term, slot: ir.Value) -> None:
        super().__init__(first.builder, first.raw)
        self._slot = slot
        self.set(first)

    @property
    def raw(self) -> ir.Value:
        return self.builder.load(self._slot, typ=self.type)

    def get(self) -> Term:
        return Term(self.builder, self.raw)

    def set(self, value: Any) -> None:
        self.builder.store(self.match(value)[1].raw, self._slot)
