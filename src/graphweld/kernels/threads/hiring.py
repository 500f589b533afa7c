"""How a run gets workers, and gives them back when other runs need the cores."""

from graphweld.kernels.language import I64, Code, Pointer, Term
from graphweld.kernels.threads.records import PLACE_BITS, Frame, Roster, Seat, Team
from graphweld.kernels.threads.tasks import seat_at

# A core must stay idle through this much work to be taken, or every gap between another caller's runs would count.
_PATIENCE_CYCLES = 2_000_000


class Crew:
    """The caller's view of its team. `size` counts the caller, and `team` is valid only while that is over 1."""

    def __init__(self, code: Code, roster: Pointer, frame: Pointer, threads: Term) -> None:
        self._code, self._roster, self._frame, self._threads = code, roster, frame, threads
        self._team, self.size = code.variable(0), code.variable(1)
        self._idle_cycles = code.variable(_PATIENCE_CYCLES)
        (roster + Roster.BUSY).fetch_and_add(1)

    @property
    def team(self) -> Pointer:
        return Pointer.at(self._team.get(), I64)

    def resize(self, cycles: Term) -> None:
        """Before a stage of so many cycles, while no task is on offer."""
        code, size = self._code, self.size
        spare = self._frame[Frame.CORES] - (self._roster + Roster.BUSY).acquire()
        with code.when(spare < 0):
            self._dismiss((size + spare).at_least(1))
        may_grow = (spare > 0) & (size < self._threads)
        self._idle_cycles.set(may_grow.select(self._idle_cycles + cycles, 0))
        with code.when(self._idle_cycles >= _PATIENCE_CYCLES):
            self._idle_cycles.set(0)
            self._hire((size + spare).at_most(self._threads))

    def disband(self) -> None:
        self._dismiss(self._code.integer(1))
        (self._roster + Roster.BUSY).fetch_and_add(-1)

    def _hire(self, wanted: Term) -> None:
        """The first free workers, so that a lone caller gets the same ones, with the same shares, in every run."""
        code, roster, size = self._code, self._roster, self.size
        before, count, index = size.get(), (roster + Roster.WORKER_COUNT).acquire(), code.variable(0)
        with code.loop() as go_on_if:
            go_on_if((index < count) & (size < wanted))
            seat = Pointer.at(roster[index + Roster.WORKERS], I64)
            with code.when((seat + Seat.HIRED).acquire().equals(0)), code.when((seat + Seat.HIRED).replace(0, 1)):
                with code.when(size.equals(1)):
                    self._team.set((seat + Seat.OWN_TEAM).address)
                    (self.team + Team.SEATS).release(self._team.get())
                (self.team + Team.SEATS + size).release(seat.address)
                size.set(size + 1)
            index.set(index + 1)
        with code.when(size < wanted):
            (roster + Roster.WANTED).release((count + wanted - size).at_most(self._frame[Frame.CORES] - 1))
        with code.when(size > before):
            (roster + Roster.BUSY).fetch_and_add(size - before)
            self.team[Team.FRAME] = self._frame.address
            (self.team + Team.SIZE).release(size.get())
            # A new number shuts out former members, whose places and scratch may have gone to others.
            number = (roster + Roster.TEAMS_FORMED).fetch_and_add(1) + 1
            for place in code.range(size):
                seat = seat_at(self.team, place)
                (seat + Seat.TEAM).release(self._team.get())
                (seat + Seat.BADGE).release(number << PLACE_BITS | place)

    def _dismiss(self, kept: Term) -> None:
        """The first worker goes last, since the team's record is its own."""
        code, size = self._code, self.size
        with code.when(kept < size):
            (self.team + Team.SIZE).release(kept)
            for turn in code.range(size - kept):
                (seat_at(self.team, size - 1 - turn) + Seat.HIRED).release(0)
            (self._roster + Roster.BUSY).fetch_and_add(kept - size)
            size.set(kept)
