"""Lets another thread stop runs between two stages."""

import contextlib
import ctypes
from collections.abc import Iterator
from contextvars import ContextVar

from graphweld.errors import GraphweldError

# The address of the flag that this thread's runs obey, or 0.
current_flag: ContextVar[int] = ContextVar("graphweld_stop_flag", default=0)


def check_not_cancelled() -> None:
    """For work in Python that may go on for long."""
    if (address := current_flag.get()) and ctypes.c_int64.from_address(address).value:
        raise GraphweldError("the run was cancelled")


class StopFlag:
    """While `raised`, a run within `watched()` ends with a GraphweldError before its next stage."""

    def __init__(self) -> None:
        self._word = ctypes.c_int64()

    @property
    def raised(self) -> bool:
        return bool(self._word.value)

    @raised.setter
    def raised(self, value: bool) -> None:
        self._word.value = bool(value)

    @contextlib.contextmanager
    def watched(self) -> Iterator[None]:
        token = current_flag.set(ctypes.addressof(self._word))
        try:
            yield
        finally:
            current_flag.reset(token)
