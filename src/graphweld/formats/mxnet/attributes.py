"""Reads an operator's attributes, which every version of MXNet stores as text in its own spelling."""

import math
import re
from collections.abc import Callable, Collection, Mapping
from typing import TypeVar

import ml_dtypes
import numpy as np

T = TypeVar("T")

# Indexed by MXNet's type code.
DTYPES: tuple[np.dtype, ...] = tuple(
    np.dtype(kind)
    for kind in ("f4", "f8", "f2", "u1", "i4", "i1", "i8", "?", "i2", "u2", "u4", "u8", ml_dtypes.bfloat16)
)
_DTYPES_BY_SPELLING = {spelling: dtype for code, dtype in enumerate(DTYPES) for spelling in (str(code), dtype.name)}
_FLAGS = {"true": True, "1": True, "false": False, "0": False}


class Attributes:
    """Typed access to a node's attributes. `None` and `()` mean unset; without a default, unset is an error."""

    def __init__(self, texts: Mapping[str, str]) -> None:
        self._texts = {name: text.strip() for name, text in texts.items()}

    def __contains__(self, name: str) -> bool:
        return self._texts.get(name, "").replace(" ", "").lower() not in ("", "none", "()", "[]")

    def with_text(self, name: str, text: str) -> "Attributes":
        return Attributes({**self._texts, name: text})

    def is_empty_tuple(self, name: str) -> bool:
        return self._texts.get(name, "").replace(" ", "") in ("()", "[]")

    def is_none(self, name: str) -> bool:
        """Whether the attribute is given as None, which differs from its absence where the default is not None."""
        return self._texts.get(name, "").lower() == "none"

    def first_of(self, *names: str) -> str:
        """The name that is set, for attributes that were renamed between versions."""
        return next((name for name in names if name in self), names[0])

    def text(self, name: str, default: str | None = None) -> str:
        return self._read(name, default, "text", str)

    def choice(self, name: str, choices: Collection[str], default: str | None = None) -> str:
        text = self.text(name, default)
        if text not in choices:
            raise ValueError(f"{name}={text} is not supported; it may be {', '.join(choices)}")
        return text

    def flag(self, name: str, default: bool = False) -> bool:
        return self._read(name, default, "True or False", lambda text: _FLAGS[text.lower()])

    def integer(self, name: str, default: int | None = None) -> int:
        return self._read(name, default, "a whole number", lambda text: _integer(_only_entry(text)))

    def positive(self, name: str, default: int | None = None) -> int:
        number = self.integer(name, default)
        if number < 1:
            raise ValueError(f"{name} must be at least 1, not {number}")
        return number

    def number(self, name: str, default: float | None = None) -> float:
        return self._read(name, default, "a number", lambda text: _number(_only_entry(text)))

    def integers(self, name: str, default: tuple[int, ...] | None = None) -> tuple[int, ...]:
        return self._read(name, default, "whole numbers", lambda text: tuple(map(_integer, _entries(text))))

    def numbers(self, name: str, default: tuple[float, ...] | None = None) -> tuple[float, ...]:
        return self._read(name, default, "numbers", lambda text: tuple(map(_number, _entries(text))))

    def bounds(self, name: str) -> tuple[int | None, ...]:
        """Slice bounds, any of which may be None."""

        def parse(text: str) -> tuple[int | None, ...]:
            return tuple(None if entry.lower() == "none" else _integer(entry) for entry in _entries(text))

        return self._read(name, (), "whole numbers or None", parse)

    def dtype(self, name: str = "dtype", default: np.dtype | None = DTYPES[0]) -> np.dtype:
        if self._texts.get(name) == "-1" and default is not None:
            return default
        # Some front ends wrote the Python type, as in <class 'numpy.float32'>.
        return self._read(name, default, "a type", lambda text: _DTYPES_BY_SPELLING[re.findall(r"\w+", text)[-1]])

    def _read(self, name: str, default: T | None, expected: str, parse: Callable[[str], T]) -> T:
        if name not in self:
            if default is None:
                raise ValueError(f"the attribute {name} is missing")
            return default
        try:
            return parse(self._texts[name])
        except (ValueError, LookupError):
            raise ValueError(f"the attribute {name} should be {expected}, not {self._texts[name][:60]!r}") from None


def _entries(text: str) -> list[str]:
    # NumPy 2 prints its scalars as np.int64(3), and they end up so inside tuples.
    text = re.sub(r"np\.\w+\(([^()]*)\)", r"\1", text)
    return re.sub(r"[()\[\],]", " ", text).split()


def _only_entry(text: str) -> str:
    (entry,) = _entries(text)
    return entry


def _number(text: str) -> float:
    flag = _FLAGS.get(text.lower())
    return float(text.rstrip("Ll") if flag is None else flag)


def _integer(text: str) -> int:
    try:
        whole = int(text.rstrip("Ll"))
    except ValueError:
        number = _number(text)
        if not math.isfinite(number) or not number.is_integer():
            raise
        whole = int(number)
    if not -(2**63) <= whole < 2**63:
        raise ValueError(text)
    return whole
