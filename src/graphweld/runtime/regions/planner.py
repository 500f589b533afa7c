"""Works through a segment with the sizes filled in, and records the calls that compute it."""

import contextlib
import math
import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from graphweld.errors import GraphweldError, GraphweldWarning
from graphweld.kernels.arguments import parameters_of, run_task
from graphweld.kernels.kernel import Call, Declined, Kernel
from graphweld.kernels.movement.copy import Copier, is_copyable
from graphweld.kernels.nodes import Node, Value
from graphweld.kernels.store import Store
from graphweld.kernels.tensors import Buffer, Shape, Tensor, broadcast_shapes, channels_last, dense_strides
from graphweld.operators import is_deterministic, record_of
from graphweld.runtime.host import Run, failure
from graphweld.runtime.regions.host_calls import HostCall, rehearse
from graphweld.runtime.regions.joining import Share
from graphweld.runtime.regions.members import Member, Role
from graphweld.runtime.regions.repeats import SMALL, Recording
from graphweld.runtime.regions.views import stand_in, views_of
from graphweld.runtime.resources import memory_limit

# Below this many elements, running a kernel's node on the host is too cheap to warn about.
_NOTICEABLE = 1 << 16


class SegmentPlanner:
    """Slot 0 is the arena. The segment's inputs follow, then the results of host calls and the fresh outputs."""

    def __init__(self, copier: Copier, store: Store, shares: Mapping[Value, Share]) -> None:
        self.threads, self._store, self._copier, self._shares = store.threads, store, copier, shares
        self._tensors: dict[Value, Tensor] = {}
        self._known: dict[Value, np.ndarray] = {}
        self._producers: dict[Value | None, Member] = {}
        self.calls: list[tuple[Call | HostCall, Member]] = []
        self.slot_count = 1
        self.fresh: list[Tensor] = []
        self.tables: list[np.ndarray] = []
        self._copies: dict[tuple, Tensor] = {}
        self._joined: dict[Value, Tensor] = {}
        self._recordings: dict[tuple, tuple[Member, Recording]] = {}
        self._fresh_buffers: list[Buffer] = []
        self._is_replayable = False

    def add_input(self, value: Value, array: np.ndarray, decides_shapes: bool) -> None:
        self._tensors[value] = self._in_new_slot(array)
        if decides_shapes:
            self._known[value] = array.copy()

    def add(self, member: Member) -> None:
        self._member = member
        self._producers.update(dict.fromkeys(member.node.outputs, member))
        if member.repeat is not None:
            self._add_repeat(member)
        else:
            self._add_in_full(member)

    def _add_in_full(self, member: Member) -> bool:
        """Returns whether the member stayed off the host."""
        if member.role == Role.VIEW:
            if self._try_view(member):
                return True
        elif member.kernel is not None and self._try_kernel(member):
            return True
        for node, run in member.on_host:
            self._on_host(node, run)
        return False

    def _add_repeat(self, member: Member) -> None:
        """Replay the calls of an equal layer whose inputs lay the same way. Else plan in full, and record that."""
        key, inputs = self._layout_of_inputs(member)
        first, recording = self._recordings.get(key, (member, None))
        if recording is not None and (weights := member.weights_of_repeats.get(first)) is not None:
            with contextlib.suppress(KeyError):
                calls, outputs = recording.replay(inputs, weights)
                self.calls += [(call, member) for call in calls]
                self._define(member.node, outputs)
                return
        start, self._fresh_buffers, self._is_replayable = len(self.calls), [], True
        if self._add_in_full(member) and self._is_replayable:
            calls = [call for call, _ in self.calls[start:] if isinstance(call, Call)]
            outputs = [None if value is None else self._tensors[value] for value in member.node.outputs]
            own = Recording(inputs, tuple(self._fresh_buffers), calls, outputs)
            if recording is None:
                self._recordings[key] = member, own
            elif first not in member.weights_of_repeats:
                member.weights_of_repeats[first] = recording.match(own)

    def _layout_of_inputs(self, member: Member) -> tuple[tuple, list[Buffer]]:
        """A key that repeats share if their calls can be the same, and the buffers that this one reads."""
        key: list[object] = [member.repeat]
        inputs: list[Buffer] = []
        for value in member.computed_reads:
            if (array := self._known.get(value)) is not None and array.size <= SMALL:
                key.append((array.shape, array.dtype, array.tobytes()))
                continue
            tensor = self.tensor(value)
            inputs.append(tensor.buffer)
            key.append(array is None)
            key.append((tensor.shape, tensor.strides, tensor.offset, tensor.dtype, inputs.index(tensor.buffer)))
        return tuple(key), inputs

    def add_output(self, value: Value) -> Tensor | np.ndarray | str:
        """One of the `fresh` tensors, or else something for each run to copy."""
        if value in self._known:
            return self._known[value]
        tensor, self._member = self.tensor(value), self._producers[value]
        buffer = tensor.buffer
        whole = tensor.is_contiguous() and tensor.size * tensor.dtype.itemsize == buffer.size and not tensor.offset
        if self._can_be_read_in_its_slot(tensor):
            return tensor.view(tensor.shape, tensor.strides)
        if buffer.slot or buffer.constant is not None or not whole:
            source, tensor = tensor, self.allocate(tensor.shape, tensor.dtype)
            if tensor.size:
                self.copy(source, tensor)
        self._give_slot(tensor.buffer)
        self.fresh.append(tensor)
        return tensor

    def tensor(self, value: Value) -> Tensor:
        if value in self._known and self._known[value].size <= SMALL:
            self._is_replayable = False
        if value not in self._tensors:
            self._tensors[value] = Tensor.of_constant(self._contents(value))
        return self._tensors[value]

    def known(self, value: Value) -> np.ndarray:
        array = self._contents(value)
        self._is_replayable &= array.size <= SMALL
        return array

    def sizes(self, value: Value) -> list[int]:
        return self._parameter(value).ravel().tolist()

    def _contents(self, value: Value) -> np.ndarray:
        array = self._known.get(value, value.constant)
        if array is None:
            raise Declined(f"{value.name} is computed from data")
        return array

    def allocate(self, shape: Shape, dtype: np.dtype, order: Sequence[int] | None = None) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        if size > memory_limit():
            raise failure(self._member.node, f"a tensor of shape {shape} is larger than this machine's memory")
        self._fresh_buffers.append(Buffer(size))
        return Tensor(self._fresh_buffers[-1], dtype, shape, dense_strides(shape, dtype.itemsize, order))

    def allocate_result(self, value: Value, shape: Shape, dtype: np.dtype, order: Sequence[int]) -> Tensor:
        share = self._shares.get(value)
        if share is not None and shape[1:2] == (share.channels,) and tuple(order) == channels_last(len(shape)):
            wide = shape[0], share.total, *shape[2:]
            if share.whole not in self._joined:
                self._joined[share.whole] = self.allocate(wide, dtype, order)
            whole = self._joined[share.whole]
            whole.buffer.is_joint = True
            if (whole.shape, whole.dtype) == (wide, dtype):
                return whole.narrowed(1, share.start, share.channels)
        return self.allocate(shape, dtype, order)

    def extend(self, value: Value, shape: Shape) -> Tensor | None:
        return None

    def joined(self, value: Value) -> Tensor | None:
        return self._joined.get(value)

    def constant(self, array: np.ndarray) -> Tensor:
        self.tables.append(array)
        self._is_replayable = False
        return Tensor.of_constant(array)

    def copy(self, source: Tensor, target: Tensor) -> None:
        self.call(self._copier.call(source, target))

    def arranged(self, tensor: Tensor, order: Sequence[int] | None = None) -> Tensor:
        if (tensor if order is None else tensor.transposed(order)).is_contiguous():
            return tensor
        key = tensor.buffer, self._layout_key(tensor), None if order is None else tuple(order)
        if key not in self._copies:
            self._copies[key] = self.allocate(tensor.shape, tensor.dtype, order)
            self.copy(tensor, self._copies[key])
        return self._copies[key]

    def common_shape(self, values: Sequence[Value]) -> Shape:
        return broadcast_shapes(*(self.tensor(value).shape for value in values))

    def dense(self, value: Value, shape: Shape | None = None) -> Tensor:
        tensor = self.tensor(value) if shape is None else self.tensor(value).broadcast(tuple(shape))
        return self.arranged(tensor) if tensor.size else tensor

    def launch(self, task: Callable[..., None], cycles: float, **arguments: Any) -> None:
        record = parameters_of(task)(**arguments)
        self.call(record.call(self._store.routine(run_task, task), cycles=cycles, threads=self.threads))

    def call(self, call: Call) -> None:
        call.places = [place for place, word in enumerate(call.words) if type(word) is Tensor]
        self.calls.append((call, self._member))

    def _layout_key(self, tensor: Tensor) -> Hashable:
        return tensor.offset, tensor.shape, tensor.strides

    def _can_be_read_in_its_slot(self, tensor: Tensor) -> bool:
        return bool(tensor.buffer.slot) and (not is_copyable(tensor) or tensor.size < _NOTICEABLE)

    def _is_half(self, value: Value) -> bool:
        """Whether a stream keeps the value in 16 bits."""
        return False

    def _widened(self, value: Value) -> Tensor:
        tensor = self.tensor(value)
        if not self._is_half(value):
            return tensor
        wide = self.allocate(tensor.shape, np.dtype(np.float32))
        if wide.size:
            self.copy(tensor, wide)
        return wide

    def _give_slot(self, buffer: Buffer) -> None:
        buffer.slot, self.slot_count = self.slot_count, self.slot_count + 1

    def _in_new_slot(self, array: np.ndarray) -> Tensor:
        self._give_slot(buffer := Buffer(array.nbytes))
        return Tensor(buffer, array.dtype, array.shape, dense_strides(array.shape, array.itemsize))

    def _define(self, node: Node, tensors: Sequence[Tensor | None]) -> None:
        for value, tensor in zip(node.outputs, tensors, strict=False):
            if value and tensor:
                self._tensors[value] = tensor

    def _is_known(self, value: Value | None) -> bool:
        return value is None or value.constant is not None or value in self._known

    def _parameter(self, value: Value) -> np.ndarray:
        """The contents of an input that tells a view its sizes."""
        return self.known(value)

    def _try_view(self, member: Member) -> bool:
        ((node, run),) = member.on_host
        source, *others = node.inputs
        if source is None or self._is_known(source) or not all(map(self._is_known, others)):
            return False
        tensor, rest = self.tensor(source), [value and self._parameter(value) for value in others]
        if not tensor.size or not is_copyable(tensor):
            return False
        view = record_of(node.op).view
        try:
            views = views_of(tensor, view, run, rest)
        except (GraphweldError, ValueError):  # the host words the error
            return False
        if views[0] is None:
            views = views_of(self.arranged(tensor), view, run, rest)
        self._define(node, views)
        return True

    def _try_kernel(self, member: Member) -> bool:
        assert member.kernel is not None
        kernel, reads = member.kernel, member.computed_reads
        if not kernel.takes_any_inputs and all(map(self._is_known, reads)):
            return False  # it is part of the arithmetic that decides a shape
        if not kernel.takes_any_inputs and not self._suit(kernel, reads):
            return False
        halves = {value: self.tensor(value) for value in reads if not kernel.takes_half_caches and self._is_half(value)}
        self._tensors.update({value: self._widened(value) for value in halves})
        try:
            verdict = member.input_check.plan(self, reads) if member.input_check else None
            first = len(self.calls)
            self._tensors.update(kernel.plan(self))
            if verdict is not None:
                self._flush_if(verdict, first)
        except (Declined, MemoryError, ValueError) as refusal:
            self._decline(member, refusal)
        self._tensors.update(halves)
        return True

    def _flush_if(self, verdict: Tensor, first: int) -> None:
        """As one more word of each call from `first` on, the verdict is also scheduled before them."""
        for call, _ in self.calls[first:]:
            assert isinstance(call, Call)
            call.flushes_if = len(call.words)
            call.words, call.places = [*call.words, verdict], [*call.places, call.flushes_if]

    def _suit(self, kernel: Kernel, reads: Sequence[Value]) -> bool:
        empty = [0 in self.tensor(value).shape for value in reads]
        if all(empty) if kernel.takes_empty_inputs else any(empty):
            return False
        return all(self.tensor(value).dtype == value.dtype or self._is_half(value) for value in reads)

    def _decline(self, member: Member, refusal: Exception) -> None:
        self._is_replayable = False
        for node, run in member.on_host:
            self._on_host(node, run)
        if member.plugin or any(self.tensor(value).size >= _NOTICEABLE for value in member.computed_reads):
            message = f"node {member.names[0]!r} runs in NumPy for these shapes: {refusal}"
            warnings.warn(message, GraphweldWarning, stacklevel=2)

    def _operand(self, value: Value | None) -> Tensor | np.ndarray | None:
        if value is None:
            return None
        return self._contents(value) if self._is_known(value) else self._tensors[value]

    def _on_host(self, node: Node, run: Run) -> None:
        """Evaluate the node now if its inputs are known, and else leave it to each run."""
        operands = [self._operand(value) for value in node.inputs]
        if record_of(node.op).reads_only_shape:
            operands = [stand_in(item.shape) if isinstance(item, Tensor) else item for item in operands]
        if not any(isinstance(item, Tensor) for item in operands) and is_deterministic(node.op):
            results = run(operands)
            self._known.update((value, array) for value, array in zip(node.outputs, results, strict=False) if value)
            self.tables.extend(array for array in results if array.base is None)
            return
        tensors = [self._in_new_slot(array) for array in rehearse(node, run, operands)]
        self._define(node, tensors)
        self.calls.append((HostCall(node, run, operands, tensors), self._member))
