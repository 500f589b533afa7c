"""A segment with its calls and its memory laid out, ready to run."""

import itertools
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from graphweld.kernels.lengths import Length, roughly
from graphweld.kernels.memory import data_address
from graphweld.kernels.tensors import Shape, Tensor
from graphweld.runtime.regions.host_calls import FIRST_SLOT, read_slot, run_on_host
from graphweld.runtime.regions.members import Member
from graphweld.runtime.regions.outputs import Outputs
from graphweld.runtime.regions.planner import SegmentPlanner
from graphweld.runtime.regions.schedule import NativeStage, schedule
from graphweld.runtime.regions.table import NativeTable
from graphweld.runtime.regions.tracing import TracingPlanner
from graphweld.runtime.regions.workspace import Needs, Workspace

# What the Python objects of a plan and of a host call take, about.
_OVERHEAD = 2000


# For one run of a plan that has lengths: what `TracingPlanner.binder` describes.
Binding = tuple[list[Any], list[Any], list[Shape], list[Any]]


class Plan:
    """Never changes once made, so threads share it."""

    bind: Callable[[Sequence[Any]], Binding | None]  # of a plan with lengths. None says that the inputs do not fit it

    def __init__(
        self, planner: SegmentPlanner, outputs: Sequence[Tensor | np.ndarray | str], side_by_side: bool
    ) -> None:
        stages, arena = schedule(planner.calls, side_by_side)
        lengths: dict[str, tuple[int, Length]] = {}

        def slot_of(length: Length) -> int:
            return lengths.setdefault(length.name, (planner.slot_count + len(lengths), length))[0]

        tracer = planner if isinstance(planner, TracingPlanner) else None
        slots = slot_of if tracer and tracer.trace.has_lengths else None
        self._steps: list[Any] = []
        for is_native, run in itertools.groupby(stages, lambda stage: isinstance(stage, NativeStage)):
            group: list[Any] = list(run)
            self._steps += [NativeTable(group, planner.threads, slots)] if is_native else group
        tables = [step for step in self._steps if isinstance(step, NativeTable)]
        needs = [Needs(slots=planner.slot_count + len(lengths), arena=arena), *(table.needs for table in tables)]
        self.needs = Needs._make(map(max, zip(*needs, strict=True)))
        self._blanks = [None] * planner.slot_count
        self._fresh = [(item.buffer.slot, item.dtype) for item in planner.fresh]
        self._shapes = [item.shape for item in planner.fresh]
        self._output_bytes = sum(roughly(item.buffer.size) for item in planner.fresh)
        self._outputs = self._sources(planner, outputs)
        self.size = sum(item.nbytes for item in planner.tables) + sum(table.size for table in tables)
        self.size += _OVERHEAD * (1 + len(self._steps))
        if tracer:
            computed = [item for item in outputs if isinstance(item, str)]
            self.bind = tracer.binder([length for _, length in lengths.values()], computed)

    @staticmethod
    def _sources(planner: SegmentPlanner, outputs: Sequence[Tensor | np.ndarray | str]) -> list[Any]:
        """For each output its slot, or something to copy. Those that a binding gives follow the slots."""
        fresh, beyond = set(planner.fresh), itertools.count(planner.slot_count)
        sources: list[Any] = []
        for item in outputs:
            if isinstance(item, Tensor):
                sources.append(item.buffer.slot if item in fresh else item.pinned())
            else:
                sources.append(next(beyond) if isinstance(item, str) else item)
        return sources

    def lone_table(self) -> NativeTable | None:
        """The table, if one native call runs the whole plan."""
        step = self._steps[0] if len(self._steps) == 1 else None
        return step if type(step) is NativeTable and not step.uses_openmp else None

    def lasting_outputs(self, workspace: Workspace) -> list[np.ndarray]:
        """Dense arrays that hold the outputs after each run of the lone table. No output may be a view of an input."""
        arrays = {}
        for (slot, dtype), shape in zip(self._fresh, self._shapes, strict=True):
            arrays[slot] = np.empty(shape, dtype)
            workspace.frame[FIRST_SLOT + slot] = data_address(arrays[slot])
        return [arrays[item] if type(item) is int else np.asarray(item, order="C") for item in self._outputs]

    def run(
        self,
        arrays: Sequence[np.ndarray],
        binding: Binding | None,
        workspace: Workspace,
        memory: Outputs,
        seconds: dict[Member, float] | None = None,
    ) -> list[np.ndarray]:
        if workspace.fitted is not self.needs:
            workspace.fit(self.needs)
        frame = workspace.frame
        if binding is None:
            slots: list[Any] = self._blanks.copy()
            shapes = self._shapes
            for slot, array in enumerate(arrays, 1):
                slots[slot] = array = array if array.flags.c_contiguous else array.copy()
                frame[FIRST_SLOT + slot] = data_address(array)
        else:
            slots, words, shapes, computed = binding
            frame[FIRST_SLOT + 1 : FIRST_SLOT + 1 + len(words)] = words
            slots += computed
            memory.expect(self._output_bytes)
        slots[0] = workspace.arena
        for (slot, dtype), shape in zip(self._fresh, shapes):  # noqa: B905 (a keyword makes zip slower)
            slots[slot], frame[FIRST_SLOT + slot] = memory.take(shape, dtype)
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
