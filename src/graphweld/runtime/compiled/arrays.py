"""The numbered arrays of a compiled file or of a program in the cache."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from graphweld.operators.dtypes import dtype_named
from graphweld.system.pages import release

PAGE = 4096
LINE = 64


class ArrayWriter:
    """Collects arrays and gives each a number. Views of the same bytes are stored once.

    A view of one of `sources` is not stored at all, so the reader must be given the same ones.
    """

    def __init__(self, sources: Sequence[memoryview] = ()) -> None:
        self.entries: list[dict[str, Any]] = []
        self.sizes = {"tables": 0, "weights": 0}
        self._sections: dict[str, list[tuple[int, np.ndarray]]] = {"tables": [], "weights": []}
        self._places: dict[tuple[int, int], tuple[str, int]] = {}
        self._sources = [byte_bounds(np.frombuffer(source, np.uint8)) for source in sources]

    def add_array(self, array: np.ndarray, in_tables: bool = False) -> int:
        entry: dict[str, Any] = {"dtype": array.dtype.name, "shape": array.shape}
        if array.dtype.hasobject:
            entry["strings"] = array.ravel().tolist()
        elif view := self._find_in_sources(array):
            entry.update(view)
        else:
            order = sorted(range(array.ndim), key=lambda axis: -array.strides[axis])
            if not array.flags.c_contiguous and array.transpose(order).flags.c_contiguous:
                array = array.transpose(order)
                entry.update(shape=array.shape, axes=np.argsort(order).tolist())
            entry["section"], entry["offset"] = self._place(np.require(array, requirements="C"), in_tables)
        self.entries.append(entry)
        return len(self.entries) - 1

    def add_bytes(self, data: bytes) -> int:
        return self.add_array(np.frombuffer(data, np.uint8), in_tables=True)

    def chunks(self, section: str) -> Iterator[memoryview]:
        end = 0
        for offset, array in self._sections[section]:
            yield memoryview(bytes(offset - end))
            yield array.reshape(-1).view(np.uint8).data
            release(array)
            end = offset + array.nbytes

    def _find_in_sources(self, array: np.ndarray) -> dict[str, Any] | None:
        if self._sources and array.size:
            low, high = byte_bounds(array.view(f"V{array.itemsize}"))
            for number, (start, end) in enumerate(self._sources):
                if start <= low and high <= end:
                    return {"source": number, "offset": array.ctypes.data - start, "strides": array.strides}
        return None

    def _place(self, array: np.ndarray, in_tables: bool) -> tuple[str, int]:
        key = (array.ctypes.data, array.nbytes)
        if key not in self._places:
            section, unit = ("tables", LINE) if in_tables or array.nbytes < PAGE else ("weights", PAGE)
            offset = self.sizes[section] + -self.sizes[section] % unit
            self._sections[section].append((offset, array))  # which also keeps its address from being reused
            self.sizes[section] = offset + array.nbytes
            self._places[key] = section, offset
        return self._places[key]


class ArrayReader:
    def __init__(
        self, index: dict[str, Any], sections: Mapping[str, np.ndarray], sources: Sequence[memoryview] = ()
    ) -> None:
        self.index, self._sections = index, sections
        self._sources = [np.frombuffer(source, np.uint8) for source in sources]

    def array(self, number: int) -> np.ndarray:
        entry = self.index["arrays"][number]
        if "strings" in entry:
            return np.array(entry["strings"], object).reshape(entry["shape"])
        dtype = dtype_named(entry["dtype"])
        if "source" in entry:
            return np.ndarray(entry["shape"], dtype, self._sources[entry["source"]], entry["offset"], entry["strides"])
        data = self._sections[entry["section"]][entry["offset"] :][: math.prod(entry["shape"]) * dtype.itemsize]
        array = data.view(dtype).reshape(entry["shape"])
        return array.transpose(entry["axes"]) if "axes" in entry else array

    def data(self, number: int) -> bytes:
        return self.array(number).tobytes()
