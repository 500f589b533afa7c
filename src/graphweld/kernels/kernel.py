"""What a kernel is: built once from a node, then asked for native calls at each new shape."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from graphweld.kernels.lengths import roughly
from graphweld.kernels.nodes import Node, Value
from graphweld.kernels.store import Store
from graphweld.kernels.tensors import Shape, Tensor

# A tensor stands for its address.
Word = int | Tensor


class Declined(Exception):
    """The kernel cannot take this node, or these shapes. The message is the reason that `explain` shows."""


class NotApplicable(Declined):
    """The kernel is meant for other cases. The reason of one that is meant for this case is preferred."""


@dataclass(slots=True)
class Call:
    """`function(words, task, scratch)` runs once for each task, on any thread. It returns 0, or else `failure` holds.

    Tensors among the words that are not in `writes` are only read. The first word of a thread's scratch is -1 when it
    starts on a call, so that a task can tell what the one before it left there.
    """

    function: int
    words: Sequence[Word]
    writes: Sequence[Tensor]
    tasks: int
    cycles: float
    scratch: int = 0
    failure: str = ""
    owns_threads: bool = False
    places: Sequence[int] = ()  # where the tensors are among the words. The planner fills this in
    flushes_if: int = -1  # the place of a tensor that says whether denormal numbers count as zero


class Planner(Protocol):
    @property
    def threads(self) -> int: ...

    def tensor(self, value: Value) -> Tensor: ...

    def known(self, value: Value) -> np.ndarray:
        """The contents of a constant, or of an input that decides the shape of the output."""

    def sizes(self, value: Value) -> list[int]:
        """Like `known`, for a few integers that may be lengths."""

    def allocate(self, shape: Shape, dtype: np.dtype, order: Sequence[int] | None = None) -> Tensor:
        """A dense tensor whose axes lie in memory in `order`."""

    def allocate_result(self, value: Value, shape: Shape, dtype: np.dtype, order: Sequence[int]) -> Tensor:
        """Like `allocate`. A kernel that writes spaced pixels may get some of the channels of a Concat's result."""

    def extend(self, value: Value, shape: Shape) -> Tensor | None:
        """A tensor of this shape that starts with the value where it lies, if it is a stream's cache."""

    def joined(self, value: Value) -> Tensor | None:
        """The result of a Concat, if some of its inputs were written straight into it."""

    def constant(self, array: np.ndarray) -> Tensor:
        """A table that lives as long as the plan."""

    def copy(self, source: Tensor, target: Tensor) -> None: ...

    def arranged(self, tensor: Tensor, order: Sequence[int] | None = None) -> Tensor:
        """The tensor if it is dense in this order of axes, or else a copy that is."""

    def common_shape(self, values: Sequence[Value]) -> Shape:
        """The shape that the values broadcast to."""

    def dense(self, value: Value, shape: Shape | None = None) -> Tensor:
        """The value in row-major order, broadcast to `shape`. It is copied only if it does not lie so."""

    def call(self, call: Call) -> None: ...

    def launch(self, task: Callable[..., None], cycles: float, **arguments: Any) -> None:
        """Add a call of `task(code, ...)`, whose other parameters are annotated like the fields of `Arguments`."""


class Kernel:
    """The constructor does all the work that holds for every shape, compiling included, or raises `Declined`."""

    name = ""
    tier = "generated"
    takes_empty_inputs = False
    takes_half_caches = False  # a float32 input may come as float16
    takes_any_inputs = False  # it is planned even if all inputs are empty or constant

    def __init__(self, node: Node, store: Store) -> None:
        self.node = node

    def plan(self, planner: Planner) -> Mapping[Value, Tensor]:
        """Add the calls and return the outputs. No input is empty, unless `takes_empty_inputs` and another is not.

        Check every size that memory accesses rely on, and raise `Declined` or `ValueError` on a misfit. The host then
        runs the node for these shapes, and either gives the answer or words the error.
        """
        raise NotImplementedError


def operators_of(node: Node) -> list[Node]:
    """The plain operators that a node stands for, in order."""
    return [node] if node.body is None else [operator for inner in node.body for operator in operators_of(inner)]


def required(value: Value | None) -> Value:
    if value is None:
        raise Declined("an input or output is missing")
    return value


def input_at(node: Node, position: int) -> Value | None:
    return node.inputs[position] if position < len(node.inputs) else None


def require_float32(*values: Value | None) -> None:
    for value in values:
        if value is not None and value.dtype != np.float32:
            raise Declined(f"{value.name} is {value.dtype or 'of unknown type'}, not float32")


# Waking the other threads and meeting them again costs about this many cycles, so smaller jobs stay whole.
_SMALLEST_TASK = 6_000
_TASKS_PER_THREAD = 8
# The caller offers each thread its share, and later sees that it is done. Each takes a cache line from another core.
_CYCLES_PER_THREAD = 500


def threads_worth_using(threads: int, cycles: float) -> int:
    """The count at which `cycles / count + count * _CYCLES_PER_THREAD` is least."""
    return max(1, min(threads, math.isqrt(int(roughly(cycles)) // _CYCLES_PER_THREAD)))


def task_count(threads: int, cycles: float, most: int) -> int:
    """How many tasks to cut a job into. Several for each thread let a fast one help a slow one."""
    threads = threads_worth_using(threads, cycles)
    count = int(min(roughly(cycles) // _SMALLEST_TASK, threads * _TASKS_PER_THREAD if threads > 1 else 1, most))
    return max(1, count - count % threads if count > threads else count)
