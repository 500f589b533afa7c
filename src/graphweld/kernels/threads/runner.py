"""The native loop in which a caller runs a table of calls.

Calls are grouped in stages, and a stage starts when all tasks of the one before are done. The caller offers each thread
a share of the tasks, runs its own, and then takes what is left of the others'. So it waits only for tasks that have
begun, and finishes alone if no worker comes.
"""

import numpy as np

from graphweld.kernels.arguments import Arguments, Input, Integer
from graphweld.kernels.language import I64, Code, Pointer, Term
from graphweld.kernels.threads.hiring import Crew
from graphweld.kernels.threads.records import Frame, Seat, Stage, Table
from graphweld.kernels.threads.tasks import Hand, keeping_mode, seat_at
from graphweld.kernels.threads.waiting import fence, send_to_sleep, wait_until
from graphweld.kernels.threads.worker import wake_some

CANCELLED = -1


class Stretch(Arguments):
    roster: Input[np.int64]
    frame: Input[np.int64]
    first_stage: Integer
    end_stage: Integer
    stop: Input[np.int64]  # a flag that is read before each stage, if given


def run_table(code: Code) -> None:
    """Returns 0, or the number of a call that failed, counted from 1, or `CANCELLED`."""
    run = Stretch.parameters(code)
    roster, frame = run.roster, run.frame
    table = Table.read(code, frame[Frame.TABLE])
    with code.when(run.first_stage.equals(0)):
        _prepare(code, frame, table)
    hand, crew, number = Hand(code, roster), Crew(code, roster, frame, table.threads), code.variable(run.first_stage)
    with keeping_mode(code), code.loop() as go_on_if:
        with code.when(run.stop.is_given), code.when(run.stop.acquire().differs(0)):
            (frame + Frame.FAILED_CALL).replace(0, CANCELLED)
        go_on_if((number < run.end_stage) & frame[Frame.FAILED_CALL].equals(0))
        record = Pointer.at(table.stages, I64) + number * Stage.word_count()
        stage = Stage.read(code, record)
        with code.when(stage.threads > 1):
            crew.resize(stage.cycles)
        width = stage.threads.at_most(crew.size)
        for shared in code.either(width > 1):
            if shared:
                _offer(code, roster, crew.team, record, stage.tasks, width)
                _complete(code, roster, crew.team, hand, width)
                continue
            for place in code.range(1, stage.threads.equals(0).select(crew.size.get(), 0)):
                send_to_sleep(seat_at(crew.team, place))  # the call's own threads need the cores
            for task in code.range(stage.tasks):
                hand.run(frame, record, task, 0)
        number.set(number + 1)
        _note_time(code, frame, number.get())
    crew.disband()
    code.leave(frame[Frame.FAILED_CALL])


def _prepare(code: Code, frame: Pointer, table: Table) -> None:
    words, template = Pointer.at(frame[Frame.WORDS], I64), Pointer.at(table.template, I64)
    for index, mask in code.vectors(table.template_size, 8):
        (words + index).store((template + index).load(8, mask), mask)
    relocations, slots = Pointer.at(table.relocations, I64), frame + len(Frame)
    for index in code.range(0, table.relocation_count * 2, 2):
        position = relocations[index]
        words[position] = words[position] + slots[relocations[index + 1]]
    frame[Frame.FAILED_CALL] = 0
    _note_time(code, frame, code.integer(0))


def _offer(code: Code, roster: Pointer, team: Pointer, stage: Pointer, tasks: Term, width: Term) -> None:
    """The caller's own seat comes last, so that a worker which sees that offer has seen its own."""
    end = code.variable(tasks)
    for turn in code.range(width):
        place = width - 1 - turn
        seat, first = seat_at(team, place), (place * tasks + width - 1) // width
        ticket = seat[Seat.END]
        seat[Seat.STAGE], seat[Seat.ORIGIN] = stage.address, ticket - first
        (seat + Seat.END).release(ticket + end - first)
        end.set(first)
    fence(code)
    wake_some(code, roster, team, 1, width)


def _complete(code: Code, roster: Pointer, team: Pointer, hand: Hand, width: Term) -> None:
    for place in code.range(width):
        hand.drain(seat_at(team, place), team[Seat.BADGE])
    for place in code.range(width):
        _wait_for_share(code, roster, team, seat_at(team, place))


def _wait_for_share(code: Code, roster: Pointer, team: Pointer, seat: Pointer) -> None:
    wait_until(code, roster, team, lambda: (seat + Seat.FINISHED).acquire().equals(seat[Seat.END]))


def _note_time(code: Code, frame: Pointer, index: Term) -> None:
    with code.when(frame[Frame.CLOCK].differs(0)):
        Pointer.at(frame[Frame.CLOCK], I64)[index] = code.intrinsic("llvm.readcyclecounter", I64)
