"""Survives a compiled file being cut during a run, where no lease holds that back.

Reading a mapping past the end of its file raises SIGBUS. The handler maps zeros over the file and notes that it did, so
the run finishes and its result is refused. It is native code, because the fault comes on a thread that runs no Python.
"""

import ctypes
import functools
import itertools
import mmap
import signal
import sys
import weakref

import numpy as np
from llvmlite import ir

from graphweld.kernels.language import I32, I64, Code, Pointer, Term
from graphweld.kernels.language.jit import compile_routine, native_function
from graphweld.system.mapped_files import MAP_FIXED, CheckedFile

_SA_SIGINFO, _SA_ONSTACK = 4, 0x08000000
# Positions of words: in Linux's `struct sigaction`, in its `siginfo_t`, in the handler's state, and in a range.
_ACTION_WORDS, _FLAGS = 19, 17
_CAUSE, _ADDRESS = 1, 2
_FIRST_RANGE, _MMAP, _SIGACTION, _RAISE, _FORMER_ACTION = range(5)
_NEXT, _START, _SIZE, _WAS_CUT = range(4)

_Range = ctypes.c_int64 * 4
_state = (ctypes.c_int64 * (_FORMER_ACTION + _ACTION_WORDS))()
# The handler may be walking the ranges at any time, so they are used again but never freed.
_ranges: list[ctypes.Array] = []
_unused: list[ctypes.Array] = []


def survive_cutting(file: CheckedFile) -> None:
    if sys.platform != "linux" or file.was_cut is not None:
        return
    _install()
    try:
        words = _unused.pop()
    except IndexError:
        _ranges.append(words := _Range())
        for earlier, later in itertools.pairwise(_ranges):  # all of them, so that threads need not take turns
            earlier[_NEXT] = ctypes.addressof(later)
        _state[_FIRST_RANGE] = ctypes.addressof(_ranges[0])
    words[_WAS_CUT], words[_START] = 0, np.frombuffer(file, np.uint8).ctypes.data
    words[_SIZE] = len(file)
    file.was_cut = lambda: bool(words[_WAS_CUT])
    weakref.finalize(file, _forget, words).atexit = False


def _forget(words: ctypes.Array) -> None:
    words[_SIZE] = 0
    _unused.append(words)


@functools.cache
def _install() -> None:
    library = ctypes.CDLL(None)
    for position, name in (_MMAP, "mmap"), (_SIGACTION, "sigaction"), (_RAISE, "raise"):
        _state[position] = ctypes.cast(library[name], ctypes.c_void_p).value or 0
    action = (ctypes.c_int64 * _ACTION_WORDS)(compile_routine({}, on_bus_error))
    action[_FLAGS] = _SA_SIGINFO | _SA_ONSTACK
    native_function(action[0], 3)(0, 0, ctypes.addressof(_state))
    former = (ctypes.c_int64 * _ACTION_WORDS)()
    library.sigaction(signal.SIGBUS, action, former)
    if former[0] != action[0]:  # or another thread was first
        ctypes.memmove(ctypes.byref(_state, 8 * _FORMER_ACTION), former, ctypes.sizeof(former))


def on_bus_error(code: Code) -> None:
    """A signal handler has no argument of ours, so a first call without `details` leaves it the state's address."""
    _, details, given = code.parameters(3)
    variable = ir.GlobalVariable(code.builder.module, I64, "state")
    variable.linkage, variable.initializer = "internal", I64(0)
    with code.when(details.equals(0)):
        code.builder.store(given.raw, variable)
        code.leave()
    state, fault = Pointer.at(Term(code.builder, code.builder.load(variable)), I64), Pointer.at(details, I64)
    was_sent = fault[_CAUSE].to(I32) <= 0  # by a process, and not by a read
    link = code.variable(was_sent.select(code.integer(0), state[_FIRST_RANGE]))
    with code.loop() as go_on_if:
        go_on_if(link.get().differs(0))
        words = Pointer.at(link.get(), I64)
        offset = fault[_ADDRESS] - words[_START]
        with code.when((offset >= 0) & (offset < words[_SIZE])):
            words[_WAS_CUT] = 1
            flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | MAP_FIXED
            zeros = code.call(state[_MMAP], words[_START], words[_SIZE], mmap.PROT_READ, flags, -1, 0)
            with code.when(zeros.differs(-1)):
                code.leave()
        link.set(words[_NEXT])
    # It is somebody else's. A faulting read is made again on return, and then meets the former handler.
    code.call(state[_SIGACTION], int(signal.SIGBUS), state + _FORMER_ACTION, 0)
    with code.when(was_sent):
        code.call(state[_RAISE], int(signal.SIGBUS))
