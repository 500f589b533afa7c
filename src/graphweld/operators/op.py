"""An operator with its attributes, as plain data."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

# The domain of the functions that stand for groups. No operator is defined in it.
GROUP_DOMAIN = "graphweld"
_Input = TypeVar("_Input")
Layout = tuple[int | np.ndarray | None, ...]


@dataclass(frozen=True, eq=False)
class Op:
    """Attributes are ints, floats, strings, arrays or tuples of them. Defaults are not filled in.

    They are those of the operator's current form, whatever the model's `opset`, which serves to find ONNX's schema.
    """

    type: str
    opset: int
    attributes: Mapping[str, Any] = field(default_factory=dict)
    output_count: int = 1
    domain: str = ""
    # If the node's inputs are not those of the current form: for each of these, its position there or its value.
    layout: Layout | None = None

    @property
    def name(self) -> str:
        """`"Type"` or `"domain::Type"`, as in the operator's record."""
        return self.type if self.domain in ("", "ai.onnx") else f"{self.domain}::{self.type}"

    def arrange(
        self, inputs: Sequence[_Input | None], constant: Callable[[np.ndarray], _Input]
    ) -> Sequence[_Input | None]:
        """The inputs of the current form, from the node's own. `constant` makes one that was an attribute."""
        if self.layout is None:
            return inputs
        given: dict[int | None, _Input | None] = dict(enumerate(inputs))
        arranged = [constant(item) if isinstance(item, np.ndarray) else given.get(item) for item in self.layout]
        while arranged and arranged[-1] is None:
            arranged.pop()
        return arranged
