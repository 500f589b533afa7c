"""Whether sizes can fit each other. MXNet's reshapes give only products of a number and symbols."""

from collections import Counter
from collections.abc import Iterable

from graphweld.operators.sizes import Dim, symbols_of, terms_of


def factor_of(size: Dim) -> int:
    (factor,) = terms_of(size).values()
    return factor


def may_divide(total: Dim, part: Dim) -> bool:
    """Whether some values of the symbols make `total` a multiple of `part`."""
    if Counter(symbols_of(total)) - Counter(symbols_of(part)):
        return part != 0
    return part != 0 and factor_of(total) % factor_of(part) == 0


def may_equal(first: Dim, second: Dim) -> bool:
    return first == second or (may_divide(first, second) and may_divide(second, first))


def describe(shape: Iterable[Dim]) -> str:
    return f"({', '.join(str(size) if isinstance(size, int) else '?' for size in shape)})"
