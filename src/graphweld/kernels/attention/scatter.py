"""TensorScatter, which writes into a stream's cache where it lies."""

import math
from collections.abc import Mapping

import numpy as np

from graphweld.kernels.arguments import Arguments, Function, Input, Integer, Shared, Table
from graphweld.kernels.attention.job import row_of
from graphweld.kernels.attention.whole import words_of
from graphweld.kernels.kernel import Declined, Kernel, Planner, input_at, required
from graphweld.kernels.language import Code, Pointer, Term
from graphweld.kernels.movement.copy import ELEMENTS, convert_matrix, copy_matrix
from graphweld.kernels.nodes import Node, Value
from graphweld.kernels.store import Store
from graphweld.kernels.tensors import Shape, Tensor
from graphweld.operators.axes import normalize_axis


class _Job(Arguments):
    # Each is an address, the strides of its sequences, heads and slots, and the size of an element.
    past: Table
    update: Table
    present: Table
    copy_past: Function
    copy_update: Function
    starts: Input[np.int64]
    is_circular: Integer
    heads: Integer
    slots: Integer
    added: Integer
    size: Integer
    items: Shared  # the heads of all sequences


def scatter_slots(code: Code) -> None:
    job, _, _ = code.task(_Job)
    for item in code.range(*job.items):
        sequence, head = divmod(item, job.heads)

        def copy(routine: Term, source: Pointer, first: Term | int, place: Term | int, count: Term) -> None:
            start, target = row_of(source, sequence, head, first), row_of(job.present, sequence, head, place)  # noqa: B023
            code.call(routine, start, source[3], source[4], target, job.present[3], job.present[4], count, job.size)

        start = code.variable(0)
        with code.when(job.starts.is_given):
            start.set(job.starts[sequence])
        with code.when((start < 0) | (job.is_circular.equals(0) & (start > job.slots - job.added))):
            code.leave(1)
        with code.when(job.copy_past.differs(0)):
            copy(job.copy_past, job.past, 0, 0, job.slots)
        place = start % job.slots
        before_end = job.added.at_most(job.slots - place)
        copy(job.copy_update, job.update, 0, place, before_end)
        copy(job.copy_update, job.update, before_end, 0, job.added - before_end)


class TensorScatter(Kernel):
    name = "tensor scatter"
    takes_half_caches = True

    def __init__(self, node: Node, store: Store) -> None:
        self._node, self._store, self._cache = node, store, required(input_at(node, 0))
        dtype, self._mode = self._cache.dtype, node.op.attributes.get("mode", "linear")
        if dtype is None or dtype.kind not in "biuf" or dtype.itemsize not in ELEMENTS:
            raise Declined(f"{self._cache.name} is {dtype or 'of unknown type'}")
        if self._mode not in ("linear", "circular") or required(input_at(node, 1)).dtype != dtype:
            raise Declined("the mode or the type of the update is wrong")
        self._dtype, self._scatter = dtype, store.routine(scatter_slots)
        store.routine(copy_matrix, dtype.itemsize)

    def plan(self, planner: Planner) -> Mapping[Value, Tensor]:
        past, update = planner.tensor(self._cache), planner.tensor(required(self._node.inputs[1]))
        axis, starts = (
            normalize_axis(self._node.op.attributes.get("axis", -2), len(past.shape)),
            input_at(self._node, 2),
        )
        shape = past.shape
        if not axis or len(update.shape) != len(shape) or update.shape[axis] > shape[axis]:
            raise ValueError("the update does not fit the cache")
        if (*update.shape[:axis], shape[axis], *update.shape[axis + 1 :]) != shape:
            raise ValueError("the update does not fit the cache")
        extended = planner.extend(self._cache, shape)
        present = extended or planner.allocate(shape, self._dtype)
        heads, size = math.prod(shape[1:axis]), math.prod(shape[axis + 1 :])

        def words(tensor: Tensor) -> list:
            flat: Shape = shape[0], heads, tensor.shape[axis], size
            view = tensor.reshaped(flat)
            if view is None or not view.has_dense_rows():
                view = planner.arranged(tensor).reshaped(flat)
            return [*words_of(view), tensor.dtype.itemsize]

        job = _Job(
            past=words(past),
            update=words(update),
            present=words(present),
            copy_past=0 if extended else self._copier(past, present),
            copy_update=self._copier(update, present),
            starts=planner.dense(starts, shape[:1]) if starts else None,
            is_circular=self._mode == "circular",
            heads=heads,
            slots=shape[axis],
            added=update.shape[axis],
            size=size,
            items=shape[0] * heads,
        )
        cycles, failure = 100 + (update if extended else past).size / 2, "write_indices lead outside the cache"
        planner.call(job.call(self._scatter, cycles=cycles, threads=planner.threads, failure=failure, writes=[present]))
        return {required(self._node.outputs[0]): present}

    def _copier(self, source: Tensor, target: Tensor) -> int:
        size = target.dtype.itemsize
        if source.dtype == target.dtype:
            return self._store.routine(copy_matrix, size)
        return self._store.routine(convert_matrix, size == 4)
