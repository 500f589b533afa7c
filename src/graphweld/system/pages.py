"""Giving back memory to the system."""

import contextlib
import ctypes
import mmap
import sys

import numpy as np
from numpy.lib.array_utils import byte_bounds


def release(array: np.ndarray) -> None:
    """Drop the resident pages of a view of a read-only file mapping. Any other array is left alone.

    The array stays valid: reading it again faults the pages back in.
    """
    mapping = mapping_of(array)
    if mapping is None or array.size == 0 or not hasattr(mmap, "MADV_DONTNEED"):
        return
    whole = np.frombuffer(mapping, np.uint8)
    if whole.flags.writeable:  # its pages may hold the only copy of what was written
        return
    low, high = (bound - whole.ctypes.data for bound in byte_bounds(array))
    start = low - low % mmap.PAGESIZE
    with contextlib.suppress(OSError):  # locked pages cannot be dropped
        mapping.madvise(mmap.MADV_DONTNEED, start, high - start)


def trim_heap() -> None:
    """glibc keeps freed blocks for itself, even those of several megabytes, unless it is asked for them."""
    if sys.platform == "linux" and hasattr(library := ctypes.CDLL(None), "malloc_trim"):
        library.malloc_trim(0)


def mapping_of(array: object) -> mmap.mmap | None:
    """The mapping that an array views, if any."""
    owner = array
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
    return owner if isinstance(owner, mmap.mmap) else None
