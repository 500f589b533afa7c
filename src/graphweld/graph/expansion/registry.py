"""The table of operators that are rewritten in terms of simpler ones."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from graphweld.graph.building import Builder
from graphweld.operators import Op
from graphweld.operators.sizes import UnknownError


@dataclass(frozen=True)
class Use:
    """The node to expand. Its float16 operands have been widened."""

    op: Op
    inputs: Sequence[ir.Value | None]
    read: Sequence[bool]
    widened: bool

    def __getitem__(self, index: int) -> ir.Value:
        """An input that must be there."""
        value = self.optional(index)
        if value is None:
            raise UnknownError
        return value

    def optional(self, index: int) -> ir.Value | None:
        return self.inputs[index] if index < len(self.inputs) else None

    def attribute(self, name: str, default: Any = None) -> Any:
        return self.op.attributes.get(name, default)

    def wants(self, index: int) -> bool:
        """Whether anything reads this output."""
        return index < len(self.read) and self.read[index]


# Returns a value for each output that is read. It returns None, or raises `UnknownError`, to leave the node alone.
Expansion = Callable[[Builder, Use], Sequence[ir.Value | None] | None]
EXPANSIONS: dict[tuple[str, str], Expansion] = {}


def expands(*op_types: str, domain: str = "") -> Callable[[Expansion], Expansion]:
    def register(expansion: Expansion) -> Expansion:
        EXPANSIONS.update({(domain, op_type): expansion for op_type in op_types})
        return expansion

    return register


def add(build: Builder, value: ir.Value, term: ir.Value | None) -> ir.Value:
    return value if term is None else build.op("Add", value, term)
