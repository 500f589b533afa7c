"""Claims and runs the tasks of a stage."""

import contextlib
from collections.abc import Callable, Iterator

from graphweld.kernels.language import I32, I64, Code, Pointer, Term
from graphweld.kernels.threads.records import PLACE_BITS, Frame, Seat, Stage, Table, TableCall, Team
from graphweld.kernels.threads.waiting import fence, wake

# Round to nearest and never trap, and the bits that flush denormal inputs and results.
_X86_MODE, _X86_FLUSH, _ARM_FLUSH = 0x1F80, 0x8040, 1 << 24


class Hand:
    """One thread's work on tasks. It leaves the floating-point mode as the last call needed it."""

    def __init__(self, code: Code, roster: Pointer) -> None:
        self._code, self._roster = code, roster
        self._latest, self._flushes = code.variable(0), code.variable(-1)

    def forget(self) -> None:
        """The scratch no longer holds what the last call left there."""
        self._latest.set(0)

    def run(self, frame: Pointer, stage: Pointer, task: Term, place: Term | int) -> None:
        code = self._code
        calls = Pointer.at(Table.read(code, frame[Frame.TABLE]).calls, I64)
        number = code.variable(Stage.read(code, stage).first_call)
        with code.loop() as skip_if:
            skip_if(task >= TableCall.read(code, calls + number * TableCall.word_count()).end_task)
            number.set(number + 1)
        call = TableCall.read(code, calls + number * TableCall.word_count())
        words = frame[Frame.WORDS] + call.first_word * 8
        scratch = Pointer.at(frame[Frame.SCRATCH] + frame[Frame.SCRATCH_SIZE] * place, I64)
        with code.when(self._latest.differs(number + 1)):
            self._latest.set(number + 1)
            scratch[0] = -1
            flushes = code.variable(call.flushes)
            with code.when(call.flushes_if >= 0):
                flushes.set(Pointer.at(Pointer.at(words, I64)[call.flushes_if], I64)[0])
            with code.when(self._flushes.differs(flushes.get())):
                self._flushes.set(flushes.get())
                _set_mode(code, flushes.differs(0))
        status = code.call(call.function, words, task - call.first_task, scratch)
        with code.when(status.differs(0)), code.when((frame + Frame.FAILED_CALL).replace(0, number + 1)):
            frame[Frame.STATUS] = status

    def drain(self, seat: Pointer, badge: Term, is_wanted: Callable[[], Term] | None = None) -> None:
        """Run what is left of a seat's share, if that is on offer to the team that `badge` belongs to."""
        code = self._code
        finished, team = code.variable(0), code.variable(0)
        with code.loop() as go_on_if:
            ticket = (seat + Seat.NEXT).acquire()
            go_on_if(ticket < (seat + Seat.END).acquire())
            go_on_if((((seat + Seat.BADGE).acquire() ^ badge) >> PLACE_BITS).equals(0))
            if is_wanted is not None:
                go_on_if(is_wanted())
            with code.when((seat + Seat.NEXT).replace(ticket, ticket + 1)):
                team.set(seat[Seat.TEAM])
                frame, stage = Pointer.at(Pointer.at(team, I64)[Team.FRAME], I64), Pointer.at(seat[Seat.STAGE], I64)
                self.run(frame, stage, ticket - seat[Seat.ORIGIN], place_of(badge))
                finished.set(finished + 1)
        with code.when(finished > 0):
            (seat + Seat.FINISHED).fetch_and_add(finished.get())
            if not code.machine.is_x86:  # there the addition is a fence itself
                fence(code)
            wake(code, self._roster, Pointer.at(team, I64))


def place_of(badge: Term) -> Term:
    return badge & (1 << PLACE_BITS) - 1


def seat_at(team: Pointer, place: Term | int) -> Pointer:
    return Pointer.at((team + Team.SEATS + place).acquire(), I64)


@contextlib.contextmanager
def keeping_mode(code: Code) -> Iterator[None]:
    """The thread gets its own floating-point mode back afterwards."""
    if code.machine.is_x86:
        saved = code.stack(I32, 1)
        code.intrinsic("llvm.x86.sse.stmxcsr", None, saved)
        yield
        code.intrinsic("llvm.x86.sse.ldmxcsr", None, saved)
    elif code.machine.is_arm:
        mode = code.intrinsic("llvm.aarch64.get.fpcr", I64)
        yield
        code.intrinsic("llvm.aarch64.set.fpcr", None, mode)
    else:
        yield


def _set_mode(code: Code, flushes: Term) -> None:
    if code.machine.is_x86:
        mode = code.stack(I32, 1)
        mode[0] = flushes.select(_X86_MODE | _X86_FLUSH, _X86_MODE).to(I32)
        code.intrinsic("llvm.x86.sse.ldmxcsr", None, mode)
    elif code.machine.is_arm:
        code.intrinsic("llvm.aarch64.set.fpcr", None, flushes.select(_ARM_FLUSH, 0))
