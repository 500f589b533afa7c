"""What a session's kernels share: settings, packed weights and machine code."""

from dataclasses import dataclass, field

import numpy as np


@dataclass(eq=False)
class Store:
    """Building the same nodes in the same order asks for the same keys, so a compiled file can fill both tables."""

    threads: int
    precision: str = "f32"
    tune: bool = False
    disabled: frozenset[str] = frozenset()
    packed: dict[str, np.ndarray] = field(default_factory=dict)
    code: dict[str, bytes] = field(default_factory=dict)
