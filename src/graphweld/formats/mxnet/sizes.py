"""Axis sizes that may be unknown. Products of unknowns are enough to follow MXNet's reshapes exactly."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Product:
    factor: int
    symbols: tuple[str, ...]  # sorted, never empty

    def __repr__(self) -> str:
        return "*".join(self.symbols if self.factor == 1 else (str(self.factor), *self.symbols))


Size = int | Product


def symbols_of(size: Size) -> tuple[str, ...]:
    return () if isinstance(size, int) else size.symbols


def _factor_of(size: Size) -> int:
    return size if isinstance(size, int) else size.factor


def _size(factor: int, symbols: Iterable[str]) -> Size:
    ordered = tuple(sorted(symbols))
    return Product(factor, ordered) if ordered and factor else factor


def multiply(sizes: Iterable[Size]) -> Size:
    factor, symbols = 1, list[str]()
    for size in sizes:
        factor *= _factor_of(size)
        symbols += symbols_of(size)
    return _size(factor, symbols)


def divide(total: Size, part: Size) -> Size | None:
    """The exact quotient, or None if it is not a product of whole numbers and the unknowns."""
    above, below = Counter(symbols_of(total)), Counter(symbols_of(part))
    if below - above or _factor_of(part) == 0 or _factor_of(total) % _factor_of(part):
        return None
    return _size(_factor_of(total) // _factor_of(part), (above - below).elements())


def may_divide(total: Size, part: Size) -> bool:
    """Whether some sizes of the unknowns make `total` a multiple of `part`."""
    if Counter(symbols_of(total)) - Counter(symbols_of(part)):
        return _factor_of(part) != 0
    return _factor_of(part) != 0 and _factor_of(total) % _factor_of(part) == 0


def may_equal(first: Size, second: Size) -> bool:
    return first == second or (may_divide(first, second) and may_divide(second, first))


def describe(shape: Iterable[Size]) -> str:
    return f"({', '.join(str(size) if isinstance(size, int) else '?' for size in shape)})"
