"""What a session's kernels share: settings, packed weights and machine code."""

import contextlib
import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import DTypeLike

from graphweld.kernels.choice import Choice
from graphweld.kernels.language.background import BackgroundCompiler
from graphweld.kernels.language.jit import compile_routine, native_function
from graphweld.kernels.machine import Machine, current_machine
from graphweld.kernels.memory import CACHE_LINE, allocate, round_up
from graphweld.kernels.nodes import Node

if TYPE_CHECKING:
    from graphweld.kernels.microkernels.microkernel import Microkernel

Arrays = Mapping[str, np.ndarray]
_LARGEST_BLOCK = 256 << 20


@dataclass(eq=False)
class Store:
    """Building the same nodes in the same order asks for the same keys, so a compiled file can fill both tables."""

    threads: int
    precision: str = "f32"
    tune: bool = False
    disabled: frozenset[str] = frozenset()
    packed: dict[str, np.ndarray] = field(default_factory=dict)
    code: dict[str, bytes] = field(default_factory=dict)
    machine: Machine = field(default_factory=current_machine, init=False)
    choice: Choice = field(default_factory=Choice, init=False)  # for the kernel being built
    flushing: set[Node] = field(default_factory=set, init=False)  # these count denormal numbers as zero
    _kept: dict[Hashable, Arrays] = field(default_factory=dict, init=False)
    # What has been packed, by its contents, so that weights which a model spells twice share one copy.
    alike: dict[Hashable, tuple["Microkernel", Arrays]] = field(default_factory=dict, init=False)
    _routines: dict[Hashable, int] = field(default_factory=dict, init=False)
    _background: BackgroundCompiler | None = field(default=None, init=False)
    _spare: np.ndarray = field(default_factory=lambda: np.empty(0, np.uint8), init=False)
    _allocated: int = field(default=0, init=False)

    @contextlib.contextmanager
    def choosing(self, choice: Choice) -> Iterator[None]:
        before, self.choice = self.choice, choice
        try:
            yield
        finally:
            self.choice = before

    @contextlib.contextmanager
    def compiling_in_background(self) -> Iterator[None]:
        """Within this, `routine` does not wait for LLVM. Tuning is left out, since it times what it builds."""
        if self.threads == 1 or self.tune:
            yield
            return
        self._background = background = BackgroundCompiler(self.code, self.threads)
        try:
            yield
            background.finish()
        except BaseException:
            self._routines.clear()
            background.abandon()
            raise
        finally:
            self._background = None

    def routine(self, routine: Callable[..., None], *specification: Hashable) -> int:
        """The address of the routine's machine code."""
        key = routine, specification
        if key not in self._routines:
            if self._background is None:
                self._routines[key] = compile_routine(self.code, routine, *specification)
            else:
                self._routines[key] = self._background.compile_routine(routine, *specification)
        return self._routines[key]

    def run(self, routine: Callable[..., None], specification: tuple, *arguments: int | np.ndarray) -> int:
        """Call a routine now. An array stands for its address."""
        words = [item.ctypes.data if isinstance(item, np.ndarray) else item for item in arguments]
        address = self.routine(routine, *specification)
        if self._background is not None:
            self._background.wait_for(address)
        return native_function(address, len(words))(*words)

    def keep(self, source: Any, pack: Callable[[], Arrays]) -> Arrays:
        """Pack once for each hashable `source`. Only `pack` may read large weights: a compiled file skips it."""
        if source not in self._kept:
            number = len(self._kept)
            if f"{number}" not in self.packed:
                arrays = pack()
                self.packed[f"{number}"] = np.frombuffer(" ".join(arrays).encode(), np.uint8)
                self.packed.update({f"{number}.{name}": array for name, array in arrays.items()})
            names = self.packed[f"{number}"].tobytes().decode().split()
            self._kept[source] = {name: self.packed[f"{number}.{name}"] for name in names}
        return self._kept[source]

    def zeros(self, shape: Sequence[int], dtype: DTypeLike) -> np.ndarray:
        """Memory for packed weights. Neighbours share blocks, so that they can share huge pages."""
        size = math.prod(shape) * np.dtype(dtype).itemsize
        padded = round_up(size, CACHE_LINE)
        if padded > self._spare.size:
            self._spare = allocate(max(padded, min(self._allocated, _LARGEST_BLOCK)))
        self._spare_before = self._spare
        taken, self._spare = self._spare[:size], self._spare[padded:]
        self._allocated += padded
        return taken.view(dtype).reshape(shape)

    def give_back(self, array: np.ndarray) -> None:
        """Undo the latest `zeros`."""
        array.fill(0)
        self._spare = self._spare_before
