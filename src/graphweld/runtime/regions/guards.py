"""`GRAPHWELD_GUARD=1`: a slow mode for tests, in which a kernel that strays from its buffers fails.

Beside each real call, all its tasks run twice on copies of its buffers, arguments and scratch. Each copy ends at an
inaccessible page the first time and starts at one the second, and what the call should only read is read-only. So a
stray access is a segmentation fault. The second run takes the tasks backwards and starts from other scratch, so tasks
that overwrite each other, or read scratch that they never wrote, give another result.
"""

import ctypes
import dataclasses
import functools
import mmap
import os
import pickle
import traceback
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.lib.array_utils import byte_bounds

from graphweld.kernels.kernel import Call
from graphweld.kernels.language.jit import native_function
from graphweld.kernels.memory import round_up
from graphweld.kernels.tensors import Buffer, Shape, Tensor
from graphweld.runtime.regions.host_calls import HostCall
from graphweld.runtime.regions.members import Member

Calls = Sequence[tuple[Call | HostCall, Member]]

# Wide enough that an access which is a few rows astray cannot leap it.
_GUARD_BYTES = 1 << 20
_NO_ACCESS = 0


class _View(NamedTuple):
    """Of bytes: the last axis runs over those of one element."""

    offset: int
    shape: Shape
    strides: Shape


class _Extent(NamedTuple):
    """One buffer of a call. `pointers` maps the place of each word that points into it to the offset."""

    size: int
    pointers: dict[int, int]
    writes: list[_View]


class _Layout(NamedTuple):
    function: int
    word_count: int
    tasks: int
    scratch: int
    extents: list[_Extent]


def is_guarded() -> bool:
    return os.environ.get("GRAPHWELD_GUARD") == "1"


def with_guards(calls: Calls) -> Calls:
    if not is_guarded():
        return calls
    return [
        (call if isinstance(call, HostCall) or _is_onednn(member) else _guarded(call), member) for call, member in calls
    ]


def _is_onednn(member: Member) -> bool:
    """Its primitives hold addresses of their own, and need aligned ones."""
    return member.kernel is not None and member.kernel.tier == "onednn"


def _guarded(call: Call) -> Call:
    """The layout travels among the words, so that it lives as long as the plan."""
    words = list(call.words)
    extents: dict[Buffer, _Extent] = {}
    for place, word in enumerate(words):
        if isinstance(word, Tensor):
            low, high = _bounds(word.buffer)
            extents.setdefault(word.buffer, _Extent(high - low, {}, [])).pointers[place] = word.offset - low
    for tensor in call.writes:
        view = _View(tensor.offset, (*tensor.shape, tensor.dtype.itemsize), (*tensor.strides, 1))
        extents[tensor.buffer].writes.append(view)
    layout = pickle.dumps(_Layout(call.function, len(words), call.tasks, call.scratch, list(extents.values())))
    return dataclasses.replace(
        call,
        function=ctypes.cast(_run_task, ctypes.c_void_p).value or 0,
        words=[Tensor.of_constant(np.frombuffer(layout, np.uint8)), len(layout), *words],
        failure=call.failure or "its kernel failed",
        places=[0, *(place + 2 for place in call.places)],
    )


def _bounds(buffer: Buffer) -> tuple[int, int]:
    if buffer.constant is None:
        return 0, buffer.size
    low, high = byte_bounds(buffer.constant)
    return low - buffer.offset, high - buffer.offset


@ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64, ctypes.c_int64, ctypes.c_int64)
def _run_task(header: int, task: int, scratch: int) -> int:
    try:
        layout, words = pickle.loads(ctypes.string_at(*_words_at(header, 2))), header + 16
        if task == 0:
            _check(layout, _words_at(words, layout.word_count))
        return native_function(layout.function, 3)(words, task, scratch)
    except Exception:  # ctypes would swallow it, and the call would seem to have passed
        traceback.print_exc()
        return 1


def _words_at(address: int, count: int) -> list[int]:
    return list((ctypes.c_int64 * count).from_address(address))


def _check(layout: _Layout, words: Sequence[int]) -> None:
    originals = []
    for extent in layout.extents:
        place, offset = next(iter(extent.pointers.items()))
        originals.append(np.frombuffer(ctypes.string_at(words[place] - offset, extent.size), np.uint8))
    forwards, backwards = (_run_on_copies(layout, words, originals, at_end) for at_end in (True, False))
    for extent, original, first, second in zip(layout.extents, originals, forwards, backwards, strict=True):
        if extent.writes:
            changed = first != original
            for view in extent.writes:
                np.ndarray(view.shape, bool, changed, view.offset, view.strides).fill(False)
            if changed.any():
                raise AssertionError(f"byte {changed.argmax()} of a buffer was written, but is not in an output")
            if not np.array_equal(first, second):
                raise AssertionError("the result depends on the order of the tasks, or on scratch that was never set")


def _run_on_copies(
    layout: _Layout, words: Sequence[int], originals: Sequence[np.ndarray], at_end: bool
) -> list[np.ndarray]:
    moved, copies = np.array(words, np.int64), []
    for extent, original in zip(layout.extents, originals, strict=True):
        copies.append(guarded_copy(original, at_end, writable=bool(extent.writes)))
        for place, offset in extent.pointers.items():
            moved[place] = copies[-1].ctypes.data + offset
    arguments = guarded_copy(moved.view(np.uint8), at_end, writable=False)
    scratch = guarded_copy(np.full(max(layout.scratch, 8), 0xFF * at_end, np.uint8), at_end, writable=True)
    scratch[:8] = 0xFF
    for task in range(layout.tasks) if at_end else reversed(range(layout.tasks)):
        native_function(layout.function, 3)(arguments.ctypes.data, task, scratch.ctypes.data)
    return copies


def guarded_copy(content: np.ndarray, at_end: bool, writable: bool) -> np.ndarray:
    """A copy of some bytes that ends, or else starts, right at an inaccessible page."""
    span = round_up(content.size, mmap.PAGESIZE)
    memory = np.frombuffer(mmap.mmap(-1, span + 2 * _GUARD_BYTES, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS), np.uint8)
    start = _GUARD_BYTES + (span - content.size if at_end else 0)
    copy = memory[start:][: content.size]
    copy[:] = content
    _protect(memory.ctypes.data, memory.size, _NO_ACCESS)
    _protect(memory.ctypes.data + _GUARD_BYTES, span, mmap.PROT_READ | mmap.PROT_WRITE * writable)
    return copy


def _protect(address: int, size: int, access: int) -> None:
    if _libc().mprotect(ctypes.c_void_p(address), ctypes.c_size_t(size), access):
        raise OSError(ctypes.get_errno(), "cannot protect a guard page")


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None, use_errno=True)
