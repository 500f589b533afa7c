"""Memory for a run's outputs. Fresh pages cost more than computing a large one, so blocks are used again."""

import ctypes
import math
import weakref
from typing import Any

import numpy as np

from graphweld.kernels.memory import CACHE_LINE, data_address
from graphweld.kernels.tensors import Shape

_SMALLEST, _LARGEST = 64 << 10, 256 << 20
_IDLE_BYTES = 64 << 20


class _Block:
    def __init__(self, size: int) -> None:
        memory = np.empty(size + CACHE_LINE, np.uint8)
        # Views of an array that lies over no other array keep that very array alive.
        self.buffer: Any = (ctypes.c_char * size).from_buffer(memory.data, -memory.ctypes.data % CACHE_LINE)
        self.size, self.address = size, ctypes.addressof(self.buffer)


class _Loan(weakref.ref[np.ndarray]):
    __slots__ = ("block", "owner")
    block: _Block
    owner: "weakref.ref[Outputs]"


# A weak reference must outlive its array to be told of its end.
_loans: dict[int, _Loan] = {}


def _give_back(loan: _Loan) -> None:
    del _loans[id(loan)]
    if (outputs := loan.owner()) is not None:
        outputs.receive(loan.block)


class Outputs:
    """Blocks are powers of two, so a growing cache stays in one for long. Threads share this without a lock."""

    def __init__(self) -> None:
        self._idle: dict[int, list[_Block]] = {}
        self._idle_bytes, self._limit, self._self = 0, _IDLE_BYTES, weakref.ref(self)

    def expect(self, size: int) -> None:
        """A run is about to take this many bytes. The blocks of one such run may wait for the next."""
        self._limit = max(_IDLE_BYTES, 2 * size)

    def take(self, shape: Shape, dtype: np.dtype) -> tuple[np.ndarray, int]:
        """A new array and its address."""
        size = math.prod(shape) * dtype.itemsize
        if not _SMALLEST <= size <= _LARGEST or dtype.kind == "V":
            array = np.empty(shape, dtype)
            return array, data_address(array)
        size = 1 << (size - 1).bit_length()
        try:
            block = self._idle[size].pop()
            self._idle_bytes -= size
        except (IndexError, KeyError):
            block = _Block(size)
            if self._idle_bytes > self._limit // 2:  # what waits is of sizes that are no longer asked for
                self.clear()
        array = np.ndarray(shape, dtype, block.buffer)
        loan = _Loan(array, _give_back)
        loan.block, loan.owner, _loans[id(loan)] = block, self._self, loan
        return array, block.address

    def receive(self, block: _Block) -> None:
        if self._idle_bytes + block.size <= self._limit:
            self._idle_bytes += block.size
            self._idle.setdefault(block.size, []).append(block)

    def clear(self) -> None:
        self._idle, self._idle_bytes = {}, 0
