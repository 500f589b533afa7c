"""A program takes input axes of one name to be of one size. This finds the runs on which they are not."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from graphweld.errors import GraphweldError
from graphweld.runtime.program import Port

# Groups of axes that need a name of their own. An axis is an input's name and a position.
Apart: TypeAlias = frozenset[frozenset[tuple[str, int]]]


class AxesDiffer(GraphweldError):
    """The inputs may well be right, but only a program in which these axes are `apart` can run them."""

    def __init__(self, message: str, apart: Apart = frozenset()) -> None:
        super().__init__(message)
        self.apart = apart


class SharedAxes:
    """Takes arrays in the order of `ports`, with the declared ranks. `branch_inputs` is as in a `Program`."""

    def __init__(self, ports: Sequence[Port], branch_inputs: Mapping[str, tuple[str, bool]]) -> None:
        self._names = [port.name for port in ports]
        places: dict[str, list[tuple[int, int]]] = {}
        for index, port in enumerate(ports):
            for axis, name in enumerate(port.shape or ()):
                if isinstance(name, str):
                    places.setdefault(name, []).append((index, axis))
        self._places = {name: found for name, found in places.items() if len(found) > 1}
        # Inputs that are declared alike get one number. A decoder has dozens, and mostly they are alike on a run too.
        self._declared = list(dict.fromkeys(port.shape or () for port in ports))
        self._kinds = [self._declared.index(port.shape or ()) for port in ports]
        position = {name: index for index, name in enumerate(self._names)}
        self._conditions = {
            position[name]: (position[condition], taken)
            for name, (condition, taken) in branch_inputs.items()
            if name in position and condition in position
        }

    def check(self, arrays: Sequence[Any]) -> bool:
        """Raise `AxesDiffer`, or return whether the shapes are fine whichever branches run."""
        shapes = [getattr(array, "shape", ()) for array in arrays]  # a sequence's items may differ
        sizes: dict[str, int] = {}
        if all(
            sizes.setdefault(name, size) == size
            for kind, shape in set(zip(self._kinds, shapes, strict=True))
            for name, size in zip(self._declared[kind], shape, strict=False)
            if isinstance(name, str)
        ):
            return True
        clashes = {
            name: [(index, axis, shapes[index][axis]) for index, axis in places if axis < len(shapes[index])]
            for name, places in self._places.items()
            if len({shapes[index][axis] for index, axis in places if axis < len(shapes[index])}) > 1
        }
        for name, places in clashes.items():
            read = [(index, size) for index, _, size in places if self._is_read(index, arrays)]
            for index, size in read:
                first, expected = read[0]
                if size != expected:
                    given = f"input {self._names[index]!r} has the shape ({', '.join(map(str, shapes[index]))})"
                    clash = f"where {name!r} is {size}, but it is {expected} in input {self._names[first]!r}"
                    raise AxesDiffer(f"{given}, {clash}", self._apart(clashes))
        return not clashes

    def _is_read(self, index: int, arrays: Sequence[Any]) -> bool:
        if index not in self._conditions:
            return True
        condition, taken = self._conditions[index]
        flag = arrays[condition]
        return not isinstance(flag, np.ndarray) or flag.size != 1 or bool(flag.item()) == taken

    def _apart(self, clashes: Mapping[str, Sequence[tuple[int, int, int]]]) -> Apart:
        groups: dict[tuple[str, int], set[tuple[str, int]]] = {}
        for name, places in clashes.items():
            for index, axis, size in places:
                groups.setdefault((name, size), set()).add((self._names[index], axis))
        return frozenset(map(frozenset, groups.values()))
