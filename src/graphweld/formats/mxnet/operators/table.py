"""The table from MXNet's operator names to their translators."""

from collections.abc import Callable, Mapping, Sequence
from typing import Protocol, TypeVar

from graphweld.formats.mxnet.symbol import Symbol
from graphweld.formats.mxnet.tensor import Tensor

# Called with the translation, the attributes, a Body for each subgraph, and then the operands.
Translator = Callable[..., Tensor | Sequence[Tensor]]
F = TypeVar("F", bound=Translator)

_TRANSLATORS: dict[str, Translator] = {}


class Body(Protocol):
    """A subgraph. Calling it translates it in place."""

    symbol: Symbol

    def __call__(self, arguments: Sequence[Tensor], given: Mapping[int, Tensor] = ...) -> list[Tensor]:
        """`arguments` bind to its variables by position. `given` replaces the results of nodes, by index."""


def translates(*names: str) -> Callable[[F], F]:
    def register(translator: F) -> F:
        for name in names:
            assert name not in _TRANSLATORS, name
            _TRANSLATORS[name] = translator
        return translator

    return register


def find_translator(name: str) -> Translator | None:
    if name.startswith("_sparse_"):  # the same operators, and all arrays are dense here
        name = name.removeprefix("_sparse_")
    if name.startswith("_sg_") and name not in _TRANSLATORS:  # a fused node, which keeps the original operators
        name = "_sg_"
    return _TRANSLATORS.get(name)
