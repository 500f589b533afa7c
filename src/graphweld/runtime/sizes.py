"""Refuses a host operator whose operands ask for more memory than there is, before it allocates.

Only these operators turn a few numbers into a tensor of any size. The system would often grant the memory,
and then kill the process when it is written.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from graphweld.kernels.nodes import Node
from graphweld.runtime.resources import memory_limit


def _expanded(x: np.ndarray, shape: np.ndarray) -> int:
    sizes, own = shape.ravel().tolist(), x.shape
    rank = max(len(sizes), len(own))
    pairs = zip([1] * (rank - len(sizes)) + sizes, (1,) * (rank - len(own)) + own, strict=True)
    return math.prod(size if old == 1 else old for size, old in pairs)


def _padded(x: np.ndarray, pads: np.ndarray, value: Any = None, axes: np.ndarray | None = None) -> int:
    shape = list(x.shape)
    for axis, before, after in zip(range(x.ndim) if axes is None else axes, *pads.reshape(2, -1).tolist(), strict=True):
        shape[axis] = max(0, shape[axis] + before + after)
    return math.prod(shape)


def _resized(x: np.ndarray, *rest: np.ndarray | None) -> float:
    # The last operand that is not empty holds the scales or the sizes. Sizes for some axes only give a lower bound.
    last = [operand for operand in rest if operand is not None and operand.size][-1]
    return math.prod(last.tolist()) * (1 if last.dtype.kind == "i" else x.size)


_ELEMENTS: dict[str, Callable[..., float]] = {
    "ConstantOfShape": lambda shape: math.prod(shape.tolist()),
    "Expand": _expanded,
    "OneHot": lambda indices, depth, values: indices.size * depth.item(),
    "Pad": _padded,
    "Range": lambda start, limit, delta: (limit.item() - start.item()) / delta.item(),
    "Resize": _resized,
    "Tile": lambda x, repeats: x.size * math.prod(repeats.tolist()),
    "Upsample": _resized,
}


def with_size_check(node: Node, implementation: Callable[..., Any]) -> Callable[..., Any]:
    count_elements = _ELEMENTS.get(node.op.type)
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
