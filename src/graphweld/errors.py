"""The one exception and the one warning that graphweld raises on purpose."""

import contextlib
import sys
import warnings
from collections.abc import Iterator
from contextvars import ContextVar

_NOT_THE_USER = ("graphweld", "contextlib", "torch", "")  # the last for code that PyTorch generates
_noted: ContextVar[list[str] | None] = ContextVar("noted", default=None)


class GraphweldError(Exception):
    """Something the user can put right. The message names the file, input or node."""


class GraphweldWarning(UserWarning):
    """The answers are right, but something is slower than it could be, or a setting has no effect."""

    def __init__(self, *arguments: object) -> None:
        super().__init__(*arguments)
        if (noted := _noted.get()) is not None:
            noted.append(str(self))


def warn(message: str) -> None:
    """Give a `GraphweldWarning` at the user's line, however deep in graphweld this is called."""
    frame, level = sys._getframe(), 1
    while frame.f_back and (frame.f_globals.get("__name__") or "").partition(".")[0] in _NOT_THE_USER:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, GraphweldWarning, stacklevel=level)


@contextlib.contextmanager
def noting_warnings() -> Iterator[list[str]]:
    """List this thread's warnings, whatever the filters make of them. `catch_warnings` would affect every thread."""
    token = _noted.set(noted := list[str]())
    try:
        yield noted
    finally:
        _noted.reset(token)
