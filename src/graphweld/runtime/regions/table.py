"""A run of native stages, written out as the table that the runner reads."""

import array
import functools
import itertools
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from graphweld.errors import GraphweldError
from graphweld.kernels.kernel import threads_worth_using
from graphweld.kernels.lengths import Length, roughly, upper_bound
from graphweld.kernels.onednn.openmp import with_team
from graphweld.kernels.threads.cancelling import current_flag
from graphweld.kernels.threads.records import Frame, Stage, Table
from graphweld.kernels.threads.runner import CANCELLED
from graphweld.runtime.host import failure
from graphweld.runtime.regions.members import Member
from graphweld.runtime.regions.schedule import NativeStage
from graphweld.runtime.regions.workspace import Needs, Workspace

# Starting a team pays only if the other threads can take over this many cycles.
_WORTH_A_TEAM = 12_000
# Python acts on a signal only between native calls, so the main thread returns to it after about this many cycles.
BETWEEN_SIGNALS = 50_000_000
_TABLE = int(Frame.TABLE)


class NativeTable:
    def __init__(
        self, stages: Sequence[NativeStage], threads: int, slot_of: Callable[[Length], int] | None = None
    ) -> None:
        """`slot_of` says where each run will put a length."""
        words: list[Any] = []
        relocations: list[int] = []
        calls: list[int] = []
        heads: list[int] = []
        self._owners: list[tuple[Member, str, int, float]] = []  # with each call's failure, stage and cycles
        self._constants: list[np.ndarray] = []
        self._stops = [0]
        shared_cycles = unbroken_cycles = scratch = 0.0
        for number, stage in enumerate(stages):
            first_call, tasks, cycles = len(self._owners), 0, 0.0
            for call, member in stage.calls:
                if slot_of is not None:
                    call.tasks, call.cycles, call.scratch = (
                        int(call.tasks),
                        roughly(call.cycles),
                        upper_bound(call.scratch),
                    )
                calls += call.function, len(words), tasks, tasks + call.tasks, member.flushes, call.flushes_if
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
            width = threads_worth_using(min(tasks, threads), cycles)
            heads += first_call, tasks, 0 if stage.calls[0][0].owns_threads else width, int(cycles)
            shared_cycles += cycles * (width > 1)
            if unbroken_cycles > BETWEEN_SIGNALS:
                self._stops.append(number)
                unbroken_cycles = 0
            unbroken_cycles += cycles / width
        self._stops.append(len(stages))
        for place, word in enumerate(words) if slot_of else ():
            if slot_of and type(word) is Length:
                words[place] = 0
                relocations += place, slot_of(word)
        widths = heads[Stage.position("threads") :: Stage.word_count()]
        self.threads = max(widths) if shared_cycles > 2 * _WORTH_A_TEAM else 1
        self.uses_openmp = 0 in widths
        self._memory = np.asarray(array.array("q", [0] * Table.word_count() + words + relocations + calls + heads))
        self._address = self._memory.ctypes.data
        at_words = self._address + 8 * Table.word_count()
        at_calls = at_words + 8 * (len(words) + len(relocations))
        self._memory[: Table.word_count()] = Table(
            template=at_words,
            template_size=len(words),
            relocations=at_words + 8 * len(words),
            relocation_count=len(relocations) // 2,
            calls=at_calls,
            stages=at_calls + 8 * len(calls),
            threads=self.threads,
        ).words()
        self.needs = Needs(words=8 * len(words), scratch=int(scratch) + 8)
        self.cycles = sum(cycles for *_, cycles in self._owners)
        self.size = 2 * self._memory.nbytes

    def run(self, workspace: Workspace) -> None:
        workspace.frame[_TABLE], stops = self._address, self._stops
        if len(stops) == 2 and not self.uses_openmp:
            failed = workspace.pool.run(workspace.address, self.threads, 0, stops[1], current_flag.get())
        else:
            failed = self._run_in_stretches(workspace)
        if failed:
            raise self._error(failed, workspace)

    def run_through(self, workspace: Workspace, routine: Callable[..., int], job: int) -> None:
        """Let a native routine run all the stages, as often as it likes."""
        workspace.frame[_TABLE], stages = self._address, self._stops[-1]
        if failed := workspace.pool.run_through(
            routine, job, workspace.address, self.threads, stages, current_flag.get()
        ):
            raise self._error(failed, workspace)

    def _error(self, failed: int, workspace: Workspace) -> GraphweldError:
        if failed == CANCELLED:
            return GraphweldError("the run was cancelled")
        member, problem, *_ = self._owners[failed - 1]
        return failure(member.node, problem.replace("{status}", str(workspace.frame[Frame.STATUS])))

    def _run_in_stretches(self, workspace: Workspace) -> int:
        stops = self._stops if threading.current_thread() is threading.main_thread() else [0, self._stops[-1]]
        for ends in itertools.pairwise(stops):
            stretch = functools.partial(workspace.pool.run, workspace.address, self.threads, *ends, current_flag.get())
            if failed := with_team(stretch) if self.uses_openmp else stretch():
                return failed
        return 0

    def profile(self, workspace: Workspace, seconds: dict[Member, float]) -> None:
        """Calls that share a stage share its time by their estimated costs."""
        _, _, stages, costs = zip(*self._owners, strict=True)
        totals = np.bincount(stages, costs)
        clock = np.zeros(len(totals) + 1, np.int64)
        workspace.frame[Frame.CLOCK] = clock.ctypes.data
        began = time.perf_counter()
        try:
            self.run(workspace)
        finally:
            workspace.frame[Frame.CLOCK] = 0
        ticks = np.maximum(np.diff(clock), 0) + 1e-9
        seconds_per_cycle = ticks * (time.perf_counter() - began) / ticks.sum() / totals
        for member, _, stage, cycles in self._owners:
            seconds[member] += seconds_per_cycle[stage] * cycles
