"""The memory that one run has to itself."""

import ctypes
from typing import NamedTuple

from graphweld.kernels.memory import CACHE_LINE, allocate, round_up
from graphweld.kernels.threads.pool import Pool
from graphweld.kernels.threads.records import Frame


class Needs(NamedTuple):
    """In bytes, but for `slots`. `scratch` is for each thread."""

    slots: int = 0
    words: int = 0
    scratch: int = 0
    arena: int = 0


class Workspace:
    """Grows to fit the plans that it has served."""

    def __init__(self, pool: Pool, threads: int) -> None:
        self.pool, self._threads = pool, threads
        self._room = self.fitted = Needs()

    def fit(self, needs: Needs) -> None:
        if any(need > room for need, room in zip(needs, self._room, strict=True)):
            # The margin spares a sequence of growing shapes from reallocating each time.
            sizes = (room if need <= room else need + need // 4 for need, room in zip(needs, self._room, strict=True))
            self._reserve(Needs._make(round_up(size, CACHE_LINE) for size in sizes))
        self.fitted = needs

    def _reserve(self, room: Needs) -> None:
        sizes = {Frame.WORDS: room.words, Frame.SCRATCH: room.scratch * self._threads}
        memory = allocate(room.arena + sum(sizes.values()))
        self.frame = (ctypes.c_int64 * (len(Frame) + room.slots))()
        self.address, self.frame[Frame.CORES] = ctypes.addressof(self.frame), self.pool.cores
        self.arena, self._room = memory, room
        self.frame[len(Frame)], self.frame[Frame.SCRATCH_SIZE] = memory.ctypes.data, room.scratch
        address = memory.ctypes.data + room.arena
        for field, size in sizes.items():
            self.frame[field], address = address, address + size
