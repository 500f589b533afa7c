"""Checks the inputs of a run, and turns what people pass into the arrays that the model declares."""

import numbers
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from graphweld.errors import GraphweldError
from graphweld.operators.dtypes import is_integer
from graphweld.operators.map_types import Map
from graphweld.runtime.program import Port
from graphweld.runtime.shared_axes import SharedAxes

_REMEMBERED_SHAPES = 4096

Ranks = frozenset[tuple[str, int]]  # of inputs, by name


class BadFeed(GraphweldError):
    """An input is not what the model declares."""


class MissingFeed(BadFeed):
    pass


class RankDiffers(BadFeed):
    """The rank of an input was only inferred, so a model for the `ranks` that were given may well exist."""

    def __init__(self, message: str, ranks: Ranks = frozenset()) -> None:
        super().__init__(message)
        self.ranks = ranks


class FeedChecker:
    """Takes the inputs `ports`, in that order. The names in `ignored` may be given too."""

    def __init__(self, ports: Sequence[Port], ignored: Iterable[str] = (), axes: SharedAxes | None = None) -> None:
        self._ports, self._axes = tuple(ports), axes
        self._known = dict.fromkeys([*(port.name for port in ports), *ignored])
        # Containers and strings always need a closer look, so they get a type that no array has.
        self._plain = [(port.name, None if port.containers or port.dtype == object else port.dtype) for port in ports]
        self._scalars = [index for index, port in enumerate(ports) if port.shape == ()]
        self._valid_shapes: set[tuple[Any, ...]] = set()

    def arrays(self, feeds: Mapping[str, Any]) -> list[Any]:
        arrays = []
        for name, dtype in self._plain:
            array = feeds.get(name)
            # An array that came through pickle has a type object of its own.
            if type(array) is not np.ndarray or (array.dtype is not dtype and (dtype is None or array.dtype != dtype)):
                return self._convert(feeds)
            flags = array.flags
            if not (flags.c_contiguous and flags.aligned):
                return self._convert(feeds)
            arrays.append(array)
        if len(arrays) != len(feeds):
            return self._convert(feeds)
        shapes = tuple([array.shape for array in arrays])
        if shapes not in self._valid_shapes:
            if any(shapes[index] for index in self._scalars):
                return self._convert(feeds)
            if self._check(arrays):
                if len(self._valid_shapes) >= _REMEMBERED_SHAPES:
                    self._valid_shapes.clear()
                self._valid_shapes.add(shapes)
        return arrays

    def _convert(self, feeds: Mapping[str, Any]) -> list[Any]:
        unknown = [name for name in feeds if name not in self._known]
        missing = [port.name for port in self._ports if port.name not in feeds and "optional" not in port.containers]
        if unknown or missing:
            problems = [f"the model has no input {name!r}" for name in unknown]
            problems += [f"input {name!r} is missing" for name in missing]
            raise (MissingFeed if missing else BadFeed)(
                f"{'; '.join(problems)}. Its inputs are: {', '.join(self._known) or 'none'}"
            )
        arrays = [_convert(port, feeds.get(port.name), port.containers) for port in self._ports]
        self._check(arrays)
        return arrays

    def _check(self, arrays: Sequence[Any]) -> bool:
        """Return whether all arrays of these shapes would pass."""
        check_shapes(self._ports, arrays)
        return self._axes is None or self._axes.check(arrays)


def format_shape(shape: Iterable[int | str | None]) -> str:
    return f"({', '.join('?' if axis is None else str(axis) for axis in shape)})"


def check_shapes(ports: Sequence[Port], arrays: Sequence[Any]) -> None:
    passed = None  # a decoder has dozens of inputs in a row that are alike
    for port, array in zip(ports, arrays, strict=True):
        if port.shape is None or not isinstance(array, np.ndarray) or passed == (port.shape, array.shape):
            continue
        passed = port.shape, array.shape
        if array.ndim != len(port.shape):
            wanted = f"{format_shape(port.shape)} of rank {len(port.shape)}"
            misfit = f"{_given(port, array)} of rank {array.ndim}, but the model takes {wanted}"
            if port.rank_is_guessed:
                given = zip(ports, arrays, strict=True)
                raise RankDiffers(misfit, frozenset((each.name, x.ndim) for each, x in given if each.rank_is_guessed))
            # ONNX Runtime takes a declared scalar to mean any shape, so the model may be at fault.
            raise (BadFeed if port.shape else GraphweldError)(misfit)
        for axis, size in zip(port.shape, array.shape, strict=True):
            if isinstance(axis, int) and axis != size:
                raise BadFeed(f"{_given(port, array)}, but the model takes {format_shape(port.shape)}")


def _given(port: Port, array: np.ndarray) -> str:
    return f"input {port.name!r} has the shape {format_shape(array.shape)}"


def convert_feed(port: Port, given: Any) -> Any:
    if type(given) is np.ndarray and given.dtype is port.dtype and given.dtype != object and not port.containers:
        return given
    return _convert(port, given, port.containers)


def _convert(port: Port, given: Any, containers: tuple[str, ...]) -> Any:
    if containers[:1] == ("optional",):
        return None if given is None else _convert(port, given, containers[1:])
    if given is None:
        raise BadFeed(f"input {port.name!r} is None")
    if containers == ("map",):
        return _as_map(port, given)
    if containers:
        if not isinstance(given, list | tuple):
            raise BadFeed(f"input {port.name!r} is a sequence, so it takes a list, not {type(given).__name__}")
        return [_convert(port, item, containers[1:]) for item in given]
    if port.dtype is None and isinstance(given, dict):  # a map, for an input that has no type
        return given
    try:
        array = _as_array(given, port.dtype)
        if port.dtype is not None:
            array = _as_strings(array) if port.dtype == object else _as_numbers(array, port.dtype)
        if port.shape == () and not port.containers and array.size == 1:
            array = array.reshape(())
        return np.require(array, requirements=("C", "A", "E"))
    except Exception as error:  # the conversion runs the code of whatever object was given
        raise BadFeed(f"input {port.name!r}: {str(error) or type(error).__name__}") from error


def _as_map(port: Port, given: Any) -> Map:
    if not isinstance(given, Mapping):
        raise BadFeed(f"input {port.name!r} is a map, so it takes a dict, not {type(given).__name__}")
    keys = _convert(replace(port, dtype=port.key_dtype), list(given), ())
    values = _convert(port, np.fromiter(given.values(), object, len(given)), ())
    result = Map(zip(keys.tolist(), values.tolist(), strict=True))
    result.dtype = values.dtype
    return result


def _as_array(given: Any, dtype: np.dtype | None) -> np.ndarray:
    if isinstance(given, np.ma.MaskedArray) and np.ma.is_masked(given):
        raise ValueError("it has masked elements; fill them first")
    if isinstance(given, np.ndarray):
        return np.asarray(given)
    if hasattr(given, "__dlpack__"):
        if getattr(given, "requires_grad", False):
            given = given.detach()
        if str(getattr(given, "dtype", None)) == "torch.bfloat16":  # NumPy cannot take it, and float32 holds it exactly
            given = given.float()
        try:
            return np.from_dlpack(given)
        except (BufferError, RuntimeError, TypeError):
            if not hasattr(given, "__array__"):
                raise
    if isinstance(given, list | tuple | str | bytes) and dtype is not None and dtype.hasobject:
        return np.array(given, object)
    array = np.asarray(given)
    if isinstance(given, list | tuple) and array.dtype.kind == "f" and dtype is not None and _is_whole(dtype):
        return np.array(given, object)  # NumPy rounds large integers when a list also holds floats
    return array


def _as_strings(array: np.ndarray) -> np.ndarray:
    items = array.ravel().tolist()
    for item in items:
        if not isinstance(item, str | bytes):
            raise TypeError(f"the model takes strings, not {type(item).__name__}")
    texts = [item.decode("utf-8", "surrogateescape") if isinstance(item, bytes) else item for item in items]
    return np.array(texts, object).reshape(array.shape)


def _is_whole(dtype: np.dtype) -> bool:
    return dtype.kind in "iub" or is_integer(dtype)


def _as_numbers(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    if array.dtype == dtype:
        return array
    if array.dtype == object:
        for item in array.flat:
            if not isinstance(item, numbers.Number | np.bool_):
                raise TypeError(f"the model takes {dtype}, not {type(item).__name__}")
    elif array.dtype.kind in "SUTMm" or array.dtype.names or (array.dtype.kind == "c" and dtype.kind != "c"):
        raise TypeError(f"the model takes {dtype}, not {array.dtype}")
    with np.errstate(all="ignore"):
        converted = array.astype(dtype, order="C")
        if _is_whole(dtype) or _is_whole(array.dtype):
            changed = _changed(array, converted)
            if changed.any():
                raise ValueError(f"the model takes {dtype}, which cannot hold the value {array[changed].flat[0]}")
    return converted


def _changed(array: np.ndarray, converted: np.ndarray) -> np.ndarray:
    changed = np.asarray(converted.astype(array.dtype) != array)
    if array.dtype == object or converted.dtype.kind == "c":
        return changed
    # A round trip hides a wrap-around between signed and unsigned, and a cast that saturates at 2**63.
    changed = changed | (converted.astype(np.float64) != array.astype(np.float64))
    for floats, integers in ((array, converted), (converted, array)):
        if floats.dtype.kind == "f" and integers.dtype.kind in "iu":
            changed = changed | (floats.astype(np.float64) >= float(np.iinfo(integers.dtype).max + 1))
    return np.asarray(changed)
