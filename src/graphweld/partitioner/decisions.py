"""The record of what a backend did, and of what it nearly did."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Decision:
    """`nodes` are names. There are none for a whole-graph pass, or for a property that was skipped.

    `reason` says why the nodes were not taken. `group` is the name of the call that stands for them, if any.
    """

    property: str
    nodes: tuple[str, ...]
    taken: bool
    reason: str | None = None
    group: str | None = None
