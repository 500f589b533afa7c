"""Turns lowered nodes into native segments, and leaves the rest to the host."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from graphweld.kernels.nodes import Node, Value
from graphweld.kernels.store import Store
from graphweld.runtime.placement import Step


@dataclass(frozen=True)
class HostNode:
    node: Node
    property: str | None
    reason: str


class Segment(Protocol):
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    steps: list[Step]

    def run(self, arrays: list[np.ndarray]) -> list[np.ndarray]: ...
    def profile(self, arrays: list[np.ndarray]) -> list[float]: ...
    def close(self) -> None: ...


def split(nodes: Sequence[Node], needed: Collection[Value], store: Store) -> list[Segment | HostNode]:
    order: list[Segment | HostNode] = []
    pending: list[tuple[Node, str | None]] = [(node, None) for node in reversed(nodes)]
    while pending:
        node, owner = pending.pop()
        if node.body is None:
            order.append(HostNode(node, node.property or owner, "no native kernel"))
        else:
            pending.extend((inner, node.property) for inner in reversed(node.body))
    return order
