"""The memory that one run has to itself."""

import ctypes
import operator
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
        self._capacity = self.fitted = Needs()

    def fit(self, needs: Needs) -> None:
        if any(map(operator.gt, needs, self._capacity)):
            # The margin spares a sequence of growing shapes from reallocating each time.
            sizes = (
                capacity if need <= capacity else need + need // 4
                for need, capacity in zip(needs, self._capacity, strict=True)
            )
            self._reserve(Needs._make(round_up(size, CACHE_LINE) for size in sizes))
        self.fitted = needs

    def _reserve(self, capacity: Needs) -> None:
        sizes = {Frame.WORDS: capacity.words, Frame.SCRATCH: capacity.scratch * self._threads}
        memory = allocate(capacity.arena + sum(sizes.values()))
        self.frame = (ctypes.c_int64 * (len(Frame) + capacity.slots))()
        self.address, self.frame[Frame.CORES] = ctypes.addressof(self.frame), self.pool.cores
        self.arena, self._capacity = memory, capacity
        self.frame[len(Frame)], self.frame[Frame.SCRATCH_SIZE] = memory.ctypes.data, capacity.scratch
        address = memory.ctypes.data + capacity.arena
        for field, size in sizes.items():
            self.frame[field], address = address, address + size
