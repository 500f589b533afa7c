"""The memory that one run has to itself."""

import ctypes
import sys
from typing import NamedTuple

import numpy as np

from graphweld.kernels.memory import CACHE_LINE, allocate, round_up
from graphweld.kernels.threads.pool import Pool
from graphweld.kernels.threads.records import Frame

# Fresh pages cost more than computing a large output, so blocks of this size are used again once the caller drops them.
_RECYCLED_BYTES = 96 << 10
_MOST_RECYCLED_BLOCKS, _MOST_RECYCLED_BYTES = 64, 64 << 20
# Spare room in a new block, since a decoder's caches grow a little with each run.
_GROWTH_BYTES = 256 << 10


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
        self._blocks: list[np.ndarray] = []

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

    def output(self, shape: tuple[int, ...], dtype: np.dtype, size: int) -> np.ndarray:
        if not _RECYCLED_BYTES <= size <= _MOST_RECYCLED_BYTES:
            return np.empty(shape, dtype)
        # A block that only the list refers to has the count of a new one in a new list.
        unshared = _references([np.empty(0)], 0)
        for index in range(len(self._blocks)):
            if (
                size <= self._blocks[index].size - CACHE_LINE <= 2 * size
                and _references(self._blocks, index) == unshared
            ):
                block = self._blocks.pop(index)
                break
        else:
            block = np.empty(size + min(size // 4, _GROWTH_BYTES) + CACHE_LINE, np.uint8)
        self._blocks.append(block)
        while len(self._blocks) > _MOST_RECYCLED_BLOCKS or sum(map(len, self._blocks)) > _MOST_RECYCLED_BYTES:
            del self._blocks[0]
        return np.ndarray(shape, dtype, block, -block.ctypes.data % CACHE_LINE)


def _references(blocks: list[np.ndarray], index: int) -> int:
    return sys.getrefcount(blocks[index])
