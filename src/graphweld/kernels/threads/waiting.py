"""How a thread waits: it spins briefly, and then sleeps."""

from collections.abc import Callable

from graphweld.kernels.language import I32, Code, Pointer, Term
from graphweld.kernels.threads.records import Roster, Seat

# In microseconds. Waking a thread takes about 50, and the Python between a decoder's runs about 100.
QUIET_SPINNING, _BEFORE_YIELDING = 300, 10
# On a busy host a worker often shares its caller's core, or waits for a caller that has lost its own. Beside two busy
# processes on two cores, MiniLM at 16 tokens took 6.9 ms with 300, 4.8 with 30 and 4.3 with 5.
BUSY_SPINNING = 5
# Past this, the worker waited for may have lost its core, and can have the caller's.
_CALLER_SPINNING = 100


def wait_until(code: Code, roster: Pointer, seat: Pointer, holds: Callable[[], Term], is_worker: bool = False) -> Term:
    """Returns whether it slept. Whoever makes the condition hold must then `wake` the seat.

    `send_to_sleep` cuts a worker's spinning short.
    """
    rounds, sleeps_taken, asleep = code.variable(0), code.variable(0), seat + Seat.ASLEEP
    with code.loop() as wait_if:
        wait_if(~holds())
        pauses = code.variable(roster[Roster.PAUSES])
        with code.loop() as spin_if:
            _pause(code)
            pauses.set(pauses - 1)
            spin_if((pauses > 0) & ~holds())
        rounds.set(rounds + 1)
        is_tired = rounds > (roster[Roster.SPINNING] if is_worker else _CALLER_SPINNING)
        for sleeps in code.either((is_tired | (asleep.acquire() < 0) if is_worker else is_tired) & ~holds()):
            if sleeps:
                asleep.release(1)
                fence(code)
                blocks = code.variable(~holds())
                with code.when(~blocks):  # if a waker has cleared the flag already, its signal must be taken
                    blocks.set(~asleep.replace(1, 0))
                with code.when(blocks):
                    code.call(roster[Roster.ACQUIRE_LOCK], seat[Seat.LOCK], 1)
                rounds.set(0)
                sleeps_taken.set(sleeps_taken + 1)
            else:
                with code.when((rounds > _BEFORE_YIELDING) & ~holds()):
                    _yield_if_crowded(code, roster, seat, is_worker)
    return sleeps_taken > 0


def _yield_if_crowded(code: Code, roster: Pointer, seat: Pointer, is_worker: bool) -> None:
    """Only for the pool's own threads. A busy process would keep the core for a whole time slice."""
    others = (roster + Roster.BUSY).acquire() - ((seat + Seat.HIRED).acquire() if is_worker else 1)
    with code.when((others >= roster[Roster.CPUS]) & roster[Roster.YIELD_CORE].differs(0)):
        code.call(roster[Roster.YIELD_CORE])


def wake(code: Code, roster: Pointer, seat: Pointer) -> Term:
    """Returns 1 if the thread was asleep, or else 0. A `fence` must come between this and the news."""
    woken = code.variable(0)
    with code.when((seat + Seat.ASLEEP).acquire() > 0), code.when((seat + Seat.ASLEEP).replace(1, 0)):
        code.call(roster[Roster.RELEASE_LOCK], seat[Seat.LOCK])
        woken.set(1)
    return woken.get()


def send_to_sleep(seat: Pointer) -> None:
    (seat + Seat.ASLEEP).replace(0, -1)


def fence(code: Code) -> None:
    code.builder.fence("seq_cst")


def pause_often(code: Code) -> None:
    """For timing a pause, which differs fivefold among CPUs."""
    (count,) = code.parameters(1)
    for _ in code.range(count):
        _pause(code)


def _pause(code: Code) -> None:
    if code.machine.is_arm:  # its `yield` takes no time
        code.intrinsic("llvm.aarch64.isb", None, code.integer(15, I32))
    else:
        code.assembly("pause" if code.machine.is_x86 else "", "", None)
