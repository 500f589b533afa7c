"""Keeps Python's cycle collector from going over a growing graph again and again."""

import contextlib
import gc
import os
from collections.abc import Iterator

_pauses: list[None] = []  # one item for each pause that switched it off


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Where pauses overlap, the first to begin ends them all, so that a busy process still collects."""
    if not gc.isenabled():
        yield
        return
    _pauses.append(None)
    try:
        gc.disable()
        yield
    finally:
        gc.enable()
        del _pauses[-1:]


def _resume_in_child() -> None:
    if _pauses:
        _pauses.clear()
        gc.enable()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_resume_in_child)
