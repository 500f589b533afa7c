"""Progress bars on standard error."""

import sys
from typing import Self

from tqdm import tqdm

_SECONDS_BETWEEN_LOG_LINES = 10


class Progress:
    """Shows a bar for each stage of a job."""

    def __init__(self, unit: str) -> None:
        self._unit = unit
        self._stage: str | None = None
        self._bar: tqdm | None = None

    def show(self, stage: str, done: int, total: int | None) -> None:
        if self._bar is None or stage != self._stage or done < self._bar.n:
            self._close()
            interval = 0.1 if sys.stderr.isatty() else _SECONDS_BETWEEN_LOG_LINES
            self._stage, self._bar = stage, tqdm(desc=stage, total=total, unit=self._unit, mininterval=interval)
        self._bar.update(done - self._bar.n)
        if done == total:
            self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._close()

    def _close(self) -> None:
        if self._bar is not None:
            self._bar.close()
        self._bar = None
