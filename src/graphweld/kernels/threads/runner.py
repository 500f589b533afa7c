"""The native loop that runs a table of calls on a team of threads.

Calls are grouped in stages, and a stage starts when all tasks of the one before are done. Each thread owns a share of a
stage's tasks, and then takes what is left of the others'. No thread waits for another that has no task in hand.
"""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from graphweld.kernels.language import I32, I64, Code, Pointer, Term
from graphweld.kernels.memory import CACHE_LINE


class Table(NamedTuple):
    """Shared by all runs. A relocation is the position of a word, and the slot whose address must be added to it."""

    words: Any
    word_count: Any
    relocations: Any
    relocation_count: Any
    calls: Any
    stages: Any
    stage_count: Any
    threads: Any


class TableCall(NamedTuple):
    function: Any
    first_word: Any
    first_task: Any
    end_task: Any


class Stage(NamedTuple):
    """A stage that is `alone` runs outside the team, because its call starts one of its own."""

    first_call: Any
    tasks: Any
    alone: Any


class Frame(NamedTuple):
    """Belongs to one run. The addresses of the slots follow it, starting with the arena."""

    table: Any
    words: Any
    counters: Any
    scratch: Any
    scratch_size: Any
    clock: Any  # where to write the time at which each stage ends, or 0
    team: Any
    parallel: Any  # GOMP_parallel, or 0 if the caller's own threads join the team
    thread_number: Any
    sched_yield: Any
    failed_call: Any
    first_stage: Any
    end_stage: Any
    arrivals: Any  # how many threads have joined, or -1 if OpenMP numbers them


FIELD = Frame._make(range(len(Frame._fields)))
_COUNTER = CACHE_LINE // 8
# Past this many spins, about 30 microseconds, the thread waited for has probably lost its core.
_SPINS = 2000


def counter_bytes(stages: int, threads: int) -> int:
    return stages * (threads + 1) * CACHE_LINE


def run_table(code: Code) -> None:
    """Returns the number of a call that failed, counted from 1, or 0."""
    (address,) = code.parameters(1)
    fields, frame = Pointer.at(address, I64), code.read(Frame, address)
    table = code.read(Table, frame.table)
    _prepare(code, frame, table, fields)
    with code.when((table.threads > 1) & frame.parallel.equals(0)):
        fields[FIELD.first_stage], fields[FIELD.end_stage], fields[FIELD.arrivals] = 0, table.stage_count, 0
        code.leave()

    def is_alone(number: Term) -> Term:
        return _record(code, Stage, table.stages, number.at_most(table.stage_count - 1)).alone.differs(0)

    end = code.variable(0)
    with code.loop() as go_on_if:
        first = end.get()
        go_on_if(first < table.stage_count)
        with code.loop() as extend_if:
            end.set(end + 1)
            extend_if((end < table.stage_count) & is_alone(end).equals(is_alone(first)))
        fields[FIELD.first_stage], fields[FIELD.end_stage] = first, end
        for together in code.either((table.threads > 1) & ~is_alone(first)):
            fields[FIELD.arrivals] = -1 if together else 0
            if together:
                code.call(frame.parallel, frame.team, address, table.threads, 0)
            else:
                code.call(frame.team, address)
    code.leave(fields[FIELD.failed_call])


def _prepare(code: Code, frame: Frame, table: Table, fields: Pointer) -> None:
    words, template = Pointer.at(frame.words, I64), Pointer.at(table.words, I64)
    for index, mask in code.vectors(table.word_count, 8):
        (words + index).store((template + index).load(8, mask), mask)
    relocations, slots = Pointer.at(table.relocations, I64), fields + len(frame)
    for index in code.range(0, table.relocation_count * 2, 2):
        position = relocations[index]
        words[position] = words[position] + slots[relocations[index + 1]]
    for index in code.range(table.stage_count * (table.threads + 1)):
        Pointer.at(frame.counters, I64)[index * _COUNTER] = 0
    fields[FIELD.failed_call] = 0
    _note_time(code, frame, code.integer(0))


def join_team(code: Code) -> None:
    (address,) = code.parameters(1)
    fields, frame = Pointer.at(address, I64), code.read(Frame, address)
    table = code.read(Table, frame.table)
    thread = code.variable(0)
    for numbered in code.either(frame.arrivals < 0):
        # A steady number keeps each share of the work, and its data, on the same core from run to run.
        if numbered:
            thread.set(code.call(frame.thread_number) & 0xFFFF)
        else:
            thread.set((fields + FIELD.arrivals).fetch_and_add(1))
    with _flushing_denormals(code):
        for number in code.range(frame.first_stage, frame.end_stage):
            stage = _record(code, Stage, table.stages, number)
            counters = Pointer.at(frame.counters, I64) + number * (table.threads + 1) * _COUNTER
            done = counters + table.threads * _COUNTER
            # A lone task is left to the first thread, so that a chain of them stays in one cache.
            with code.when((stage.tasks > 1) | thread.equals(0)):
                done.fetch_and_add(_work(code, frame, table, stage, counters, thread.get(), fields))
            _wait(code, frame, done, stage.tasks)
            with code.when(thread.equals(0)):
                _note_time(code, frame, number + 1)


def _work(
    code: Code, frame: Frame, table: Table, stage: Stage, counters: Pointer, thread: Term, fields: Pointer
) -> Term:
    """Run tasks until none is left, and return how many."""
    scratch, threads = Pointer.at(frame.scratch + thread * frame.scratch_size, I64), table.threads
    finished, latest = code.variable(0), code.variable(-1)
    for turn in code.range((stage.tasks > 1).select(threads, 1)):
        owner = (stage.tasks > 1).select((thread + turn) % threads, 0)
        first, end = ((share * stage.tasks + threads - 1) // threads for share in (owner, owner + 1))
        number = code.variable(stage.first_call)
        with code.loop() as go_on_if:
            task = first + (counters + owner * _COUNTER).fetch_and_add(1)
            go_on_if(task < end)
            with code.loop() as skip_if:
                skip_if(task >= _record(code, TableCall, table.calls, number).end_task)
                number.set(number + 1)
            call = _record(code, TableCall, table.calls, number)
            with code.when(latest.differs(number)):
                latest.set(number)
                scratch[0] = -1
            status = code.call(call.function, frame.words + call.first_word * 8, task - call.first_task, scratch)
            with code.when(status.differs(0)):
                fields[FIELD.failed_call] = number + 1
            finished.set(finished + 1)
    return finished.get()


def _wait(code: Code, frame: Frame, done: Pointer, tasks: Term) -> None:
    spins = code.variable(0)
    with code.loop() as go_on_if:
        go_on_if(done.acquire() < tasks)
        spins.set(spins + 1)
        if code.machine.is_x86 or code.machine.is_arm:
            code.assembly("pause" if code.machine.is_x86 else "yield", "", None)
        with code.when((spins > _SPINS) & frame.sched_yield.differs(0)):
            code.call(frame.sched_yield)


def _record(code: Code, record: Any, start: Term, index: Term) -> Any:
    return code.read(record, start + index * (8 * len(record._fields)))


def _note_time(code: Code, frame: Frame, index: Term) -> None:
    with code.when(frame.clock.differs(0)):
        Pointer.at(frame.clock, I64)[index] = code.intrinsic("llvm.readcyclecounter", I64)


@contextlib.contextmanager
def _flushing_denormals(code: Code) -> Iterator[None]:
    """Denormal numbers can be a hundred times slower. The thread gets its own mode back afterwards."""
    if code.machine.is_x86:
        modes = code.stack(I32, 2)
        code.intrinsic("llvm.x86.sse.stmxcsr", None, modes)
        modes[1] = 0x9FC0  # round to nearest, no traps, flush results and inputs
        code.intrinsic("llvm.x86.sse.ldmxcsr", None, modes + 1)
        yield
        code.intrinsic("llvm.x86.sse.ldmxcsr", None, modes)
    elif code.machine.is_arm:
        mode = code.intrinsic("llvm.aarch64.get.fpcr", I64)
        code.intrinsic("llvm.aarch64.set.fpcr", None, mode | 1 << 24)
        yield
        code.intrinsic("llvm.aarch64.set.fpcr", None, mode)
    else:
        yield
