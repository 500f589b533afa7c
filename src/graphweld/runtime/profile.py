"""What timed runs tell about each step."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from graphweld.kernels.nodes import Value
from graphweld.runtime.placement import PlacedStep

# Sizes, axes and scales are no larger than this.
_LARGEST_KEPT = 64


@dataclass
class Profile:
    """`seconds` has a row for each run and a column for each step. `calls` counts how often a step ran in one run.

    `seen` has, by name, the arrays that passed between the parts of the graph. Of a large one it keeps only the shape.
    """

    steps: list[PlacedStep]
    seconds: np.ndarray
    calls: np.ndarray
    seen: dict[str, np.ndarray] = field(default_factory=dict)

    def see(self, value: Value | None, array: Any) -> None:
        if value is not None and isinstance(array, np.ndarray):
            is_small = array.size <= _LARGEST_KEPT
            self.seen[value.name] = (
                array.copy() if is_small else np.broadcast_to(np.zeros((), array.dtype), array.shape)
            )

    def contents_of(self, name: str) -> np.ndarray | None:
        return self.seen[name] if self.seen[name].size <= _LARGEST_KEPT else None
