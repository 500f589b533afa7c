"""Sizes that a plan computes on each run, so that it holds for every length of a decoder's cache.

A `Length` is the number of the run being planned, and also the expression that gives it on any other run. Kernels plan
with it as with an int. Whatever they learn about it, by comparing it or by turning it into a real int, becomes a
condition that each run checks. So a plan is never used for a length at which it would have come out differently.
"""

import ast
import functools
import math
import operator
import re
from collections.abc import Callable
from types import CodeType
from typing import Any

Number = int | float
_SIZE_OR_SHAPE = re.compile(r"\d+|\((\d+, )*\)")


class Trace:
    """Straight-line Python that computes a plan's lengths. It returns None as soon as a condition fails."""

    def __init__(self, pinned: bool = False) -> None:
        """If `pinned`, every size that is observed must stay as it is, and there are no lengths."""
        self.is_open, self._pinned = True, pinned
        self._lines: dict[str, str] = {}
        self._names: dict[str, str] = {}
        self._variables: dict[int, Length] = {}
        self._objects: dict[str, object] = {}
        self._kept: dict[int, str] = {}

    @property
    def has_lengths(self) -> bool:
        return bool(self._variables)

    def define(self, expression: str) -> str:
        """The name of a local that holds the expression. Equal expressions share one."""
        if expression not in self._names:
            name = self._names[expression] = f"v{len(self._names)}"
            if _SIZE_OR_SHAPE.fullmatch(expression):  # not in the code, so that plans for other shapes can share it
                self._objects[name] = ast.literal_eval(expression)
            else:
                self._lines[name] = f"{name} = {expression}"
        return self._names[expression]

    def require(self, condition: str) -> None:
        self._lines.setdefault(condition, f"if not ({condition}): return None")

    def keep(self, item: object) -> str:
        """The name by which the code can use any object. Nothing of a model is ever spelled into the code."""
        name = self._kept.setdefault(id(item), f"o{len(self._kept)}")
        self._objects[name] = item
        return name

    def observe(self, expression: str, size: int) -> "int | Length":
        """A size that may differ on the next run. Equal ones are taken to stay equal, and 0 and 1 to stay."""
        if size < 2 or self._pinned:
            self.require(f"{expression} == {size}")
            return size
        if size in self._variables:
            self.require(f"{expression} == {self._variables[size].name}")
        else:
            variable = self._variables[size] = Length(self, self.define(expression), size)
            # The work is divided for about this size.
            self.require(f"{max(size // 2, 2)} <= {variable.name} <= {2 * size}")
        return self._variables[size]

    def spell(self, item: Any) -> str:
        """A number, a length or a tuple of them, as code."""
        if isinstance(item, tuple):
            return f"({''.join(f'{self.spell(part)}, ' for part in item)})"
        if type(item) is Length:
            return item.name if item.trace is self else self.spell(item.pin())
        return repr(float(item)) if isinstance(item, float) else str(operator.index(item))

    def finish(self, result: str) -> Callable[..., Any]:
        """The function of `inputs`. From now on the lengths are plain numbers."""
        self.is_open = False
        body = "".join(f"        {line}\n" for line in (*self._lines.values(), f"return {result}"))
        # An input of another rank, or a length of zero, fails a condition before that is reached.
        source = f"def bind(inputs):\n    try:\n{body}    except (IndexError, ZeroDivisionError):\n        pass\n"
        scope: dict[str, Any] = {**self._objects, "inf": math.inf}
        exec(_compiled(source), scope)
        return scope.pop("bind")


@functools.lru_cache(32)
def _compiled(source: str) -> CodeType:
    """For a decoder this takes 4 ms, a sixth of planning a prompt."""
    return compile(source, "<plan>", "exec")


def _arithmetic(symbol: str, apply: Callable[[Any, Any], Any], neutral: int | None, swapped: bool = False) -> Any:
    def method(self: "Length", other: Any) -> Any:
        if not isinstance(other, float | Length) and not hasattr(other, "__int__"):
            return NotImplemented
        if type(other) is int and other == neutral:
            return self
        if type(other) is int and other == 0 and symbol == "*":
            return 0
        pair = (other, self) if swapped else (self, other)
        value, trace = apply(*map(roughly, pair)), self.trace
        if not trace.is_open:
            return apply(*(item.pin() if type(item) is Length else item for item in pair))
        return Length(trace, trace.define(f"{trace.spell(pair[0])} {symbol} {trace.spell(pair[1])}"), value)

    return method


def _comparison(symbol: str, apply: Callable[[Any, Any], bool]) -> Any:
    def method(self: "Length", other: Any) -> Any:
        if not isinstance(other, float | Length) and not hasattr(other, "__index__"):
            return NotImplemented
        if not self.trace.is_open:
            return apply(self.value, other)
        holds, spelled = bool(apply(self.value, roughly(other))), self.trace.spell(other)
        if spelled != self.name:
            self.trace.require(f"{'' if holds else 'not '}{self.name} {symbol} {spelled}")
        return holds

    return method


class Length:
    __slots__ = ("name", "trace", "value")
    __array_ufunc__ = None  # a NumPy number then leaves the operation to us

    def __init__(self, trace: Trace, name: str, value: Number) -> None:
        self.trace, self.name, self.value = trace, name, value

    __add__ = __radd__ = _arithmetic("+", operator.add, 0)
    __mul__ = __rmul__ = _arithmetic("*", operator.mul, 1)
    __sub__, __rsub__ = _arithmetic("-", operator.sub, 0), _arithmetic("-", operator.sub, None, True)
    __mod__, __rmod__ = _arithmetic("%", operator.mod, None), _arithmetic("%", operator.mod, None, True)
    __floordiv__ = _arithmetic("//", operator.floordiv, None)
    __rfloordiv__ = _arithmetic("//", operator.floordiv, None, True)
    __truediv__ = _arithmetic("/", operator.truediv, None)
    __rtruediv__ = _arithmetic("/", operator.truediv, None, True)
    __or__ = __ror__ = _arithmetic("|", operator.or_, 0)
    __and__ = __rand__ = _arithmetic("&", operator.and_, None)
    __lt__, __le__ = _comparison("<", operator.lt), _comparison("<=", operator.le)
    __gt__, __ge__ = _comparison(">", operator.gt), _comparison(">=", operator.ge)
    __eq__, __ne__ = _comparison("==", operator.eq), _comparison("!=", operator.ne)

    def pin(self) -> Any:
        """The number. The plan then holds only where it is the same."""
        if self.trace.is_open:
            self.trace.require(f"{self.name} == {self.trace.spell(self.value)}")
        return self.value

    def __neg__(self) -> Any:
        return 0 - self

    def __abs__(self) -> Any:
        return -self if self < 0 else self

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __index__(self) -> int:
        return operator.index(self.pin())

    def __int__(self) -> int:
        return int(self.pin())

    def __float__(self) -> float:
        return float(self.pin())

    def __hash__(self) -> int:
        return hash(self.pin())

    def __repr__(self) -> str:
        return repr(self.value)


def roughly(number: Any) -> Any:
    """The number in the run being planned, with no condition. It is for estimates, where any value is right."""
    return number.value if type(number) is Length else number


def upper_bound(size: Any) -> int:
    """A number of bytes that the size does not exceed on any run of the plan."""
    if type(size) is not Length:
        return int(size)
    bound = 2 * int(size.value)
    size.trace.require(f"{size.name} <= {bound}")
    return bound
