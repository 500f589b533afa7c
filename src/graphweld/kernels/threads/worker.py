"""The life of a worker thread."""

from graphweld.kernels.language import I64, Code, Pointer, Term
from graphweld.kernels.threads.records import Seat, Team
from graphweld.kernels.threads.tasks import Hand, place_of, seat_at
from graphweld.kernels.threads.waiting import wait_until, wake

# Waking is a system call, so no thread does more of them than this, and those that it woke go on with it.
_MOST_WAKINGS = 3


def serve(code: Code) -> None:
    """Runs its own share of each stage, and then what is left at the seats 1, 2, 4, 8... places further on."""
    (address,) = code.parameters(1)
    seat = Pointer.at(address, I64)
    roster, seen = Pointer.at(seat[Seat.ROSTER], I64), code.variable(0)
    hand = Hand(code, roster)
    with code.loop():
        has_slept = wait_until(code, roster, seat, lambda: (seat + Seat.END).acquire().differs(seen), is_worker=True)
        seen.set((seat + Seat.END).acquire())
        badge, team = (seat + Seat.BADGE).acquire(), Pointer.at((seat + Seat.TEAM).acquire(), I64)
        place, size = place_of(badge), (team + Team.SIZE).acquire()
        with code.when(has_slept):
            wake_some(code, roster, team, place + 1, size)
        hand.forget()
        distance = code.variable(0)
        with code.loop() as go_on_if:
            go_on_if(distance < size)
            # Once the next stage is on offer, its own share of that comes first, since that data is in its cache.
            victim = Pointer.at(
                distance.equals(0).select(address, seat_at(team, (place + distance) % size).address), I64
            )
            hand.drain(victim, badge, lambda: (seat + Seat.END).acquire().equals(seen))
            distance.set((distance * 2).at_least(1))


def wake_some(code: Code, roster: Pointer, team: Pointer, first: Term | int, end: Term) -> None:
    """Wake the first few sleepers among these places that have an offer to look at."""
    place, woken = code.variable(first), code.variable(0)
    with code.loop() as go_on_if:
        go_on_if((place < end) & (woken < _MOST_WAKINGS))
        seat = seat_at(team, place.get())
        is_asleep = (seat + Seat.ASLEEP).acquire() > 0
        with code.when(is_asleep), code.when((seat + Seat.NEXT).acquire() < (seat + Seat.END).acquire()):
            woken.set(woken + wake(code, roster, seat))
        place.set(place + 1)
