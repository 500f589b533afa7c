"""The types and shapes that a custom operator declares, for real operands and for what is known at compile time."""

from __future__ import annotations

import operator as arithmetic
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

import numpy as np

from graphweld.errors import GraphweldError, GraphweldWarning
from graphweld.operators.dtypes import ElementType, dtype_of, element_type_of
from graphweld.operators.op import Op
from graphweld.operators.record import Operator
from graphweld.operators.shapes import PartialShape, broadcast_shapes
from graphweld.operators.sizes import Dim, Size, UnknownError, floor_quotient, is_nonnegative

if TYPE_CHECKING:
    from graphweld.graph.inference.facts import Call

# Stands in for a free size when only types and ranks are asked for. It divides by most small numbers.
_STAND_IN = 2**10 * 315


class Input(NamedTuple):
    """What `infer` is told of an input. `array` is given only for those in `controls`, once it is known."""

    dtype: np.dtype
    shape: tuple[Any, ...]
    array: np.ndarray | None = None


class Result(NamedTuple):
    dtype: np.dtype
    shape: tuple[Dim | None, ...]


def _combining(combine: Callable[[Dim, Dim], Dim]) -> Callable[[_FreeSize, Any], Any]:
    def method(self: _FreeSize, other: Any) -> Any:
        if not isinstance(other, _FreeSize | int | np.integer):
            return NotImplemented
        return _guarded(combine(self.size, other.size if isinstance(other, _FreeSize) else int(other)))

    return method


def _quotient(numerator: Dim, denominator: Dim) -> Dim:
    if not is_nonnegative(numerator) or not is_nonnegative(denominator):
        raise UnknownError("the quotient may be negative")
    return floor_quotient(numerator, denominator)


@dataclass(frozen=True, eq=False)
class _FreeSize:
    """Refuses any question whose answer may change from run to run, so that `infer` cannot branch on a guess."""

    size: Size

    __add__ = __radd__ = _combining(arithmetic.add)
    __mul__ = __rmul__ = _combining(arithmetic.mul)
    __sub__, __rsub__ = _combining(arithmetic.sub), _combining(lambda own, other: other - own)
    __floordiv__ = _combining(_quotient)

    def __eq__(self, other: object) -> bool:
        return (isinstance(other, _FreeSize) and other.size == self.size) or bool(self)

    def __bool__(self) -> NoReturn:
        raise UnknownError(f"the size {self.size} is not known yet")


def _guarded(size: Dim) -> int | _FreeSize:
    return _FreeSize(size) if isinstance(size, Size) else size


def call_user(operator: Operator, part: str, op: Op, *arguments: Any) -> Any:
    """Call one of the operator's functions, with the attributes as keywords."""
    try:
        return getattr(operator, part)(*arguments, **op.attributes)
    except Exception as error:
        raise mistake(operator, part, f"raised {type(error).__name__}: {error}") from error


def mistake(operator: Operator, part: str, predicate: str) -> GraphweldError:
    return GraphweldError(f"the {part} function of operator {operator.name!r} {predicate}")


def results_for(operator: Operator, op: Op, operands: Sequence[Any]) -> list[Result]:
    """`operands` are arrays, or have their `dtype` and `shape`. An omitted one is None."""
    inputs = [
        None if item is None else Input(item.dtype, tuple(item.shape), item if at in operator.controls else None)
        for at, item in enumerate(operands)
    ]
    if operator.infer is None:
        given = [item for item in inputs if item is not None]
        if not given:
            raise GraphweldError(f"operator {operator.name!r} is element-wise, and so needs an input")
        return [Result(given[0].dtype, broadcast_shapes(*(item.shape for item in given)))] * op.output_count
    results = _checked(operator, op, call_user(operator, "infer", op, *inputs))
    if not operator.data_dependent and any(None in result.shape for result in results):
        raise mistake(operator, "infer", "leaves a size open. If the data decides it, say data_dependent=True")
    return results


def types(operator: Operator, call: Call) -> list[ElementType | int]:
    if operator.infer is None:
        return [next(position for position, fact in enumerate([*call.inputs, True]) if fact)]
    return [element_type_of(result.dtype) for result in _foreseen(operator, call)]


def shapes(operator: Operator, call: Call) -> list[PartialShape]:
    if operator.infer is None:
        given = [call.shape(position) for position in range(len(call.inputs)) if call.has(position)]
        return [broadcast_shapes(*given)] * call.op.output_count
    return [result.shape for result in _foreseen(operator, call)]


def _foreseen(operator: Operator, call: Call) -> list[Result]:
    def ask(size_for: Callable[[Dim], object]) -> Any:
        inputs: list[Input | None] = []
        for position, fact in enumerate(call.inputs):
            if fact is None:
                inputs.append(None)
            elif fact.dtype is None or fact.shape is None or fact.container is not None:
                raise mistake(operator, "infer", f"needs the type and the rank of input {position}")
            else:
                array = fact.constant if position in operator.controls else None
                inputs.append(Input(dtype_of(fact.dtype), tuple(map(size_for, fact.shape)), array))
        return call_user(operator, "infer", call.op, *inputs)

    try:
        declared, is_exact = ask(_guarded), True
    except GraphweldError:
        try:
            declared, is_exact = ask(lambda size: size if isinstance(size, int) else _STAND_IN), False
        except GraphweldError as error:
            if all(fact is None or fact.static_shape is not None for fact in call.inputs) and not operator.controls:
                raise
            warnings.warn(f"{error}. So what reads its results runs in NumPy", GraphweldWarning, stacklevel=2)
            raise UnknownError from error
    results = _checked(operator, call.op, declared)
    return results if is_exact else [Result(dtype, (None,) * len(shape)) for dtype, shape in results]


def _checked(operator: Operator, op: Op, declared: Any) -> list[Result]:
    try:
        results = [Result(np.dtype(dtype), tuple(map(_size_from, shape))) for dtype, shape in declared]
        for result in results:
            element_type_of(result.dtype)
    except (TypeError, ValueError, StopIteration) as error:
        wanted = "a list with a (dtype, shape) pair for each output"
        raise mistake(operator, "infer", f"must return {wanted}, not {declared!r}") from error
    if len(results) < op.output_count:
        raise mistake(operator, "infer", f"declares {len(results)} outputs, but the node has {op.output_count}")
    return results[: op.output_count]


def _size_from(given: Any) -> Dim | None:
    if given is None or isinstance(given, _FreeSize):
        return None if given is None else given.size
    if arithmetic.index(given) < 0:
        raise ValueError("a size is negative")
    return arithmetic.index(given)
