"""A node as its operator's expansion sees it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from graphweld.operators import Op
from graphweld.operators.sizes import UnknownError


@dataclass(frozen=True)
class Use:
    """The node to expand. Its float16 operands have been widened."""

    op: Op
    inputs: Sequence[ir.Value | None]
    outputs: Sequence[ir.Value]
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
