"""Sizes that are not known yet, as integer polynomials in symbols that are never negative.

Two sizes compare equal only if they are equal on every run. A size without symbols is a plain `int`.
"""

import functools
import hashlib
import math
from collections.abc import Iterable

# A longer name is replaced by its digest, so that a deep graph cannot make its sizes grow without bound.
_LONGEST_TEXT = 96


class UnknownError(Exception):
    """A rule needs something that is not known."""


class Symbol(str):
    """`absorbs` holds the sizes that leave this one as it is when broadcast with it, and `yields_to` the reverse.

    Symbols compare by their text alone.
    """

    absorbs: frozenset["Dim"] = frozenset()
    yields_to: "Dim | None" = None


Monomial = tuple[Symbol, ...]


class Size:
    __slots__ = ("terms", "text")

    def __init__(self, terms: dict[Monomial, int]) -> None:
        self.terms = terms
        self.text = "+".join(_term_text(*term) for term in sorted(terms.items(), reverse=True)).replace("+-", "-")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Size) and self.terms == other.terms

    def __hash__(self) -> int:
        return hash(self.text)

    def __repr__(self) -> str:
        return self.text

    def __add__(self, other: "Dim") -> "Dim":
        return _collect([*self.terms.items(), *terms_of(other).items()])

    def __mul__(self, other: "Dim") -> "Dim":
        return _collect(
            (tuple(sorted(left + right)), first * second)
            for left, first in self.terms.items()
            for right, second in terms_of(other).items()
        )

    def __neg__(self) -> "Dim":
        return self * -1

    def __sub__(self, other: "Dim") -> "Dim":
        return self + -other

    def __rsub__(self, other: "Dim") -> "Dim":
        return -self + other

    __radd__ = __add__
    __rmul__ = __mul__


Dim = int | Size


def symbol(text: str, absorbs: Iterable[Dim] = (), yields_to: Dim | None = None) -> Size:
    if len(text) > _LONGEST_TEXT:
        text = "size_" + hashlib.blake2s(text.encode(errors="replace"), digest_size=10).hexdigest()
    made = Symbol(text)
    made.absorbs, made.yields_to = frozenset(absorbs), yields_to
    return Size({(made,): 1})


@functools.lru_cache(maxsize=1024)
def named(text: str) -> Size:
    """The size that an annotation calls `text`. It is one symbol, even if the text reads as a formula."""
    return Size({(Symbol(text),): 1})


def terms_of(dim: Dim) -> dict[Monomial, int]:
    return dim.terms if isinstance(dim, Size) else {(): dim}


def symbols_of(dim: Dim) -> list[Size]:
    """Each symbol as a size of its own, as often as it occurs."""
    return [Size({(factor,): 1}) for monomial in terms_of(dim) for factor in monomial]


def is_nonnegative(dim: Dim) -> bool:
    return all(coefficient >= 0 for coefficient in terms_of(dim).values())


def product(dims: Iterable[Dim]) -> Dim:
    return math.prod(dims)  # type: ignore[arg-type]


def exact_quotient(numerator: Dim, denominator: Dim) -> Dim | None:
    """Return the polynomial that gives `numerator` when multiplied by `denominator`, if one is found."""
    if denominator == 0:
        return None
    lead, lead_coefficient = max(terms_of(denominator).items(), key=_degree_order)
    quotient: Dim = 0
    for _ in range(2 * len(terms_of(numerator))):
        if numerator == 0:
            break
        monomial, coefficient = max(terms_of(numerator).items(), key=_degree_order)
        rest = list(monomial)
        for factor in lead:
            if factor not in rest:
                return None
            rest.remove(factor)
        if coefficient % lead_coefficient:
            return None
        step = _collect([(tuple(rest), coefficient // lead_coefficient)])
        quotient, numerator = quotient + step, numerator - step * denominator
    return quotient if numerator == 0 else None


def floor_quotient(numerator: Dim, denominator: Dim) -> Dim:
    """Divide and round down. The caller knows that the result is not negative."""
    if isinstance(numerator, int) and isinstance(denominator, int):
        return numerator // denominator
    exact = exact_quotient(numerator, denominator)
    if exact is None and isinstance(denominator, int) and denominator > 0:
        constant = terms_of(numerator).get((), 0)
        exact = exact_quotient(numerator - constant % denominator, denominator)
    return symbol(f"(({numerator})//({denominator}))") if exact is None else exact


def minimum(first: Dim, second: Dim) -> Dim:
    """The lesser of two sizes that are not negative."""
    if is_nonnegative(second - first):
        return first
    if is_nonnegative(first - second):
        return second
    first, second = sorted((first, second), key=lambda dim: (isinstance(dim, int), str(dim)))
    # A table cut to `n` rows broadcasts with `n` rows only where the result has `n`.
    return symbol(f"min({first},{second})", yields_to=first if isinstance(second, int) else None)


def broadcast(first: Dim, second: Dim) -> Dim:
    """The size that two sizes broadcast to, given that they do."""
    if first == second or second == 1:
        return first
    if first == 1:
        return second
    if isinstance(first, int) and isinstance(second, int):
        raise ValueError(f"sizes {first} and {second} do not broadcast")
    if isinstance(first, int) or isinstance(second, int):
        return first if isinstance(first, int) else second
    left, right = _lone_symbol(first), _lone_symbol(second)
    if second in left.absorbs or right.yields_to == first:
        return first
    if first in right.absorbs or left.yields_to == second:
        return second
    parts = (left.absorbs or {first}) | (right.absorbs or {second})
    return symbol(f"broadcast({','.join(sorted(map(str, parts)))})", absorbs=parts)


def _lone_symbol(size: Size) -> Symbol:
    (monomial, coefficient), *others = size.terms.items()
    return monomial[0] if len(monomial) == 1 and coefficient == 1 and not others else Symbol(size.text)


def _collect(terms: Iterable[tuple[Monomial, int]]) -> Dim:
    total: dict[Monomial, int] = {}
    for monomial, coefficient in terms:
        total[monomial] = total.get(monomial, 0) + coefficient
    total = {monomial: coefficient for monomial, coefficient in total.items() if coefficient}
    if not any(total):
        return total.get((), 0)
    size = Size(total)
    if len(size.text) > 8 * _LONGEST_TEXT:
        raise OverflowError("the size is too long to be of use")
    return size


def _degree_order(term: tuple[Monomial, int]) -> tuple[int, Monomial]:
    return len(term[0]), term[0]


def _term_text(monomial: Monomial, coefficient: int) -> str:
    factors = list(monomial)
    return "*".join(factors if coefficient == 1 and factors else [str(coefficient), *factors])
