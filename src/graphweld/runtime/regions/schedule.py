"""Orders a plan's calls into stages, and gives each buffer its place in the arena."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from graphweld.kernels.kernel import Call
from graphweld.kernels.memory import CACHE_LINE, round_up
from graphweld.kernels.tensors import Buffer, Tensor
from graphweld.runtime.regions.host_calls import HostCall
from graphweld.runtime.regions.members import Member

# A call of fewer cycles than this cannot fill the cores alone, and shares its stage with others that are ready.
_SMALL_CALL = 60_000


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
            touched = [call.words[place].buffer for place in call.places]  # type: ignore[union-attr]
            touched = [buffer for buffer in touched if buffer.constant is None]
            written = [tensor.buffer for tensor in call.writes]
            ready = max(
                [open_from] + [buffer.writer + 1 for buffer in touched if buffer.is_joint or buffer not in written]
            )
            number = _join_stage(stages, ready, call, member, side_by_side)
            for buffer in written:
                buffer.writer = max(buffer.writer, number)
        for buffer in touched:
            if not buffer.slot and buffer.constant is None:
                if buffer.first_use < 0:
                    buffers.append(buffer)
                    buffer.first_use = number
                buffer.first_use, buffer.last_use = min(buffer.first_use, number), max(buffer.last_use, number)
    return stages, _place(buffers)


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
    for buffer in sorted(buffers, key=lambda buffer: buffer.first_use):
        free = [room for room in rooms if room.tenants[-1].last_use < buffer.first_use]
        if not free:
            rooms.append(_Room(buffer.size, [buffer]))
            continue
        room = min(free, key=lambda room: (room.size < buffer.size, abs(room.size - buffer.size)))
        room.size = max(room.size, buffer.size)
        room.tenants.append(buffer)
    end = 0
    for room in rooms:
        for buffer in room.tenants:
            buffer.offset = end
        # An odd number of lines keeps equal positions of different buffers out of the same cache sets.
        end += round_up(room.size, 2 * CACHE_LINE) + 5 * CACHE_LINE
    return end
