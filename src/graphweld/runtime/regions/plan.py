"""A segment with all sizes filled in, ready to run."""

import itertools
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from graphweld.kernels.tensors import Buffer, Tensor
from graphweld.runtime.regions.guards import with_guards
from graphweld.runtime.regions.host_calls import FIRST_SLOT, HostCall, read_slot, run_on_host
from graphweld.runtime.regions.members import Member
from graphweld.runtime.regions.planner import SegmentPlanner
from graphweld.runtime.regions.schedule import NativeStage, schedule
from graphweld.runtime.regions.table import NativeTable
from graphweld.runtime.regions.workspace import Needs, Workspace

# What the Python objects of a plan and of a host call take, about.
_OVERHEAD = 2000


class Plan:
    """Never changes once made, so threads share it."""

    def __init__(self, planner: SegmentPlanner, outputs: Sequence[Tensor | np.ndarray], side_by_side: bool) -> None:
        stages, arena = schedule(with_guards(planner.calls), side_by_side)
        self._steps: list[Any] = []
        for is_native, run in itertools.groupby(stages, lambda stage: isinstance(stage, NativeStage)):
            group: list[Any] = list(run)
            if is_native:
                self._steps.append(NativeTable(group, planner.threads))
                continue
            for call, member in group:
                operands, results = list(map(_settled, call.operands)), list(map(_settled, call.results))
                self._steps.append((HostCall(call.node, call.run, operands, results), member))
        tables = [step for step in self._steps if isinstance(step, NativeTable)]
        needs = [Needs(slots=planner.slot_count, arena=arena), *(table.needs for table in tables)]
        self.needs = Needs._make(map(max, zip(*needs, strict=True)))
        self._blanks = [None] * planner.slot_count
        self._fresh = [(item.buffer.slot, item.shape, item.dtype, item.buffer.size) for item in planner.fresh]
        self._outputs = [
            item.buffer.slot if isinstance(item, Tensor) and item in planner.fresh else _settled(item)
            for item in outputs
        ]
        self.size = sum(item.nbytes for item in planner.tables) + sum(table.size for table in tables)
        self.size += _OVERHEAD * (1 + len(self._steps))

    def run(
        self, arrays: Sequence[np.ndarray], workspace: Workspace, seconds: dict[Member, float] | None = None
    ) -> list[np.ndarray]:
        if workspace.fitted is not self.needs:
            workspace.fit(self.needs)
        frame = workspace.frame
        slots: list[Any] = self._blanks.copy()
        slots[0] = workspace.arena
        for slot, array in enumerate(arrays, 1):
            slots[slot] = array = array if array.flags.c_contiguous else array.copy()
            frame[FIRST_SLOT + slot] = array.ctypes.data
        for slot, shape, dtype, size in self._fresh:
            slots[slot] = array = workspace.output(shape, dtype, size)
            frame[FIRST_SLOT + slot] = array.ctypes.data
        for step in self._steps:
            if type(step) is not NativeTable:
                began = time.perf_counter()
                run_on_host(step[0], slots, frame)
                if seconds is not None:
                    seconds[step[1]] += time.perf_counter() - began
            elif seconds is None:
                step.run(workspace)
            else:
                step.profile(workspace, seconds)
        return [slots[item] if type(item) is int else read_slot(item, slots).copy() for item in self._outputs]


def _settled(item: Any) -> Any:
    """A tensor with a buffer of its own, since the planner may move its buffers for the next plan."""
    if type(item) is not Tensor:
        return item
    buffer = Buffer(item.buffer.size, item.buffer.slot, item.buffer.constant)
    buffer.offset = item.buffer.offset
    return Tensor(buffer, item.dtype, item.shape, item.strides, item.offset)
