"""Operators that run in NumPy between the native calls of a plan."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from graphweld.errors import GraphweldError
from graphweld.kernels.nodes import Node
from graphweld.kernels.tensors import Shape, Tensor
from graphweld.kernels.threads.records import Frame
from graphweld.operators import record_of
from graphweld.runtime.host import Run, failure

# In a run's frame, the addresses of the slots follow the runner's own fields.
FIRST_SLOT = len(Frame)


@dataclass(slots=True)
class HostCall:
    """Each result is put in the slot of its tensor."""

    node: Node
    run: Run
    operands: list[Tensor | np.ndarray | None]
    results: list[Tensor]


def rehearse(node: Node, run: Run, operands: Sequence[Tensor | np.ndarray | None]) -> Sequence[np.ndarray]:
    """Learn the shapes of a host operator's results by running it on blank data."""
    if (operator := record_of(node.op)).is_custom:  # it may refuse such data, and it declares its results
        from graphweld.operators.custom.declarations import results_for

        try:
            declared = results_for(operator, node.op, operands)
        except (GraphweldError, ValueError) as error:
            raise failure(node, error) from error
        return [np.broadcast_to(np.zeros((), dtype), cast(Shape, shape)) for dtype, shape in declared]

    def filled(make: Callable[[np.dtype], np.ndarray]) -> list[np.ndarray | None]:
        return [
            np.broadcast_to(make(item.dtype), item.shape) if isinstance(item, Tensor) else item for item in operands
        ]

    try:
        return run(filled(lambda dtype: np.array("0", object) if dtype.hasobject else np.zeros((), dtype)))
    except GraphweldError as error:
        try:  # zero is no divisor, and no length
            return run(filled(lambda dtype: np.ones((), dtype)))
        except GraphweldError:
            raise error from error.__cause__


def read_slot(source: Any, slots: Sequence[np.ndarray]) -> Any:
    if type(source) is not Tensor:
        return source
    buffer = source.buffer
    base = slots[buffer.slot]
    if source.dtype.hasobject:  # such tensors are never views
        return base
    if 0 in source.shape:
        return np.empty(source.shape, source.dtype)
    if source.dtype.kind == "V":  # NumPy's buffer protocol does not know bfloat16 and its kin
        base = base.reshape(-1).view(np.uint8)
    return np.ndarray(source.shape, source.dtype, base, buffer.offset + source.offset, source.strides)


def run_on_host(call: HostCall, slots: list[Any], frame: Any) -> None:
    with np.errstate(all="ignore"):
        results = call.run([read_slot(operand, slots) for operand in call.operands])
    for tensor, array in zip(call.results, results, strict=True):
        if array.shape != tensor.shape or array.dtype != tensor.dtype:
            raise failure(call.node, "its shape depends on data, so it cannot be in a static region")
        if array.base is not None or not array.flags.c_contiguous:  # it may be a view of the arena, which moves on
            array = array.copy()
        slots[tensor.buffer.slot] = array
        frame[FIRST_SLOT + tensor.buffer.slot] = array.ctypes.data
