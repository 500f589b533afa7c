"""Gathers that pick single numbers, as relative position biases and unfolded windows do. Every index is checked."""

from collections.abc import Mapping, Sequence

from graphweld.kernels.arguments import Arguments, Integer
from graphweld.kernels.blocks import Block, Walker, read_table
from graphweld.kernels.kernel import Declined, Kernel, NotApplicable, Planner, input_at, required
from graphweld.kernels.language import I64, Code
from graphweld.kernels.movement.copy import ELEMENTS
from graphweld.kernels.movement.gather import INDEX_TYPES
from graphweld.kernels.nodes import Node, Value
from graphweld.kernels.store import Store
from graphweld.kernels.tensors import Tensor, merge_axes
from graphweld.operators.axes import normalize_axis


class _IndexedAxis(Arguments):
    size: Integer
    stride: Integer


def pick_elements(code: Code, index_type: str, itemsize: int) -> None:
    block, element = Block.parameters(code), ELEMENTS[itemsize]
    (data, indices, output), axis = read_table(code, block, 3, _IndexedAxis)
    for row in code.range(block.first_row, block.first_row + block.rows):
        for column in code.range(block.first_column, block.first_column + block.columns):
            index = indices.at(row, column).of(INDEX_TYPES[index_type])[0].to(I64)
            with code.when((index < -axis.size) | (index >= axis.size)):
                code.leave(1)
            source = data.at(row, column) + (index < 0).select(index + axis.size, index) * axis.stride
            output.at(row, column).of(element)[0] = source.of(element)[0]


class GatherElements(Kernel):
    name = "gather elements"

    def __init__(self, node: Node, store: Store) -> None:
        self._data, self._indices = required(input_at(node, 0)), required(input_at(node, 1))
        self._output, self._axis = required(node.outputs[0]), node.op.attributes.get("axis", 0)
        dtype, index_type = self._data.dtype, str(self._indices.dtype)
        if dtype is None or dtype.hasobject or dtype.itemsize not in ELEMENTS or index_type not in INDEX_TYPES:
            raise Declined(f"the data is {dtype} and the indices are {index_type}")
        self._walker = Walker(store, store.routine(pick_elements, index_type, dtype.itemsize))

    def plan(self, planner: Planner) -> Mapping[Value, Tensor]:
        data, indices = planner.tensor(self._data), planner.tensor(self._indices)
        axis = normalize_axis(self._axis, len(data.shape))
        sizes = enumerate(zip(indices.shape, data.shape, strict=True))
        if not data.size or not indices.size or any(wanted > size for at, (wanted, size) in sizes if at != axis):
            raise ValueError("the indices do not fit the data")
        return self._pick(planner, data, axis, indices, range(len(indices.shape)))

    def _pick(
        self, planner: Planner, data: Tensor, axis: int, indices: Tensor, order: Sequence[int]
    ) -> Mapping[Value, Tensor]:
        """`indices` has the shape of the output, in which any number of axes stand for `axis`."""
        output = planner.allocate(indices.shape, data.dtype, order)
        still = [0] * (len(indices.shape) - len(data.shape) + 1)
        origins = data.view(indices.shape, (*data.strides[:axis], *still, *data.strides[axis + 1 :]))
        tensors = [tensor.transposed(order) for tensor in (origins, indices, output)]
        axes = merge_axes(tensors[0].shape, [tensor.strides for tensor in tensors])
        indexed = _IndexedAxis(size=data.shape[axis], stride=data.strides[axis])
        call = self._walker.call(tensors, axes, scalars=indexed.words(), cycles_per_element=3)
        call.failure = f"an index in {self._indices.name!r} is out of range for an axis of size {data.shape[axis]}"
        planner.call(call)
        return {self._output: output}


class GatherNumbers(GatherElements):
    """A Gather whose rows are single numbers, for which the kernel that copies rows is several times slower."""

    name = "gather numbers"

    def __init__(self, node: Node, store: Store) -> None:
        data, indices = required(input_at(node, 0)), required(input_at(node, 1))
        shape, axis = data.shape or (), node.op.attributes.get("axis", 0)
        is_view = indices.constant is not None and not indices.constant.ndim
        if is_view or len(shape) < 2 or axis in (0, -len(shape)) or set(shape[axis:][1:]) - {1}:
            raise NotApplicable("it picks whole rows, not single numbers")
        super().__init__(node, store)

    def plan(self, planner: Planner) -> Mapping[Value, Tensor]:
        data, indices = planner.tensor(self._data), planner.tensor(self._indices)
        axis, added = normalize_axis(self._axis, len(data.shape)), len(indices.shape)
        if not data.size or not indices.size:
            raise ValueError("an input is empty")
        before, after = data.shape[:axis], data.shape[axis + 1 :]
        spread = indices.view((*before, *indices.shape, *after), (*[0] * axis, *indices.strides, *[0] * len(after)))
        # The output lies as the data does, so that both are walked in order.
        places = [[at] for at in range(axis)] + [list(range(axis, axis + added))]
        places += [[axis + added + at] for at in range(len(after))]
        return self._pick(planner, data, axis, spread, [at for old in data.memory_order() for at in places[old]])
