"""A lowered model and its interface, as plain data that holds for every shape."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from graphweld.kernels.nodes import Graph, Node


@dataclass(frozen=True)
class Port:
    """An input or output of a model.

    An axis is a size, the name of a size, or None. `optional` inputs may be left out. `containers` are what
    holds the tensors, outermost first: `("optional", "sequence")`, say, and nothing for a plain tensor.
    """

    name: str
    dtype: np.dtype | None
    shape: tuple[int | str | None, ...] | None
    optional: bool = False
    containers: tuple[str, ...] = ()


@dataclass(eq=False)
class Program:
    """`inputs` has every input of the model. `graph.inputs` leaves out those whose default was compiled in.

    `unused` names inputs that only pruned outputs read: they may be given, and are ignored.
    """

    graph: Graph
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    unused: tuple[str, ...] = ()
    metadata: Mapping[str, Any] = field(default_factory=dict)


def nodes_within(nodes: Sequence[Node]) -> Iterator[Node]:
    """Yield the nodes and all that their groups and control-flow bodies hold."""
    for node in nodes:
        yield node
        yield from nodes_within(node.body or ())
        for graph in node.graphs.values():
            yield from nodes_within(graph.nodes)
