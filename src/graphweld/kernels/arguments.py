"""The arguments of a routine, declared once for the plan that fills them and the code that reads them.

    class Scale(Arguments):
        x: Input[np.float32]
        y: Output[np.float32]
        factor: Real
        count: Shared

A plan gives each by keyword, as a tensor or a number. In the routine the same field is a pointer or a term.
"""

from __future__ import annotations

import functools
import inspect
import struct
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Generic, NamedTuple, Self, TypeVar, dataclass_transform
from typing import get_args as type_arguments
from typing import get_origin as type_origin

import numpy as np

from graphweld.kernels.kernel import Call, Word, task_count
from graphweld.kernels.language.pointers import Pointer
from graphweld.kernels.language.values import F32, I8, I32, I64, Term, element_of
from graphweld.kernels.memory import divide_up
from graphweld.kernels.tensors import Tensor

if TYPE_CHECKING:
    from graphweld.kernels.language.code import Code

_Given = TypeVar("_Given")
_Read = TypeVar("_Read")
_Element = TypeVar("_Element")


class Span(NamedTuple):
    """The items that one task has to do: `for item in code.range(*span)`."""

    first: Term
    end: Term


class _Field(Generic[_Given, _Read]):
    """Tells a type checker what a plan gives and what a routine reads."""

    if TYPE_CHECKING:

        def __get__(self, instance: object, owner: object) -> _Read: ...

        def __set__(self, instance: object, value: _Given) -> None: ...


class Integer(_Field[int | Term, Term]):
    """A size, a stride or a flag, in 64 bits."""


class Real(_Field[float, Term]):
    """A float32."""


class Function(_Field[int | Term, Term]):
    """The address of another routine, for `code.call`, or 0."""


class Input(_Field[Tensor | Pointer | Term | None, Pointer], Generic[_Element]):
    """A tensor that is only read, or None. `Input[np.float32]` takes that type alone; a bare one points to bytes."""


class Output(_Field[Tensor | Pointer | Term | None, Pointer], Generic[_Element]):
    """Like `Input`, for a tensor that is written."""


class Shared(_Field[int, Span]):
    """A number of items, which the tasks divide among them. A record has at most one."""


class Table(_Field[Sequence[Word], Pointer]):
    """Any number of 64-bit words, such as the `words()` of another record."""


Floats = Input[np.float32]


class _Slot(NamedTuple):
    name: str
    kind: type
    dtype: np.dtype | None


@dataclass_transform(kw_only_default=True)
class Arguments:
    """Each field takes one word, in the order of declaration. The words of tables and the share follow them."""

    _slots: ClassVar[tuple[_Slot, ...]] = ()
    _names: ClassVar[frozenset[str]] = frozenset()

    def __init_subclass__(cls) -> None:
        declared = inspect.get_annotations(cls, eval_str=True)
        cls._slots += tuple(_slot(cls, name, annotation) for name, annotation in declared.items())
        cls._names = frozenset(slot.name for slot in cls._slots)
        if sum(slot.kind is Shared for slot in cls._slots) > 1:
            raise TypeError(f"{cls.__name__} has more than one Shared field")

    def __init__(self, **values: Any) -> None:
        if values.keys() != self._names:
            wrong = ", ".join(sorted(self._names.symmetric_difference(values)))
            raise TypeError(f"{type(self).__name__} was given unknown fields, or lacks some: {wrong}")
        self.__dict__ = values

    @classmethod
    def word_count(cls) -> int:
        """Of a record without tables."""
        return len(cls._slots)

    @classmethod
    def position(cls, name: str) -> int:
        """Which word holds the field."""
        return [slot.name for slot in cls._slots].index(name)

    def words(self, step: int = 0) -> list[Any]:
        """`step` is how many of the shared items a task takes."""
        values, count = self.__dict__, len(self._slots)
        words: list[Any] = []
        rest: list[Any] = []
        for name, kind, dtype in self._slots:
            value = values[name]
            if kind is Input or kind is Output:
                value = 0 if value is None else self._checked_address(name, value, dtype)
            elif kind is Real:
                (value,) = struct.unpack("i", np.float32(value).tobytes())
            elif kind is Table or kind is Shared:
                rest, value = [*rest, *(value if kind is Table else (value, step))], count + len(rest)
            elif type(value) is not int and not hasattr(value, "__index__") and not isinstance(value, Term):
                raise TypeError(f"{type(self).__name__}.{name} takes an integer, not {type(value).__name__}")
            words.append(value)
        return words + rest

    def call(
        self,
        routine: int,
        *,
        cycles: float,
        tasks: int = 1,
        threads: int = 0,
        scratch: int = 0,
        failure: str = "its kernel failed",
        writes: Sequence[Tensor] = (),
    ) -> Call:
        """With a `Shared` field, `threads` and `cycles` decide the tasks. `writes` are the outputs within tables."""
        values, step, outputs = self.__dict__, 0, [*writes]
        for name, kind, _ in self._slots:
            if kind is Output and values[name] is not None:
                outputs.append(values[name])
            elif kind is Shared:
                if not threads:
                    raise TypeError(f"{type(self).__name__}.{name} is shared, so the call needs the number of threads")
                tasks = task_count(threads, cycles, values[name])
                step = divide_up(values[name], tasks)
        return Call(routine, self.words(step), outputs, tasks, cycles, scratch, failure)

    @classmethod
    def read(cls, code: Code, address: Term | Pointer, task: Term | None = None) -> Self:
        """In a routine: load the record that lies at this address."""
        words = address.of(I64) if isinstance(address, Pointer) else Pointer.at(address, I64)

        def beyond(kind: type, offset: Term) -> Pointer | Span:
            if kind is Table:
                return words + offset
            assert task is not None, "only a task has a share"
            total, step = words[offset], words[offset + 1]
            return Span((task * step).at_most(total), ((task + 1) * step).at_most(total))

        return cls._from_words([words[index] for index in range(len(cls._slots))], beyond)

    @classmethod
    def parameters(cls, code: Code) -> Self:
        """Start a routine that takes the fields as its parameters: `code.call(routine, *record.words())`."""
        return cls._from_words(code.parameters(len(cls._slots)), None)

    @classmethod
    def _from_words(cls, words: Sequence[Term], beyond: Callable[[type, Term], Pointer | Span] | None) -> Self:
        values: dict[str, Any] = {}
        for (name, kind, dtype), word in zip(cls._slots, words, strict=True):
            if kind is Input or kind is Output:
                values[name] = Pointer.at(word, I8 if dtype is None else element_of(dtype))
            elif kind is Table or kind is Shared:
                assert beyond is not None, "parameters are single words"
                values[name] = beyond(kind, word)
            else:
                values[name] = word.to(I32).reinterpret(F32, 0) if kind is Real else word
        return cls(**values)

    def _checked_address(self, name: str, value: Any, dtype: np.dtype | None) -> Any:
        if type(value) is Tensor:
            if dtype is not None and value.dtype != dtype:
                raise ValueError(f"{type(self).__name__}.{name} takes {dtype}, not {value.dtype}")
        elif not isinstance(value, Pointer | Term):
            raise TypeError(f"{type(self).__name__}.{name} takes a tensor, not {type(value).__name__}")
        return value


def _slot(record: type, name: str, annotation: Any) -> _Slot:
    kind = type_origin(annotation) or annotation
    if kind not in (Integer, Real, Function, Input, Output, Shared, Table):
        raise TypeError(f"{record.__name__}.{name} must be an Input, Output, Integer, Real, Function, Shared or Table")
    elements = type_arguments(annotation)
    return _Slot(name, kind, np.dtype(elements[0]) if elements else None)


@functools.lru_cache(256)
def parameters_of(task: Callable[..., None]) -> type[Arguments]:
    """The record that has a field for each parameter of `task` but the first."""
    _, *parameters = inspect.signature(task, eval_str=True).parameters.values()
    fields = {parameter.name: parameter.annotation for parameter in parameters}
    return type(task.__name__, (Arguments,), {"__annotations__": fields})


def run_task(code: Code, task: Callable[..., None]) -> None:
    job, _, _ = code.task(parameters_of(task))
    task(code, **vars(job))
