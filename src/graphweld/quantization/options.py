"""What the caller may choose, checked once."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Protocol, runtime_checkable

import numpy as np

from graphweld.errors import GraphweldError

METHODS = ("auto", "minmax", "mse", "entropy", "percentile")
MODES = ("smart", "full")
WEIGHTS = ("per-channel", "per-tensor")
ACTIVATIONS = ("auto", "uint8", "int8")


@runtime_checkable
class Collector(Protocol):
    """A user's way to choose ranges. If it also has `start(names)`, it is first told which tensors will come."""

    def collect(self, name: str, operator: str, array: np.ndarray) -> None: ...

    def ranges(self) -> Mapping[str, tuple[float, float]]: ...


@dataclass(frozen=True)
class Options:
    method: str | Collector = "auto"
    percentile: float = 99.99
    mode: str = "smart"
    weights: str = "per-channel"
    activations: str = "auto"
    smoothing: bool | float = True
    bias_correction: bool = True

    def __post_init__(self) -> None:
        if not isinstance(self.method, Collector):
            _check_choice("method", self.method, METHODS, ", or an object with collect() and ranges()")
        _check_choice("mode", self.mode, MODES)
        _check_choice("weights", self.weights, WEIGHTS)
        _check_choice("activations", self.activations, ACTIVATIONS)
        if not is_number_within(self.percentile, 50, 100) or self.percentile == 50:
            raise GraphweldError(f"percentile must be above 50 and at most 100, not {self.percentile!r}")
        if not isinstance(self.smoothing, bool) and not is_number_within(self.smoothing, 0, 1):
            raise GraphweldError(f"smoothing must be True, False or a strength from 0 to 1, not {self.smoothing!r}")

    @property
    def per_channel(self) -> bool:
        return self.weights == "per-channel"

    @property
    def method_name(self) -> str:
        return self.method if isinstance(self.method, str) else "custom"


def is_number_within(number: object, least: float, most: float) -> bool:
    return isinstance(number, Real) and not isinstance(number, bool) and least <= float(number) <= most


def _check_choice(option: str, given: object, choices: Sequence[str], others: str = "") -> None:
    if not isinstance(given, str) or given not in choices:
        raise GraphweldError(f"{option} must be one of {', '.join(choices)}{others}, not {given!r}")
