"""Plans a segment again, and keeps the calls of every node whose inputs lie as they did the last time.

A decoder's cache grows with each token, but only its attention sees that. The rest of the model keeps its calls.
"""

from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from graphweld.kernels.kernel import Call
from graphweld.kernels.movement.copy import Copier
from graphweld.kernels.nodes import Value
from graphweld.kernels.store import Store
from graphweld.kernels.tensors import Buffer, Tensor
from graphweld.runtime.regions.host_calls import HostCall
from graphweld.runtime.regions.joining import Share
from graphweld.runtime.regions.members import Member
from graphweld.runtime.regions.planner import SegmentPlanner
from graphweld.runtime.regions.twins import SMALL


class _Work(NamedTuple):
    """What planning one member added."""

    calls: list[tuple[Call | HostCall, Member]]
    buffers: list[Buffer]
    slots: list[Buffer]
    tables: list[np.ndarray]
    stands_alone: bool  # False if it uses a copy or a Concat's result that another member allocated


class Replanner(SegmentPlanner):
    """A member that is planned again gets its old buffers back, so that the calls of its readers stay right.

    Call `restart` between plans. It changes the buffers, so a finished plan must not refer to them.
    """

    def __init__(self, copier: Copier, store: Store, shares: Mapping[Value, Share]) -> None:
        super().__init__(copier, store, shares)
        self._work: dict[Member, _Work] = {}
        self._layouts: dict[Value, Hashable] = {}
        self._changed: set[Value] = set()
        self._spare: Iterator[Buffer] = iter(())
        self._buffers: list[Buffer] = []
        self._slots: list[Buffer] = []
        self._stands_alone = True

    def restart(self) -> None:
        for work in self._work.values():
            for buffer in work.buffers:
                buffer.slot = buffer.offset = 0
                buffer.first_use = buffer.last_use = buffer.writer = -1
        self._changed.clear()
        self._begin()

    def add_input(self, value: Value, array: np.ndarray, decides_shapes: bool) -> None:
        self._begin_work([self._tensors[value].buffer] if value in self._tensors else ())
        super().add_input(value, array, decides_shapes)
        self._note_change(value)

    def add(self, member: Member) -> None:
        work = self._work.get(member)
        if work is not None and work.stands_alone and self._changed.isdisjoint(member.computed_reads):
            self.calls += work.calls
            self.tables += work.tables
            for buffer in work.slots:
                self._give_slot(buffer)
            return
        outputs = [value for value in member.node.outputs if value is not None]
        for value in outputs:
            self._tensors.pop(value, None)
            self._known.pop(value, None)
        calls, tables = len(self.calls), len(self.tables)
        self._begin_work(() if work is None else work.buffers)
        self._stands_alone = not member.is_joining
        super().add(member)
        self._work[member] = _Work(
            self.calls[calls:], self._buffers, self._slots, self.tables[tables:], self._stands_alone
        )
        for value in outputs:
            self._note_change(value)

    def add_output(self, value: Value) -> Tensor | np.ndarray:
        self._begin_work(())
        return super().add_output(value)

    def _begin_work(self, spare: Iterable[Buffer]) -> None:
        self._spare, self._buffers, self._slots, self._stands_alone = iter(spare), [], [], True

    def _new_buffer(self, size: int) -> Buffer:
        buffer = next(self._spare, None) or Buffer(size)
        buffer.size = size
        self._buffers.append(buffer)
        return buffer

    def _in_new_slot(self, array: np.ndarray) -> Tensor:
        tensor = super()._in_new_slot(array)
        self._slots.append(tensor.buffer)
        return tensor

    def _borrowed(self, copy: Tensor) -> Tensor:
        self._stands_alone &= copy.buffer in self._buffers
        return copy

    def _note_change(self, value: Value) -> None:
        layout: Hashable = object()  # differs from every other
        if (array := self._known.get(value)) is not None:
            if array.size <= SMALL and not array.dtype.hasobject:
                layout = array.shape, array.dtype, array.tobytes()
        elif (tensor := self._tensors.get(value)) is not None:
            layout = tensor.buffer, tensor.shape, tensor.strides, tensor.offset, tensor.dtype
        if self._layouts.get(value) != layout:
            self._layouts[value] = layout
            self._changed.add(value)
