"""A lowered model and its interface, as plain data that holds for every shape."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from graphweld.kernels.nodes import Graph


@dataclass(frozen=True)
class Port:
    """An input or output of a model.

    An axis is a size, the name of a size, or None. `optional` inputs may be left out. `containers` are what
    holds the tensors, outermost first: `("optional", "sequence")`, say, and nothing for a plain tensor.
    A `"map"` comes last, and has keys of `key_dtype` and single values of `dtype`.
    """

    name: str
    dtype: np.dtype | None
    shape: tuple[int | str | None, ...] | None
    optional: bool = False
    containers: tuple[str, ...] = ()
    rank_is_guessed: bool = field(default=False, repr=False)
    key_dtype: np.dtype | None = None


@dataclass(eq=False)
class Program:
    """`inputs` has every input of the model. `graph.inputs` leaves out those whose default was compiled in.

    `unused` names inputs that only pruned outputs read: they may be given, and are ignored.
    `origins` names, for a node that a rewrite made, the nodes of the model that it stands for.
    `branch_inputs` has the inputs that only one branch of an If reads, each with the condition and its value there.
    `pruned_axes` names the axes of unused inputs, where rewrites took them to equal those of the others.
    """

    graph: Graph
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    unused: tuple[str, ...] = ()
    origins: Mapping[str, Sequence[str]] = field(default_factory=dict)
    metadata: Mapping[str, Any] = field(default_factory=dict)
    branch_inputs: Mapping[str, tuple[str, bool]] = field(default_factory=dict)
    pruned_axes: Mapping[Any, Sequence[str | None]] = field(default_factory=dict)
