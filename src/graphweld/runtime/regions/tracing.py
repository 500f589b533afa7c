"""Plans a segment for many lengths at once.

Some axes of the inputs are lengths. What NumPy computes from them and from the inputs alone, such as a decoder's masks
and positions, is computed again before each run. The rest is one table, in which sizes are filled in like addresses.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np

from graphweld.kernels.lengths import Length, Trace
from graphweld.kernels.movement.copy import Copier, is_copyable
from graphweld.kernels.nodes import Node, Value
from graphweld.kernels.store import Store
from graphweld.kernels.tensors import Buffer, Shape, Tensor, dense_strides
from graphweld.operators import is_deterministic, record_of
from graphweld.runtime.host import Run
from graphweld.runtime.regions.caches import Cache
from graphweld.runtime.regions.joining import Share
from graphweld.runtime.regions.members import Member, Role
from graphweld.runtime.regions.planner import SegmentPlanner
from graphweld.runtime.regions.repeats import SMALL
from graphweld.runtime.regions.views import stand_in


class TracingPlanner(SegmentPlanner):
    """`deciding` are the values whose contents decide a shape."""

    def __init__(
        self, copier: Copier, store: Store, shares: Mapping[Value, Share], deciding: Collection[Any], trace: Trace
    ) -> None:
        super().__init__(copier, store, shares)
        self.trace, self._deciding = trace, deciding
        self._names: dict[Value, str] = {}  # in the trace, of the arrays that differ between runs
        self._arrays: dict[Value, np.ndarray | Cache] = {}  # what those that are data hold in this run
        self._given: dict[int, tuple[str, str]] = {}  # for a slot, the code of its array and of its address
        self._caches: dict[Buffer, tuple[str, Cache]] = {}
        self._extensions: dict[Buffer, Tensor] = {}

    def trace_input(self, value: Value, position: int, given: np.ndarray | Cache, free_axes: Collection[int]) -> None:
        trace = self.trace
        name = self._names[value] = trace.define(f"inputs[{position}]")
        trace.require(f"type({name}) is {trace.keep(type(given))}")
        self._arrays[value] = given
        if isinstance(given, Cache):
            self._tensors[value] = self._cache_tensor(name, given)
            return
        trace.require(f"{name}.dtype == {trace.keep(given.dtype)}")
        self._tensors[value] = self._in_given_slot(name, given, free_axes)
        if value in self._deciding:
            self._known[value] = given.copy()

    def add(self, member: Member) -> None:
        if member.repeat is not None and any(map(self._varies, member.computed_reads)):
            self._member = member
            self._producers.update(dict.fromkeys(member.node.outputs, member))
            self._add_in_full(member)
        else:
            super().add(member)

    def add_output(self, value: Value) -> Tensor | np.ndarray | str:
        """A string is the code that gives the output."""
        trace = self.trace
        if value in self._known and value in self._names:
            return f"{self._names[value]}.copy()"
        if value not in self._known and (tensor := self.tensor(value)).buffer in self._caches:
            name, cache = self._caches[tensor.buffer]
            whole = self._extensions.get(tensor.buffer)
            if whole is not None and tensor.coincides(whole):
                return f"{name}.extended({trace.define(trace.spell(whole.shape[cache.storage.axis]))})"
            self._member = self._producers[value]
            self._tensors[value] = self._widened(value)
        return super().add_output(value)

    def binder(self, lengths: Sequence[Length], outputs: Sequence[str]) -> Callable[..., Any]:
        """From the inputs to each slot's array, the words of the frame, the shapes of `fresh`, and `outputs`."""
        given = [self._given.get(slot, ("None", "0")) for slot in range(1, self.slot_count)]
        words = [*(address for _, address in given), *map(self.trace.spell, lengths)]
        shapes = [self.trace.define(self.trace.spell(tensor.shape)) for tensor in self.fresh]
        lists = ["None", *(array for array, _ in given)], words, shapes, outputs
        return self.trace.finish(", ".join(f"[{', '.join(items)}]" for items in lists))

    def tensor(self, value: Value) -> Tensor:
        if value not in self._tensors and value in self._names:
            array = self._known[value] if value in self._known else self._arrays[value]
            assert isinstance(array, np.ndarray)
            self._tensors[value] = self._in_given_slot(self._names[value], array, range(array.ndim))
        return super().tensor(value)

    def known(self, value: Value) -> np.ndarray:
        array = super().known(value)
        if value in self._names:
            self.trace.require(f"{self.trace.keep(np.array_equal)}({self._names[value]}, {self.trace.keep(array)})")
        return array

    def extend(self, value: Value, shape: Shape) -> Tensor | None:
        past = self.tensor(value)
        if type(self._arrays.get(value)) is not Cache or past.buffer in self._extensions:  # a part of a cache is none
            return None
        name, cache = self._caches[past.buffer]
        axis = cache.storage.axis
        self.trace.require(f"{name}.is_extended is {cache.is_extended}")
        if cache.is_extended or tuple(shape) != (*past.shape[:axis], shape[axis], *past.shape[axis + 1 :]):
            return None
        if shape[axis] > cache.storage.capacity:
            return None
        whole = self._extensions[past.buffer] = past.view(shape, past.strides)
        return whole

    def _cache_tensor(self, name: str, cache: Cache) -> Tensor:
        trace, storage = self.trace, cache.storage
        trace.require(f"{name}.storage.layout == {trace.keep(storage.layout)}")
        self._give_slot(buffer := Buffer(storage.array.nbytes))
        self._given[buffer.slot] = f"{name}.storage.array", f"{name}.storage.address"
        self._caches[buffer] = name, cache
        shape: list[Any] = list(storage.array.shape)
        shape[storage.axis] = trace.observe(f"{name}.length", cache.length)
        return Tensor(buffer, storage.array.dtype, tuple(shape), storage.array.strides)

    def _in_given_slot(self, name: str, array: np.ndarray, free_axes: Collection[int]) -> Tensor:
        shape, dense = self._observe_shape(name, array, free_axes), self.trace.define(_DENSE.format(name))
        tensor = Tensor(Buffer(0), array.dtype, shape, dense_strides(shape, array.itemsize))
        tensor.buffer.size = tensor.size * array.itemsize
        self._give_slot(tensor.buffer)
        self._given[tensor.buffer.slot] = dense, f"{dense}.ctypes.data"
        return tensor

    def _observe_shape(self, name: str, array: np.ndarray, free_axes: Collection[int]) -> Any:
        shape = tuple(
            self.trace.observe(f"{name}.shape[{axis}]", size) if axis in free_axes and size > 1 else size
            for axis, size in enumerate(array.shape)
        )
        self.trace.require(f"{name}.shape == {self.trace.define(self.trace.spell(shape))}")
        return shape

    def _varies(self, value: Value) -> bool:
        if value in self._known or value not in self._tensors:
            return value in self._names
        tensor = self._tensors[value]
        return tensor.buffer in self._caches or _has_lengths(tensor)

    def _parameter(self, value: Value) -> np.ndarray:
        array, name = self._contents(value), self._names.get(value)
        if name is None or array.size > SMALL or array.dtype.kind != "i":
            return self.known(value)
        self._observe_shape(name, array, ())
        sizes = self.trace.define(f"{name}.ravel().tolist()")
        observed = np.empty(array.size, object)
        for index, size in enumerate(array.ravel().tolist()):
            observed[index] = self.trace.observe(f"{sizes}[{index}]", size)
        return observed.reshape(array.shape)

    def _is_half(self, value: Value) -> bool:
        return value in self._tensors and (self._tensors[value].dtype, value.dtype) == (np.float16, np.float32)

    def _layout_key(self, tensor: Tensor) -> Any:
        return self.trace.spell((tensor.offset, tensor.shape, tensor.strides))

    def _can_be_read_in_its_slot(self, tensor: Tensor) -> bool:
        return super()._can_be_read_in_its_slot(tensor) and not (_has_lengths(tensor) and is_copyable(tensor))

    def _decline(self, member: Member, refusal: Exception) -> None:
        if any(_has_lengths(self.tensor(value)) for value in member.computed_reads):
            raise refusal  # the lengths may be all that it could not take
        super()._decline(member, refusal)

    def _operand(self, value: Value | None) -> Tensor | np.ndarray | None:
        """For a host call between native ones, which is planned for one shape."""
        if value is None or (self._is_known(value) and value not in self._names):
            return super()._operand(value)
        if value in self._known and value in self._deciding:
            return self.known(value)
        return self._widened(value).pinned()

    def _on_host(self, node: Node, run: Run) -> None:
        reads = [value for value in node.inputs if value is not None]
        if not any(map(self._varies, reads)):
            super()._on_host(node, run)
        elif record_of(node.op).reads_only_shape and not self._is_known(reads[0]):
            shape = self.tensor(reads[0]).shape
            present = stand_in(tuple(size.value if type(size) is Length else size for size in shape))
            self._compute_first(node, run, [(f"{self.trace.keep(stand_in)}({self.trace.spell(shape)})", present)], True)
        elif is_deterministic(node.op) and all(map(self._bring_forward, reads)):
            self._compute_first(node, run, [*map(self._spelled, node.inputs)], all(map(self._is_known, reads)))
        else:
            super()._on_host(node, run)

    def _bring_forward(self, value: Value) -> bool:
        """Whether NumPy can have the value before the table runs. It repeats views, element-wise and integer steps."""
        if self._is_known(value) or value in self._arrays:
            return True
        member = self._producers.get(value)
        if member is None or member.plugin or member.role not in (Role.VIEW, Role.HOST, Role.NATIVE):
            return False
        records = [record_of(node.op) for node, _ in member.on_host]
        on_integers = all(read.dtype is not None and read.dtype.kind in "biu" for read in member.computed_reads)
        is_cheap = all(record.elementwise for record in records) or (on_integers and member.node.body is None)
        if member.role == Role.NATIVE and not is_cheap:
            return False
        if not all(is_deterministic(node.op) for node, _ in member.on_host) or value not in self._tensors:
            return False
        if not all(map(self._bring_forward, member.reads)):
            return False
        for node, run in member.on_host:
            self._compute_first(node, run, [*map(self._spelled, node.inputs)], False)
        return True

    def _spelled(self, value: Value | None) -> tuple[str, np.ndarray | None]:
        if value is None:
            return "None", None
        if self._is_known(value):
            array = self._contents(value)
            return self._names.get(value) or self.trace.keep(array), array
        name, given = self._names[value], self._arrays[value]
        return (self.trace.define(f"{name}.array()"), given.array()) if isinstance(given, Cache) else (name, given)

    def _compute_first(self, node: Node, run: Run, operands: Sequence[tuple[str, Any]], is_known: bool) -> None:
        results = run([array for _, array in operands])
        call = self.trace.define(f"{self.trace.keep(run)}([{', '.join(code for code, _ in operands)}])")
        for index, (value, array) in enumerate(zip(node.outputs, results, strict=False)):
            if value is not None:
                self._names[value] = self.trace.define(f"{call}[{index}]")
                if is_known:
                    self._known[value] = array
                else:
                    self._arrays[value] = array


_DENSE = "{0} if {0}.flags.c_contiguous else {0}.copy()"


def _has_lengths(tensor: Tensor) -> bool:
    return Length in map(type, (*tensor.shape, *tensor.strides, tensor.offset))
