"""Gather, which is how embeddings are looked up. Every index is checked."""

import math
from collections.abc import Mapping

import numpy as np

from graphweld.kernels.arguments import Arguments, Input, Integer, Output, Shared
from graphweld.kernels.kernel import Declined, Kernel, Planner, input_at, required
from graphweld.kernels.language import I8, I32, I64, Code
from graphweld.kernels.nodes import Node, Value
from graphweld.kernels.store import Store
from graphweld.kernels.tensors import Tensor, merge_axes

INDEX_TYPES = {"int32": I32, "int64": I64}
# Rows of a large table are far apart, so the one this many indices on is fetched early.
_LOOKAHEAD = 4


class _Lookup(Arguments):
    table: Input
    outer_stride: Integer
    row_stride: Integer
    rows: Integer
    length: Integer
    indices: Input
    index_count: Integer
    out: Output
    lookups: Shared


def gather_rows(code: Code, index_type: str, unit: int) -> None:
    job, _, _ = code.task(_Lookup)
    element, lanes = I32 if unit == 4 else I8, code.lanes * 4 // unit
    indices = job.indices.of(INDEX_TYPES[index_type])
    outer, position = map(code.variable, divmod(job.lookups.first, job.index_count))
    for number in code.range(*job.lookups):
        index, table = indices[position].to(I64), (job.table + outer * job.outer_stride).of(element)
        with code.when((index < -job.rows) | (index >= job.rows)):
            code.leave(1)
        source = table.plus_bytes((index < 0).select(index + job.rows, index) * job.row_stride)
        ahead = table.plus_bytes(indices[(position + _LOOKAHEAD).at_most(job.index_count - 1)].to(I64) * job.row_stride)
        target = job.out.of(element) + number * job.length
        for at, mask in code.vectors(job.length, lanes):
            (ahead + at).prefetch()
            (target + at).store((source + at).load(lanes, mask), mask)
        wraps = (position + 1).equals(job.index_count)
        outer.set(outer + wraps.to(I64))
        position.set(wraps.select(0, position + 1))


class Gather(Kernel):
    name = "gather"

    def __init__(self, node: Node, store: Store) -> None:
        self._data, self._indices = required(input_at(node, 0)), required(input_at(node, 1))
        self._output, self._axis = required(node.outputs[0]), node.op.attributes.get("axis", 0)
        dtype, index_type = self._data.dtype, str(self._indices.dtype)
        if dtype is None or dtype.hasobject or dtype.itemsize > 8 or index_type not in INDEX_TYPES:
            raise Declined(f"the table is {dtype} and the indices are {index_type}")
        self._unit = 1 if dtype.itemsize % 4 else 4
        self._routine = store.routine(gather_rows, index_type, self._unit)
        self._table, constant = None, self._data.constant
        if constant is not None and not constant.flags.c_contiguous:
            self._table = Tensor.of_constant(np.ascontiguousarray(constant))

    def plan(self, planner: Planner) -> Mapping[Value, Tensor]:
        data, indices = self._table or planner.tensor(self._data), planner.tensor(self._indices)
        if not -len(data.shape) <= self._axis < len(data.shape) or not data.size or not indices.size:
            raise ValueError("the axis is out of range, or an input is empty")
        axis = self._axis % len(data.shape)
        before, rows, after = data.shape[:axis], data.shape[axis], data.shape[axis + 1 :]
        if not indices.shape and self._indices.constant is not None and -rows <= int(self._indices.constant) < rows:
            strides = (*data.strides[:axis], *data.strides[axis + 1 :])
            if self._data.constant is None:
                shift = int(self._indices.constant) % rows * data.strides[axis]
                return {self._output: data.view((*before, *after), strides, shift)}
        is_dense = data.view(after, data.strides[axis + 1 :]).is_contiguous()
        if not is_dense or len(merge_axes(before, [data.strides[:axis]])) > 1:
            data = planner.arranged(data)
        outer = merge_axes(before, [data.strides[:axis]])
        output = planner.allocate((*before, *indices.shape, *after), data.dtype)
        row_bytes, total = math.prod(after) * data.dtype.itemsize, math.prod(before) * indices.size
        job = _Lookup(
            table=data,
            outer_stride=outer[0][1][0] if outer else 0,
            row_stride=data.strides[axis],
            rows=rows,
            length=row_bytes // self._unit,
            indices=planner.arranged(indices),
            index_count=indices.size,
            out=output,
            lookups=total,
        )
        failure = f"an index in {self._indices.name!r} is out of range for an axis of size {rows}"
        planner.call(
            job.call(self._routine, cycles=total * (20 + row_bytes / 8), threads=planner.threads, failure=failure)
        )
        return {self._output: output}
