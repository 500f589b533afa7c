"""The memory that the threads share: a plan's table, a run's frame, and the pool's own words."""

import enum

from graphweld.kernels.arguments import Arguments, Function, Integer


class Table(Arguments):
    """Shared by all runs. A relocation is the position of a word, and the slot whose address must be added to it."""

    template: Integer  # the calls' words, which each run copies
    template_size: Integer
    relocations: Integer
    relocation_count: Integer
    calls: Integer
    stages: Integer
    threads: Integer


class TableCall(Arguments):
    """Tasks are numbered through the stage."""

    function: Function
    first_word: Integer
    first_task: Integer
    end_task: Integer
    flushes: Integer  # whether denormal numbers count as zero
    flushes_if: Integer  # if not negative, which of its words has the address of a word that says so instead


class Stage(Arguments):
    """Calls that do not depend on each other."""

    first_call: Integer
    tasks: Integer
    threads: Integer  # how many it pays to use, or 0 if its call starts threads of its own
    cycles: Integer


class Frame(enum.IntEnum):
    """The words of one run. The addresses of the slots follow them, starting with the arena."""

    TABLE = 0
    WORDS = 1
    SCRATCH = 2
    SCRATCH_SIZE = 3
    CLOCK = 4  # where to write the time at which each stage ends, or 0
    CORES = 5  # how many threads all runs together may keep busy
    FAILED_CALL = 6  # counted from 1
    STATUS = 7  # what that call returned


class Roster(enum.IntEnum):
    """The words of the pool. Those that every run writes have cache lines of their own."""

    ACQUIRE_LOCK = 0
    RELEASE_LOCK = 1
    YIELD_CORE = 2  # or 0
    PAUSES = 3  # how many take a microsecond
    WORKER_COUNT = 4
    WANTED = 5  # more than the count, if a run found too few workers for the idle cores
    CPUS = 6  # how many the workers may run on
    SPINNING = 7  # for how many microseconds an idle worker does
    BUSY = 16  # callers and hired workers
    TEAMS_FORMED = 17
    WORKERS = 32  # the address of each one's seat


class Seat(enum.IntEnum):
    """Where a thread is offered its share of each stage. It is never freed, so a late thread can always read it.

    Tasks are claimed by tickets, which count up for ever. A thread that moves NEXT on from the value it saw thus
    knows that the offer has not changed meanwhile. Until then it touches nothing that belongs to a run.
    """

    NEXT = 0
    END = 1
    FINISHED = 2
    ORIGIN = 3  # a task's number is its ticket less this
    STAGE = 4
    BADGE = 5  # the number of the team, followed by the thread's place in it
    TEAM = 6
    ASLEEP = 16  # 1 if it is, and -1 if it should be
    LOCK = 17  # a semaphore to sleep on
    ROSTER = 18
    HIRED = 32
    OWN_TEAM = 48  # the `Team` of a run that hires this worker first


class Team(enum.IntEnum):
    """The threads of one run. It starts with the caller's seat."""

    FRAME = 32
    SIZE = 33
    SEATS = 34


PLACE_BITS = 10
MOST_THREADS = 1 << PLACE_BITS
ROSTER_WORDS = Roster.WORKERS + MOST_THREADS
WORKER_WORDS = Seat.OWN_TEAM + Team.SEATS + MOST_THREADS
