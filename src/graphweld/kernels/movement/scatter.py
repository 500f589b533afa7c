"""ScatterElements of float32, which is the gradient of an embedding and of a max pool. Every index is checked."""

import math
from collections.abc import Mapping

import numpy as np

from graphweld.kernels.arguments import Arguments, Floats, Input, Integer, Output, Shared
from graphweld.kernels.kernel import Declined, Kernel, Planner, input_at, require_float32, required
from graphweld.kernels.language import I64, Code
from graphweld.kernels.movement.gather import INDEX_TYPES
from graphweld.kernels.nodes import Node, Value
from graphweld.kernels.store import Store
from graphweld.kernels.tensors import Tensor
from graphweld.operators.axes import normalize_axis


class _Scattering(Arguments):
    """The indices and updates are [planes, rows, columns]. Strides and offsets count elements."""

    indices: Input
    index_plane: Integer
    index_row: Integer
    index_column: Integer
    updates: Floats
    output: Output[np.float32]
    plane_offsets: Input[np.int64]
    column_offsets: Input[np.int64]
    size: Integer  # of the output's axis
    stride: Integer
    rows: Integer
    columns: Integer
    planes: Shared  # only updates of one plane can meet


def scatter_elements(code: Code, index_type: str, adds: bool) -> None:
    job, _, _ = code.task(_Scattering)
    indices = job.indices.of(INDEX_TYPES[index_type])
    for plane in code.range(*job.planes):
        for row in code.range(job.rows):
            for column in code.range(job.columns):
                index = indices[plane * job.index_plane + row * job.index_row + column * job.index_column].to(I64)
                with code.when((index < -job.size) | (index >= job.size)):
                    code.leave(1)
                place = (index < 0).select(index + job.size, index) * job.stride
                target = job.output + (job.plane_offsets[plane] + place + job.column_offsets[column])
                update = job.updates[(plane * job.rows + row) * job.columns + column]
                target[0] = target[0] + update if adds else update


class ScatterElements(Kernel):
    name = "scatter elements"

    def __init__(self, node: Node, store: Store) -> None:
        self._data, self._indices, self._updates = (required(input_at(node, position)) for position in range(3))
        self._output, self._axis = required(node.outputs[0]), node.op.attributes.get("axis", 0)
        require_float32(self._data, self._updates)
        reduction, index_type = node.op.attributes.get("reduction", "none"), str(self._indices.dtype)
        if reduction not in ("none", "add") or index_type not in INDEX_TYPES:
            raise Declined(f"the reduction is {reduction} and the indices are {index_type}")
        self._routine = store.routine(scatter_elements, index_type, reduction == "add")

    def plan(self, planner: Planner) -> Mapping[Value, Tensor]:
        data, indices = planner.tensor(self._data).pinned(), planner.tensor(self._indices).pinned()
        updates, shape, axis = planner.dense(self._updates), indices.shape, normalize_axis(self._axis, len(data.shape))
        sizes = enumerate(zip(shape, data.shape, strict=True))
        if updates.shape != shape or any(wanted > size for at, (wanted, size) in sizes if at != axis):
            raise ValueError("the indices do not fit the data or the updates")
        planes, rows, columns = flat = math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])
        walked = indices.reshaped(flat) or planner.arranged(indices).reshaped(flat)
        assert walked is not None
        output = planner.allocate(data.shape, data.dtype)
        planner.copy(data, output)
        strides = np.array(output.strides, np.int64) // data.dtype.itemsize

        def offsets(axes: slice, count: int) -> Tensor:
            return planner.constant(strides[axes] @ np.indices(shape[axes]).reshape(len(shape[axes]), count))

        index_plane, index_row, index_column = (stride // indices.dtype.itemsize for stride in walked.strides)
        job = _Scattering(
            indices=walked,
            index_plane=index_plane,
            index_row=index_row,
            index_column=index_column,
            updates=updates,
            output=output,
            plane_offsets=offsets(slice(axis), planes),
            column_offsets=offsets(slice(axis + 1, None), columns),
            size=data.shape[axis],
            stride=int(strides[axis]),
            rows=rows,
            columns=columns,
            planes=planes,
        )
        failure = f"an index in {self._indices.name!r} is out of range for an axis of size {data.shape[axis]}"
        planner.call(job.call(self._routine, cycles=4 * updates.size, threads=planner.threads, failure=failure))
        return {self._output: output}
