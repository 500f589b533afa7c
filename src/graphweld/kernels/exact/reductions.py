"""ArgMax and ArgMin, running totals, and reductions of integers."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping

import numpy as np

from graphweld.kernels.arguments import Arguments
from graphweld.kernels.blocks import Block, Operand, Walker, read_table
from graphweld.kernels.exact.numbers import larger, less, load, number_type, smaller, store
from graphweld.kernels.kernel import Declined, Kernel, NotApplicable, Planner, input_at, required
from graphweld.kernels.language import Code, Term
from graphweld.kernels.nodes import Node, Value
from graphweld.kernels.store import Store
from graphweld.kernels.tensors import Tensor, merge_axes
from graphweld.operators.axes import integers, normalize_axes, normalize_axis

_COMBINATIONS: dict[str, Callable[[Term, Term, np.dtype], Term]] = {
    "ReduceMax": larger,
    "ReduceMin": smaller,
    "ReduceProd": lambda a, b, dtype: a * b,
    "ReduceSum": lambda a, b, dtype: a + b,
}
EXACT_REDUCTIONS = tuple(_COMBINATIONS)
# A cache line of float32 each.
_ADJACENT_ROWS = _STRETCH = 16


def _rows(code: Code, block: Block, data: Operand, result: Operand, *sizes: int) -> Iterator[tuple[Term, int]]:
    """Rows with a number of lanes: whole vectors of them if they lie side by side, and then single ones, with 0."""
    are_adjacent = data.row_stride.equals(sizes[0]) & result.row_stride.equals(sizes[-1])
    rest = block.first_row + are_adjacent.select(block.rows & -_ADJACENT_ROWS, 0)
    yield from ((row, _ADJACENT_ROWS) for row in code.range(block.first_row, rest, _ADJACENT_ROWS))
    yield from ((row, 0) for row in code.range(rest, block.first_row + block.rows))


def reduce_rows(code: Code, name: str, type_name: str) -> None:
    block, dtype = Block.parameters(code), np.dtype(type_name)
    (data, result), _ = read_table(code, block, 2, Arguments)

    def combine(a: Term, b: Term) -> Term:
        return _COMBINATIONS[name](a, b, dtype)

    whole = data.column_stride.equals(dtype.itemsize).select(block.columns & -code.lanes, 0)
    for row, lanes in _rows(code, block, data, result, dtype.itemsize):
        total = code.variable(load(data.at(row), dtype, lanes))
        if not lanes:
            with code.when(whole > 0):
                totals = code.variable(load(data.at(row), dtype, code.lanes))
                for column in code.range(code.lanes, whole, code.lanes):
                    totals.set(combine(totals.get(), load(data.at(row, column), dtype, code.lanes)))
                total.set(totals.get().fold(combine).lane(0))
        for column in code.range(1 if lanes else whole.at_least(1), block.columns):
            total.set(combine(total.get(), load(data.at(row, column), dtype, lanes)))
        store(result.at(row), total.get())


def find_extremes(code: Code, is_largest: bool, takes_last: bool, type_name: str) -> None:
    """A NaN beats every number, as in NumPy."""
    block, dtype = Block.parameters(code), np.dtype(type_name)
    (data, result), _ = read_table(code, block, 2, Arguments)

    def beats(a: Term, b: Term) -> Term:
        return (less(b, a, dtype) if is_largest else less(a, b, dtype)) | (a.differs(a) & b.equals(b))

    def replaces(new: Term, best: Term) -> Term:
        return ~beats(best, new) if takes_last else beats(new, best)

    is_dense = data.column_stride.equals(dtype.itemsize)
    for row, lanes in _rows(code, block, data, result, dtype.itemsize, 8):
        best = code.variable(load(data.at(row), dtype, lanes))
        place = code.variable(code.integer(0).splat(lanes) if lanes else 0)
        for start in code.range(1, block.columns, _STRETCH):
            end = code.variable((start + _STRETCH).at_most(block.columns))
            if not lanes:  # in a long row, few stretches have a new best
                with code.when(is_dense & (start + _STRETCH <= block.columns)):
                    stretch = load(data.at(row, start), dtype, _STRETCH)
                    end.set(replaces(stretch, best.get().splat(_STRETCH)).any().select(end.get(), start))
            for column in code.range(start, end.get()):
                number = load(data.at(row, column), dtype, lanes)
                is_better = replaces(number, best.get())
                best.set(is_better.select(number, best.get()))
                place.set(is_better.select(column, place.get()))
        store(result.at(row), place.get())


def cumulate_rows(code: Code, is_exclusive: bool, type_name: str) -> None:
    block, dtype = Block.parameters(code), np.dtype(type_name)
    (data, result), _ = read_table(code, block, 2, Arguments)
    for row, lanes in _rows(code, block, data, result, dtype.itemsize):
        total = code.variable(load(data.at(row), dtype, lanes))
        store(result.at(row), total.like(0) if is_exclusive else total.get())
        for column in code.range(1, block.columns):
            before = total.get()
            total.set(before + load(data.at(row, column), dtype, lanes))
            store(result.at(row, column), before if is_exclusive else total.get())


class _AlongRows(Kernel):
    _walker: Walker

    def __init__(self, node: Node, store: Store) -> None:
        self.node, self._data, self._output = node, required(input_at(node, 0)), required(node.outputs[0])
        self._dtype = number_type(self._data)

    def _walk(self, planner: Planner, data: Tensor, output: Tensor, axes: Collection[int], step: int) -> None:
        """A row runs over `axes` of the data, and in steps of `step` bytes over the output."""
        order = sorted(data.memory_order(), key=axes.__contains__)
        kept, inner = order[: len(order) - len(axes)], order[len(order) - len(axes) :]
        row = data.transposed(inner).reshaped([math.prod(data.shape[axis] for axis in axes)])
        if row is None:
            return self._walk(planner, planner.arranged(data, order), output, axes, step)
        rows = merge_axes(data.transposed(kept).shape, [tensor.transposed(kept).strides for tensor in (data, output)])
        columns = row.size, (row.strides[0], step)
        grain = _ADJACENT_ROWS if rows and rows[-1][1][0] == data.dtype.itemsize else 1
        planner.call(
            self._walker.call([data, output], [*rows, columns], cycles_per_element=2, whole_rows=True, row_grain=grain)
        )

    def _reduce(self, planner: Planner, axes: Collection[int], dtype: np.dtype) -> Mapping[Value, Tensor]:
        data = planner.tensor(self._data)
        shape = tuple(1 if axis in axes else size for axis, size in enumerate(data.shape))
        output = planner.allocate(shape, dtype, data.memory_order())
        self._walk(planner, data, output, axes, 0)
        if not self.node.op.attributes.get("keepdims", 1):
            output = output.transposed([axis for axis in range(len(shape)) if axis not in axes])
        return {self._output: output}


class ExactReduction(_AlongRows):
    name = "exact reduction"

    def __init__(self, node: Node, store: Store) -> None:
        super().__init__(node, store)
        if self._dtype.kind not in ("biu" if node.op.type in ("ReduceMax", "ReduceMin") else "iu"):
            raise NotApplicable(f"no kernel runs it on {self._dtype}")
        self._walker = Walker(store, store.routine(reduce_rows, node.op.type, self._dtype.name))

    def plan(self, planner: Planner) -> Mapping[Value, Tensor]:
        given, rank = input_at(self.node, 1), len(planner.tensor(self._data).shape)
        axes = [] if given is None else integers(planner.known(given))
        takes_all = not axes and not self.node.op.attributes.get("noop_with_empty_axes", 0)
        return self._reduce(planner, set(range(rank) if takes_all else normalize_axes(axes, rank)), self._dtype)


class ArgExtreme(_AlongRows):
    name = "arg extreme"

    def __init__(self, node: Node, store: Store) -> None:
        super().__init__(node, store)
        choices = node.op.type == "ArgMax", bool(node.op.attributes.get("select_last_index"))
        self._walker = Walker(store, store.routine(find_extremes, *choices, self._dtype.name))

    def plan(self, planner: Planner) -> Mapping[Value, Tensor]:
        axis = normalize_axis(self.node.op.attributes.get("axis", 0), len(planner.tensor(self._data).shape))
        return self._reduce(planner, [axis], np.dtype(np.int64))


class CumulativeSum(_AlongRows):
    name = "cumulative sum"

    def __init__(self, node: Node, store: Store) -> None:
        super().__init__(node, store)
        axis = required(input_at(node, 1)).constant
        if axis is None or self._dtype.kind == "b":
            raise Declined("its axis is not a constant" if axis is None else "its input is bool")
        self._axis, is_exclusive = axis.item(), bool(node.op.attributes.get("exclusive"))
        self._walker = Walker(store, store.routine(cumulate_rows, is_exclusive, self._dtype.name))

    def plan(self, planner: Planner) -> Mapping[Value, Tensor]:
        data = planner.tensor(self._data)
        axis = normalize_axis(self._axis, len(data.shape))
        target = output = planner.allocate(data.shape, self._dtype, data.memory_order())
        if self.node.op.attributes.get("reverse"):
            data, target = _reversed(data, axis), _reversed(output, axis)
        self._walk(planner, data, target, [axis], target.strides[axis])
        return {self._output: output}


def _reversed(tensor: Tensor, axis: int) -> Tensor:
    strides = [-stride if at == axis else stride for at, stride in enumerate(tensor.strides)]
    return tensor.view(tensor.shape, strides, (tensor.shape[axis] - 1) * tensor.strides[axis])
