"""Where each part of a model runs."""

from dataclasses import dataclass


@dataclass(frozen=True)
class PlacedStep:
    """`nodes` are the names of the operators that the step computes. `reason` says why no better tier took it."""

    nodes: tuple[str, ...]
    property: str | None
    kernel: str
    tier: str
    reason: str = ""
