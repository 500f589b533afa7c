"""An operator with its attributes, as plain data."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, eq=False)
class Op:
    """Attributes are ints, floats, strings, arrays or tuples of them. Defaults are not filled in."""

    type: str
    opset: int
    attributes: Mapping[str, Any] = field(default_factory=dict)
    output_count: int = 1
    domain: str = ""
