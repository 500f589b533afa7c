"""Streams the caller's samples, pass after pass."""

import contextlib
import itertools
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from graphweld.errors import GraphweldError
from graphweld.quantization.data_files import DataFiles

Feeds = Mapping[str, Any]
Progress = Callable[[str, int, int | None], None]

_HOLD_OUT_EVERY = 4


class Samples:
    """Holds one sample at a time, checks it, and reports progress."""

    def __init__(
        self, source: Iterable[Feeds], title: str, progress: Progress | None, keeps: Callable[[int], bool] | None = None
    ) -> None:
        self.title = title
        self._source, self._progress, self._keeps = source, progress, keeps or (lambda index: True)
        self._length = _length_of(source)
        self._passes = 0

    def first(self) -> Feeds:
        ((_, feeds),) = self.read("reading", limit=1, quiet=True)
        return feeds

    def split(self) -> tuple["Samples", "Samples"]:
        """Return the samples to calibrate with, and those held out: the second, and every fourth from there."""
        if len(list(self.read("reading", limit=2, quiet=True))) < 2:
            raise GraphweldError("max_error needs at least two samples, as it is checked on ones that are held out")
        return (
            Samples(self._source, self.title, self._progress, lambda index: index % _HOLD_OUT_EVERY != 1),
            Samples(self._source, self.title, self._progress, lambda index: index % _HOLD_OUT_EVERY == 1),
        )

    def read(self, stage: str, limit: int | None = None, quiet: bool = False) -> Iterator[tuple[str, Feeds]]:
        """Yield each sample with the words that name it in an error."""
        total = None if self._length is None else sum(map(self._keeps, range(self._length)))
        if limit is not None:
            total = limit if total is None else min(total, limit)
        for done, (index, feeds) in enumerate(itertools.islice(self._numbered(), limit), 1):
            label = (
                self._source.describe(index) if isinstance(self._source, DataFiles) else f"{self.title} sample {index}"
            )
            yield label, _checked(label, feeds)
            if self._progress is not None and not quiet:
                self._progress(stage, done, total)

    def _numbered(self) -> Iterator[tuple[int, Feeds]]:
        count = 0
        self._passes += 1
        for count, feeds in enumerate(self._source, 1):
            if self._keeps(count - 1):
                yield count - 1, feeds
        if count == 0:
            again = " when it is read a second time" if self._passes > 1 else ""
            raise GraphweldError(f"the {self.title} data is empty{again}: it has no samples")
        self._length = count


@contextlib.contextmanager
def open_samples(source: Iterable[Feeds] | Feeds, title: str, progress: Progress | None) -> Iterator[Samples]:
    """A lone dict is one sample. An iterator can be read only once, so its samples wait on disk."""
    if isinstance(source, Mapping):
        source = [source]
    if isinstance(source, str | bytes | np.ndarray) or not (
        isinstance(source, Iterable) or hasattr(source, "__getitem__")
    ):
        raise GraphweldError(f"the {title} data must be dicts of input name to array, not {type(source).__name__}")
    if not isinstance(source, Iterator):
        yield Samples(source, title, progress)
        return
    with tempfile.TemporaryDirectory(prefix="graphweld-") as folder:
        yield Samples(_Spool(Samples(source, title, progress), Path(folder)), title, progress)


class _Spool:
    def __init__(self, samples: Samples, folder: Path) -> None:
        self._folder, self._count = folder, 0
        for label, feeds in samples.read("reading"):
            try:
                np.savez(folder / f"{self._count}.npz", np.array(list(feeds)), *map(_storable, feeds.values()))
            except (OSError, ValueError) as error:
                raise GraphweldError(f"cannot keep {label} in {folder} ({error}): pass a list instead") from error
            self._count += 1

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Feeds]:
        for index in range(self._count):
            with np.load(self._folder / f"{index}.npz") as stored:
                yield {str(name): stored[f"arr_{place}"] for place, name in enumerate(stored["arr_0"], 1)}


def _length_of(source: Any) -> int | None:
    try:
        return len(source)
    except (TypeError, NotImplementedError):  # PyTorch's and ONNX Runtime's streams define it only to raise
        return None


def _storable(item: Any) -> np.ndarray:
    array = np.asarray(item)
    return array.astype(str) if array.dtype == object else array


def _checked(label: str, feeds: object) -> Feeds:
    if not isinstance(feeds, Mapping):
        raise GraphweldError(f"{label} is a {type(feeds).__name__}, not a dict of input name to array")
    for name, array in feeds.items():
        if isinstance(array, np.ndarray) and array.dtype.kind == "f" and np.isnan(array).any():
            raise GraphweldError(f"{label}: input {name!r} holds NaN")
    return feeds
