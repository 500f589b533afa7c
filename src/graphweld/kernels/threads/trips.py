"""The native loop that runs one table again and again, as the body of a Loop or a Scan."""

from graphweld.kernels.arguments import Arguments, Function, Integer
from graphweld.kernels.language import BOOL, I64, Code, Pointer, Term
from graphweld.kernels.threads.runner import Stretch


class Move(Arguments):
    """A copy on each trip. Either end may advance from one trip to the next."""

    target: Integer
    target_step: Integer
    source: Integer
    source_step: Integer
    size: Integer


class Trips(Arguments):
    """The moves follow the record: first those that come before the body, and then the others."""

    run_table: Function
    first: Integer
    end: Integer
    counter: Integer  # the address of the body's input, or 0
    condition: Integer  # the address of the body's result, or 0
    moves_before: Integer
    moves_after: Integer
    made: Integer  # the routine writes how many trips it made


def run_trips(code: Code) -> None:
    """Takes the parameters of `run_table` and the address of a `Trips`, and returns what `run_table` does."""
    *stretch, address = code.parameters(Stretch.word_count() + 1)
    job, record = code.read(Trips, address), Pointer.at(address, I64)
    moves = record + Trips.word_count()
    for trip in code.range(job.end - job.first):
        with code.when(job.counter.differs(0)):
            Pointer.at(job.counter, I64)[0] = job.first + trip
        _make_moves(code, moves, job.moves_before, trip)
        failed = code.call(job.run_table, *stretch)
        with code.when(failed.differs(0)):
            code.leave(failed)
        _make_moves(code, moves + job.moves_before * Move.word_count(), job.moves_after, trip)
        record[Trips.position("made")] = trip + 1
        with code.when(job.condition.differs(0)), code.when(Pointer.at(job.condition)[0].equals(0)):
            code.leave()


def _make_moves(code: Code, moves: Pointer, count: Term, trip: Term) -> None:
    for number in code.range(count):
        move = code.read(Move, moves + number * Move.word_count())
        ends = Pointer.at(move.target + trip * move.target_step), Pointer.at(move.source + trip * move.source_step)
        code.intrinsic("llvm.memcpy.p0.p0.i64", None, *ends, move.size, code.integer(0, BOOL))
