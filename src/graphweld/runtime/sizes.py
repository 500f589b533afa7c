"""Refuses a host operator whose operands ask for more memory than there is, before it allocates.

Only a few operators turn a few numbers into a tensor of any size. The system would often grant the memory,
and then kill the process when it is written.
"""

from collections.abc import Callable
from typing import Any

from graphweld.kernels.nodes import Node
from graphweld.operators import record_of
from graphweld.runtime.resources import memory_limit


def with_size_check(node: Node, implementation: Callable[..., Any]) -> Callable[..., Any]:
    count_elements = record_of(node.op).elements
    if count_elements is None:
        return implementation
    output = node.outputs[0] if node.outputs else None
    itemsize = 1 if output is None or output.dtype is None else output.dtype.itemsize

    def run(*operands: Any) -> Any:
        try:
            size = count_elements(*operands) * itemsize
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError):
            size = 0  # an older form of the operator, or operands that it will refuse in its own words
        if size > memory_limit():
            raise ValueError(f"its output would be larger than this machine's {memory_limit() >> 20} MiB of memory")
        return implementation(*operands)

    return run
