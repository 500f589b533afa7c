"""Orders a plan's calls into stages, and gives each buffer its place in the arena."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

from graphweld.kernels.kernel import Call
from graphweld.kernels.lengths import roughly, upper_bound
from graphweld.kernels.memory import CACHE_LINE, round_up
from graphweld.kernels.tensors import Buffer, Tensor
from graphweld.runtime.regions.guards import with_guards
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
    """Returns the stages and the size of the arena.

    Calls of one routine that write one buffer must write different parts of it. Those of several keep their order.
    """
    stages: Schedule = []
    buffers: list[Buffer] = []
    open_from = 0
    _note_overwrites(calls)
    for call, member in with_guards(calls):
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


def _note_overwrites(calls: Sequence[tuple[Call | HostCall, Member]]) -> None:
    """A scatter, for one, updates the copy that an earlier call made."""
    routines: dict[Buffer, int] = {}
    for call, _ in calls:
        if isinstance(call, Call):
            for tensor in call.writes:
                if routines.setdefault(tensor.buffer, call.function) != call.function:
                    tensor.buffer.is_joint = True


def _buffers_of(call: Call) -> list[Buffer]:
    """All but the constants."""
    words: Any = call.words
    return [buffer for place in call.places if (buffer := words[place].buffer).constant is None]


def _first_stage_for(call: Call, touched: Sequence[Buffer], earliest: int) -> int:
    written = [tensor.buffer for tensor in call.writes]
    for buffer in touched:
        if buffer.writer >= earliest and (buffer.is_joint or buffer not in written):
            earliest = buffer.writer + 1
    return earliest


def _join_stage(stages: Schedule, ready: int, call: Call, member: Member, side_by_side: bool) -> int:
    shares = side_by_side and roughly(call.cycles) < _SMALL_CALL and not call.owns_threads
    for number in range(ready, len(stages)) if shares else ():
        stage = stages[number]
        if isinstance(stage, NativeStage) and stage.is_shared:
            stage.calls.append((call, member))
            return number
    stages.append(NativeStage([(call, member)], shares))
    return len(stages) - 1


@dataclass(slots=True)
class _Block:
    """A part of the arena, and the buffers that use it one after another."""

    size: int
    buffers: list[Buffer]


def _place(buffers: Iterable[Buffer]) -> int:
    """Each buffer gets the smallest free block that fits, or else the largest, which then grows."""
    blocks: list[_Block] = []
    for buffer in sorted(buffers, key=attrgetter("first_use")):
        size = upper_bound(buffer.size)
        free = [block for block in blocks if block.buffers[-1].last_use < buffer.first_use]
        if not free:
            blocks.append(_Block(size, [buffer]))
            continue
        block = min([block for block in free if block.size >= size] or [max(free, key=_SIZE)], key=_SIZE)
        block.size = max(block.size, size)
        block.buffers.append(buffer)
    end = 0
    for block in blocks:
        for buffer in block.buffers:
            buffer.offset = end
        # An odd number of lines keeps equal positions of different buffers out of the same cache sets.
        end += round_up(block.size, 2 * CACHE_LINE) + 5 * CACHE_LINE
    return end
