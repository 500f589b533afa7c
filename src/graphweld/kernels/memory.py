"""Aligned memory for packed weights and arenas, on huge pages where the system offers them, and rounding of sizes."""

import contextlib
import ctypes
import mmap

import numpy as np

CACHE_LINE = 64
_HEADER_BYTES, _word_at = object.__basicsize__, ctypes.c_size_t.from_address
HUGE_PAGE = 2 << 20


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def divide_up(count: int, divisor: int) -> int:
    return -(-count // divisor)


def even_step(total: int, most: int) -> int:
    """The smallest step that covers `total` in as few steps as `most` would."""
    return divide_up(total, divide_up(total, most))


def allocate(size: int) -> np.ndarray:
    """Zeroed bytes that start on a cache line. Large blocks go back to the system with their last view."""
    if size < HUGE_PAGE // 2 or not hasattr(mmap, "MAP_PRIVATE"):
        block = np.zeros(size + CACHE_LINE, np.uint8)
        start = -block.ctypes.data % CACHE_LINE
        return block[start : start + size]
    try:
        mapping = mmap.mmap(-1, round_up(size, HUGE_PAGE) + HUGE_PAGE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except (OSError, OverflowError) as error:
        raise MemoryError(f"cannot allocate {size} bytes") from error
    if hasattr(mmap, "MADV_HUGEPAGE"):
        with contextlib.suppress(OSError):  # the kernel may be built without them
            mapping.madvise(mmap.MADV_HUGEPAGE)
    block = np.frombuffer(mapping, np.uint8)
    start = -block.ctypes.data % HUGE_PAGE
    return block[start : start + size]


def data_address(array: np.ndarray) -> int:
    """`array.ctypes.data` in a sixth of the time. NumPy's ABI puts it right after the object's header."""
    return _word_at(id(array) + _HEADER_BYTES).value
