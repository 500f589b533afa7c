"""Orders a plan's calls into stages, and gives each buffer its place in the arena."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

from graphweld.kernels.kernel import Call
from graphweld.kernels.memory import CACHE_LINE, round_up
from graphweld.kernels.tensors import Buffer, Tensor
from graphweld.runtime.regions.host_calls import HostCall
from graphweld.runtime.regions.members import Member

# A call of fewer cycles than this cannot fill the cores alone, and shares its stage with others that are ready.
_SMALL_CALL = 60_000
_SIZE = attrgetter("size")


@dataclass(slots=True)
class NativeStage:
    calls: list[tuple[Call, Member]]
    is_shared: bool


Schedule = list[NativeStage | tuple[HostCall, Member]]


def schedule(calls: Sequence[tuple[Call | HostCall, Member]], side_by_side: bool) -> tuple[Schedule, int]:
    """Returns the stages and the size of the arena. Calls that write one buffer must write different parts of it."""
    stages: Schedule = []
    buffers: list[Buffer] = []
    open_from = 0
    for call, member in calls:
        if isinstance(call, HostCall):
            touched = [item.buffer for item in call.operands if isinstance(item, Tensor)]
            stages.append((call, member))
            number, open_from = len(stages) - 1, len(stages)
        else:
            touched = _buffers_of(call)
            number = _join_stage(stages, _first_stage_for(call, touched, open_from), call, member, side_by_side)
            for tensor in call.writes:
                if tensor.buffer.writer < number:
                    tensor.buffer.writer = number
        for buffer in touched:
            if buffer.slot or buffer.constant is not None:
                continue
            if buffer.first_use < 0:
                buffers.append(buffer)
            if not 0 <= buffer.first_use <= number:
                buffer.first_use = number
            if buffer.last_use < number:
                buffer.last_use = number
    return stages, _place(buffers)


def _buffers_of(call: Call) -> list[Buffer]:
    """All but the constants. A call that several plans share works this out once."""
    if call.buffers is None:
        words: Any = call.words
        call.buffers = [buffer for place in call.places if (buffer := words[place].buffer).constant is None]
    return call.buffers


def _first_stage_for(call: Call, touched: Sequence[Buffer], earliest: int) -> int:
    written = [tensor.buffer for tensor in call.writes]
    for buffer in touched:
        if buffer.writer >= earliest and (buffer.is_joint or buffer not in written):
            earliest = buffer.writer + 1
    return earliest


def _join_stage(stages: Schedule, ready: int, call: Call, member: Member, side_by_side: bool) -> int:
    shares = side_by_side and call.cycles < _SMALL_CALL and not call.owns_threads
    for number in range(ready, len(stages)) if shares else ():
        stage = stages[number]
        if isinstance(stage, NativeStage) and stage.is_shared:
            stage.calls.append((call, member))
            return number
    stages.append(NativeStage([(call, member)], shares))
    return len(stages) - 1


@dataclass(slots=True)
class _Room:
    size: int
    tenants: list[Buffer]


def _place(buffers: Iterable[Buffer]) -> int:
    """Buffers take turns in rooms: the smallest free one that fits, or else the largest, which then grows."""
    rooms: list[_Room] = []
    for buffer in sorted(buffers, key=attrgetter("first_use")):
        free = [room for room in rooms if room.tenants[-1].last_use < buffer.first_use]
        if not free:
            rooms.append(_Room(buffer.size, [buffer]))
            continue
        room = min([room for room in free if room.size >= buffer.size] or [max(free, key=_SIZE)], key=_SIZE)
        room.size = max(room.size, buffer.size)
        room.tenants.append(buffer)
    end = 0
    for room in rooms:
        for buffer in room.tenants:
            buffer.offset = end
        # An odd number of lines keeps equal positions of different buffers out of the same cache sets.
        end += round_up(room.size, 2 * CACHE_LINE) + 5 * CACHE_LINE
    return end
