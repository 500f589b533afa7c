"""A lowered graph: plain data that holds for every shape and does not refer to `onnx_ir`."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from graphweld.operators.op import Op


@dataclass(eq=False)
class Value:
    """The type is None where it is unknown or not a tensor's. The shape is a hint, and a plan checks it."""

    name: str
    dtype: np.dtype | None = None
    shape: tuple[int | str | None, ...] | None = None
    constant: np.ndarray | None = None


@dataclass(eq=False)
class Graph:
    """Control-flow bodies use the very `Value` objects that they capture."""

    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    nodes: tuple["Node", ...]


@dataclass(eq=False)
class Node:
    """An operator, or a group with its `body`.

    A body reads the group's own input values and writes its output values, so it can stand in for the group as it is.
    A group's `op.attributes` are those that its property attached. An operator that has no implementation, such as
    Attention, has its expansion as a body, and no `kind`.
    """

    name: str
    op: Op
    inputs: tuple[Value | None, ...]
    outputs: tuple[Value | None, ...]
    kind: str | None = None
    property: str | None = None
    body: tuple["Node", ...] | None = None
    graphs: Mapping[str, Graph] = field(default_factory=dict)


def every_node(nodes: Sequence[Node]) -> Iterator[Node]:
    for node in nodes:
        yield node
        for inner in (node.body or (), *(graph.nodes for graph in node.graphs.values())):
            yield from every_node(inner)
