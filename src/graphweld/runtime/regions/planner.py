"""Works through a segment with the sizes filled in, and records the calls that compute it."""

import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from graphweld.errors import GraphweldError, GraphweldWarning
from graphweld.kernels.generated.copy import Copier, is_copyable
from graphweld.kernels.kernel import Call, Declined
from graphweld.kernels.nodes import Node, Value
from graphweld.kernels.tensors import Buffer, Shape, Tensor, dense_strides
from graphweld.operators import is_deterministic
from graphweld.runtime.host import Run, failure
from graphweld.runtime.regions.members import READS_ONLY_SHAPE, Member, Role
from graphweld.runtime.regions.views import VIEWS, stand_in
from graphweld.runtime.regions.workspace import memory_limit

# Below this many elements, running a kernel's node on the host is too cheap to warn about.
_NOTICEABLE = 1 << 16


@dataclass(slots=True)
class HostCall:
    """Each result is put in the slot of its tensor."""

    node: Node
    run: Run
    operands: list[Tensor | np.ndarray | None]
    results: list[Tensor]


class SegmentPlanner:
    """Slot 0 is the arena. The segment's inputs follow, then the results of host calls and the fresh outputs."""

    def __init__(self, copier: Copier, threads: int) -> None:
        self.threads, self._copier = threads, copier
        self.calls: list[tuple[Call | HostCall, Member]] = []
        self.slot_count = 1
        self.fresh: list[Tensor] = []
        self.tables: list[np.ndarray] = []
        self._tensors: dict[Value, Tensor] = {}
        self._known: dict[Value, np.ndarray] = {}
        self._producers: dict[Value | None, Member] = {}
        self._copies: dict[tuple, Tensor] = {}

    def add_input(self, value: Value, array: np.ndarray, decides_shapes: bool) -> None:
        self._tensors[value] = self._in_new_slot(array)
        if decides_shapes:
            self._known[value] = array.copy()

    def add(self, member: Member) -> None:
        self._member = member
        self._producers.update(dict.fromkeys(member.node.outputs, member))
        if member.role == Role.VIEW and self._try_view(member):
            return
        if member.role == Role.NATIVE and self._try_kernel(member):
            return
        for node, run in member.on_host:
            self._on_host(node, run)

    def add_output(self, value: Value) -> Tensor | np.ndarray:
        """One of the `fresh` tensors, or else something for each run to copy."""
        if value in self._known:
            return self._known[value]
        tensor, self._member = self._tensors[value], self._producers[value]
        buffer = tensor.buffer
        whole = tensor.is_contiguous() and tensor.size * tensor.dtype.itemsize == buffer.size and not tensor.offset
        if buffer.slot and (not is_copyable(tensor) or tensor.size < _NOTICEABLE):
            return tensor.view(tensor.shape, tensor.strides)
        if buffer.slot or buffer.constant is not None or not whole:
            source, tensor = tensor, self.allocate(tensor.shape, tensor.dtype)
            if tensor.size:
                self.copy(source, tensor)
        tensor.buffer.slot, self.slot_count = self.slot_count, self.slot_count + 1
        self.fresh.append(tensor)
        return tensor

    def tensor(self, value: Value) -> Tensor:
        if value not in self._tensors:
            self._tensors[value] = self.constant(self.known(value), counted=False)
        return self._tensors[value]

    def known(self, value: Value) -> np.ndarray:
        array = self._known.get(value, value.constant)
        if array is None:
            raise Declined(f"{value.name} is computed from data")
        return array

    def allocate(self, shape: Shape, dtype: np.dtype, order: Sequence[int] | None = None) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        if size > memory_limit():
            raise failure(self._member.node, f"a tensor of shape {shape} is larger than this machine's memory")
        return Tensor(Buffer(size), dtype, shape, dense_strides(shape, dtype.itemsize, order))

    def constant(self, array: np.ndarray, counted: bool = True) -> Tensor:
        if counted:
            self.tables.append(array)
        return Tensor.of_constant(array)

    def copy(self, source: Tensor, target: Tensor) -> None:
        self.call(self._copier.call(source, target))

    def arranged(self, tensor: Tensor, order: Sequence[int] | None = None) -> Tensor:
        if (tensor if order is None else tensor.transposed(order)).is_contiguous():
            return tensor
        key = tensor.buffer, tensor.offset, tensor.shape, tensor.strides, None if order is None else tuple(order)
        if key not in self._copies:
            self._copies[key] = self.allocate(tensor.shape, tensor.dtype, order)
            self.copy(tensor, self._copies[key])
        return self._copies[key]

    def call(self, call: Call) -> None:
        self.calls.append((call, self._member))

    def _in_new_slot(self, array: np.ndarray) -> Tensor:
        buffer, self.slot_count = Buffer(array.nbytes, self.slot_count), self.slot_count + 1
        return Tensor(buffer, array.dtype, array.shape, dense_strides(array.shape, array.itemsize))

    def _is_known(self, value: Value | None) -> bool:
        return value is None or value.constant is not None or value in self._known

    def _try_view(self, member: Member) -> bool:
        ((node, run),) = member.on_host
        source, *others = node.inputs
        if source is None or self._is_known(source) or not all(map(self._is_known, others)):
            return False
        tensor, rest = self._tensors[source], [value and self.known(value) for value in others]
        if not tensor.size or not is_copyable(tensor):
            return False
        make = VIEWS[node.op.type]
        views = make(tensor, lambda array: run([array, *rest]))
        if views[0] is None:
            views = make(self.arranged(tensor), lambda array: run([array, *rest]))
        self._tensors.update((value, view) for value, view in zip(node.outputs, views, strict=False) if value and view)
        return True

    def _try_kernel(self, member: Member) -> bool:
        assert member.kernel is not None
        tensors = [(value, self.tensor(value)) for value in member.reads if value.constant is None]
        if any(0 in tensor.shape or tensor.dtype != value.dtype for value, tensor in tensors):
            return False
        if all(self._is_known(value) for value, _ in tensors):
            return False  # it is part of the arithmetic that decides a shape
        try:
            self._tensors.update(member.kernel.plan(self))
        except (Declined, ValueError) as refusal:
            for node, run in member.on_host:
                self._on_host(node, run)
            if any(tensor.size >= _NOTICEABLE for _, tensor in tensors):
                message = f"node {member.names[0]!r} runs in NumPy for these shapes: {refusal}"
                warnings.warn(message, GraphweldWarning, stacklevel=2)
        return True

    def _on_host(self, node: Node, run: Run) -> None:
        """Evaluate the node now if its inputs are known, and else leave it to each run."""
        operands = [
            value and (self.known(value) if self._is_known(value) else self._tensors[value]) for value in node.inputs
        ]
        if node.op.type in READS_ONLY_SHAPE:
            operands = [stand_in(item.shape) if isinstance(item, Tensor) else item for item in operands]
        if not any(isinstance(item, Tensor) for item in operands) and is_deterministic(node.op):
            results = run(operands)
            self._known.update((value, array) for value, array in zip(node.outputs, results, strict=False) if value)
            self.tables.extend(array for array in results if array.base is None)
            return
        tensors = [self._in_new_slot(array) for array in _rehearse(run, operands)]
        self._tensors.update((value, tensor) for value, tensor in zip(node.outputs, tensors, strict=False) if value)
        self.calls.append((HostCall(node, run, operands, tensors), self._member))


def _rehearse(run: Run, operands: Sequence[Tensor | np.ndarray | None]) -> Sequence[np.ndarray]:
    """Learn the shapes of a host operator's results by running it on blank data."""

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
