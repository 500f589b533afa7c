"""Times a run's tasks on one core, and replays them as the pool would deal them to many.

A task costs what it did here, so this shows work that is serial, uneven or done twice, and what barriers add. It cannot
show a limit of memory bandwidth, traffic between caches, or a clock that slows as more cores work.
"""

import ctypes
import heapq
import time
from collections.abc import Callable
from dataclasses import dataclass
from unittest import mock

import numpy as np

from graphweld.kernels.kernel import Call
from graphweld.kernels.language import I64, Code, Pointer
from graphweld.kernels.language.jit import native_function
from graphweld.kernels.nodes import Node
from graphweld.kernels.store import Store
from graphweld.kernels.threads.pool import Pool, address_of
from graphweld.kernels.threads.records import Frame, Stage, Table
from graphweld.kernels.threads.tasks import Hand, keeping_mode
from graphweld.operators.op import Op
from graphweld.runtime.regions.members import Member, Role
from graphweld.runtime.regions.schedule import NativeStage
from graphweld.runtime.regions.table import NativeTable
from graphweld.runtime.regions.workspace import Workspace

_CLOCK = address_of(ctypes.CDLL(None), "clock_gettime")
_BARRIERS = 2000


@dataclass
class TimedStage:
    """The seconds of each task right `after` the one before it, whose scratch it may reuse, and `afresh`."""

    kernel: str
    threads: int
    after: np.ndarray
    afresh: np.ndarray


@dataclass
class Recording:
    stages: list[TimedStage]
    python: float

    def keep_fastest(self, other: "Recording") -> None:
        self.python = min(self.python, other.python)
        for ours, theirs in zip(self.stages, other.stages, strict=True):
            ours.after, ours.afresh = np.minimum(ours.after, theirs.after), np.minimum(ours.afresh, theirs.afresh)


def _time_tasks(code: Code) -> None:
    """Writes a `timespec` before each task of a stage, and after the last."""
    frame, stage, clock, times, afresh = code.parameters(5)
    hand, tasks = Hand(code, Pointer.at(code.integer(0), I64)), Stage.read(code, stage).tasks
    with keeping_mode(code):
        for task in code.range(-1, tasks + 1):
            code.call(clock, time.CLOCK_THREAD_CPUTIME_ID, times + 16 * (task + 1))
            with code.when(afresh.differs(0)):
                hand.forget()
            with code.when((task >= 0) & (task < tasks)):
                hand.run(Pointer.at(frame, I64), Pointer.at(stage, I64), task, 0)


def _record_once(run: Callable[[], object], afresh: bool) -> Recording:
    stages, native = [], []
    timer = native_function(Store(1).routine(_time_tasks), 5)

    def run_timed(table: NativeTable, workspace: Workspace) -> None:
        began, workspace.frame[Frame.TABLE] = time.thread_time(), table._address
        workspace.pool.run(workspace.address, 1, 0, 0, 0)  # only fills in the addresses
        for number, member in {stage: member for member, _, stage, _ in table._owners}.items():
            address = int(table._memory[Table.position("stages")]) + 8 * Stage.word_count() * number
            words = (ctypes.c_int64 * Stage.word_count()).from_address(address)
            times = np.zeros((words[Stage.position("tasks")] + 2, 2), np.int64)
            timer(workspace.address, address, _CLOCK, times.ctypes.data, afresh)
            gaps = np.diff(times @ [10**9, 1]) / 1e9
            seconds = np.maximum(gaps[1:] - min(gaps), 0)  # the first gap is empty, and times the clock itself
            kernel = member.kernel.name if member.kernel else "copy"
            stages.append(TimedStage(kernel, words[Stage.position("threads")], seconds, seconds))
        native.append(time.thread_time() - began)

    with mock.patch.object(NativeTable, "run", run_timed):
        began = time.thread_time()
        run()
        return Recording(stages, time.thread_time() - began - sum(native))


def record(run: Callable[[], object], threads: int) -> Recording:
    """`run` runs a session that was compiled for so many threads."""
    recording = _record_once(run, afresh=False)
    if threads > 1:
        for stage, again in zip(recording.stages, _record_once(run, afresh=True).stages, strict=True):
            stage.afresh = again.afresh
    return recording


def _do_a_little(code: Code) -> None:
    """Long enough for a worker to claim its task before the caller comes for it."""
    words, _, _ = code.parameters(3)
    for _ in code.range(3000):
        Pointer.at(words, I64).acquire()


def measure_barrier() -> float:
    """The seconds that two real threads take over a stage of two tasks, beyond what one thread takes for one task."""

    def seconds(threads: int) -> float:
        store, member = Store(threads), Member(Node("probe", Op("Probe", 1), (), ()), Role.NATIVE, None)
        call = Call(store.routine(_do_a_little), [0], [], threads, 1e4)
        table = NativeTable([NativeStage([(call, member)], False)] * _BARRIERS, threads)
        workspace, times = Workspace(Pool(store, threads), threads), []
        workspace.fit(table.needs._replace(slots=1))
        for _ in range(30):
            began = time.perf_counter()
            table.run(workspace)
            times.append(time.perf_counter() - began)
        return min(times) / _BARRIERS

    return max(seconds(2) - seconds(1), 0)


def replay(stage: TimedStage, barrier: float) -> float:
    """The stage's seconds. Each worker adds a whole `barrier`: half as it is offered its share, half as it is checked.

    As in the pool, the caller helps every thread in turn, and a worker those that are 1, 2, 4... places further on.
    """
    tasks, width = len(stage.after), stage.threads
    if width < 2:
        return float(stage.after.sum())
    bounds = [-(-place * tasks // width) for place in range(width + 1)]
    following, distances = bounds[:-1], [0, *(1 << power for power in range((width - 1).bit_length()))]
    free = [(min(width - place, width - 1) * barrier / 2, place, -2) for place in range(width)]
    heapq.heapify(free)
    end = 0.0
    while free:
        now, place, latest = heapq.heappop(free)
        victims = [(place + distance) % width for distance in distances] if place else range(width)
        victim = next((seat for seat in victims if following[seat] < bounds[seat + 1]), None)
        if victim is None:
            end = max(end, now)
            continue
        task = following[victim]
        following[victim] += 1
        heapq.heappush(free, (now + (stage.after if task == latest + 1 else stage.afresh)[task], place, task))
    return float(end + (width - 1) * barrier / 2)
