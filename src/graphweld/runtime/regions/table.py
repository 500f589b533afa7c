"""A run of native stages, written out as the table that the runner reads."""

import array
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from graphweld.kernels.threads.runner import FIELD, Table, counter_bytes
from graphweld.runtime.host import failure
from graphweld.runtime.regions.members import Member
from graphweld.runtime.regions.schedule import NativeStage
from graphweld.runtime.regions.workspace import Needs, Workspace

# Starting a team pays only if the other threads can take over this many cycles.
_WORTH_A_TEAM = 12_000


class NativeTable:
    def __init__(self, stages: Sequence[NativeStage], threads: int) -> None:
        words: list[Any] = []
        relocations: list[int] = []
        calls: list[int] = []
        heads: list[int] = []
        self._owners: list[tuple[Member, str, int, float]] = []  # with each call's failure, stage and cycles
        self._constants: list[np.ndarray] = []
        shared_cycles = scratch = 0.0
        for number, stage in enumerate(stages):
            first_call, tasks, cycles = len(self._owners), 0, 0.0
            for call, member in stage.calls:
                calls += call.function, len(words), tasks, tasks + call.tasks
                self._owners.append((member, call.failure, number, call.cycles + 1))
                tasks, cycles = tasks + call.tasks, cycles + call.cycles
                if scratch < call.scratch:
                    scratch = call.scratch
                start = len(words)
                words += call.words
                for place in call.places:
                    tensor = words[start + place]
                    buffer = tensor.buffer
                    words[start + place] = buffer.offset + tensor.offset
                    if buffer.constant is None:
                        relocations += start + place, buffer.slot
                    else:
                        self._constants.append(buffer.constant)
            heads += first_call, tasks, stage.calls[0][0].owns_threads
            shared_cycles += cycles * (tasks > 1)
        self.threads = threads if shared_cycles > 2 * _WORTH_A_TEAM else 1
        self._memory = np.asarray(array.array("q", [0] * len(Table._fields) + words + relocations + calls + heads))
        self._address = self._memory.ctypes.data
        at_words = self._address + 8 * len(Table._fields)
        at_calls = at_words + 8 * (len(words) + len(relocations))
        self._memory[: len(Table._fields)] = Table(
            at_words,
            len(words),
            at_words + 8 * len(words),
            len(relocations) // 2,
            at_calls,
            at_calls + 8 * len(calls),
            len(stages),
            self.threads,
        )
        self.needs = Needs(0, 8 * len(words), counter_bytes(len(stages), self.threads), int(scratch) + 8)
        self.size = 2 * self._memory.nbytes

    def run(self, workspace: Workspace) -> None:
        workspace.frame[FIELD.table] = self._address
        failed = workspace.pool.run(workspace.frame, self.threads)
        if failed:
            member, problem, *_ = self._owners[failed - 1]
            raise failure(member.node, problem)

    def profile(self, workspace: Workspace, seconds: dict[Member, float]) -> None:
        """Calls that share a stage share its time by their estimated costs."""
        _, _, stages, costs = zip(*self._owners, strict=True)
        totals = np.bincount(stages, costs)
        clock = np.zeros(len(totals) + 1, np.int64)
        workspace.frame[FIELD.clock] = clock.ctypes.data
        began = time.perf_counter()
        try:
            self.run(workspace)
        finally:
            workspace.frame[FIELD.clock] = 0
        ticks = np.maximum(np.diff(clock), 0) + 1e-9
        seconds_per_cycle = ticks * (time.perf_counter() - began) / ticks.sum() / totals
        for member, _, stage, cycles in self._owners:
            seconds[member] += seconds_per_cycle[stage] * cycles
