"""Resize and Upsample, along any axes. The result keeps the layout of the input."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from graphweld.kernels.arguments import Arguments, Input, Integer
from graphweld.kernels.blocks import Block, Walker, read_table
from graphweld.kernels.formulas.builder import EIGHT_BITS
from graphweld.kernels.kernel import Declined, Kernel, Planner, input_at, require_float32, required
from graphweld.kernels.language import F32, I8, Code
from graphweld.kernels.nodes import Node, Value
from graphweld.kernels.spatial.sampling import AXES, MAXIMUM, WEIGHTED, Sampler, Spans, with_dense_channels
from graphweld.kernels.store import Store
from graphweld.kernels.tensors import Tensor, merge_axes
from graphweld.operators.resize import AxisSamples, Resizer

# This many rows share the reading of each index and weight.
_ROWS = 4


class _Samples(Arguments):
    indices: Input[np.int64]
    weights: Input[np.float32]
    taps: Integer


def resample_rows(code: Code, dtype: str, is_weighted: bool) -> None:
    block, element = Block.parameters(code), F32 if dtype == "float32" else I8
    operands, job = read_table(code, block, 2, _Samples)
    indices, weights, taps = job.indices, job.weights, job.taps
    for top in code.range(0, block.rows, _ROWS):
        places = [block.first_row + (top + index).at_most(block.rows - 1) for index in range(_ROWS)]
        sources, targets = ([operand.at(row).of(element) for row in places] for operand in operands)
        for column in code.range(block.first_column, block.first_column + block.columns):
            if is_weighted:
                values: list[Any] = [code.variable(code.vector(0.0).lane(0)) for _ in sources]
                for tap in code.range(column * taps, (column + 1) * taps):
                    for total, source in zip(values, sources, strict=True):
                        total.set(source[indices[tap]].times_plus(weights[tap], total))
            else:
                values = [source[indices[column]] for source in sources]
            for target, value in zip(targets, values, strict=True):
                target[column] = value


class Resize(Kernel):
    """Vectors lie along the dense axis. If that one changes too, it has its own pass, while the tensor is small."""

    name = "resize"

    def __init__(self, node: Node, store: Store) -> None:
        self._data, self._output, self._controls = (
            required(input_at(node, 0)),
            required(node.outputs[0]),
            node.inputs[1:],
        )
        if node.op.attributes.get("coordinate_transformation_mode") == "tf_crop_and_resize":
            raise Declined(f"{node.name} crops")
        self._resizer, is_weighted = Resizer(node.op), node.op.attributes.get("mode", "nearest") != "nearest"
        dtype = self._data.dtype
        if is_weighted or dtype is None or dtype not in EIGHT_BITS:
            require_float32(self._data)
        assert dtype is not None
        # The largest of one value is that value.
        self._sampler = Sampler(store, WEIGHTED if is_weighted else MAXIMUM, dtype)
        self._walker = Walker(store, store.routine(resample_rows, dtype.name, is_weighted))

    def plan(self, planner: Planner) -> Mapping[Value, Tensor]:
        data, controls = planner.tensor(self._data), [value and planner.known(value) for value in self._controls]
        changes = {samples.axis: samples for samples in self._resizer.samples(data.shape, *controls)}
        if not changes:
            return {self._output: data}
        if not all(len(samples.indices) for samples in changes.values()):
            raise Declined("the result is empty")
        order = sorted(data.memory_order(), key=lambda axis: data.shape[axis] > 1)
        data, dense = with_dense_channels(planner, data, order), changes.pop(order[-1], None)
        goes_first = sum(len(samples.indices) - data.shape[axis] for axis, samples in changes.items()) >= 0
        if dense is not None and goes_first:
            data = self._along_dense_axis(planner, data, dense, order)
        if changes:
            data = self._along_others(planner, data, changes, order)
        if dense is not None and not goes_first:
            data = self._along_dense_axis(planner, data, dense, order)
        return {self._output: data}

    def _along_dense_axis(self, planner: Planner, data: Tensor, samples: AxisSamples, order: list[int]) -> Tensor:
        output, taps = _allocate(planner, data, {samples.axis: samples}, order), samples.indices.shape[1]
        source, target = data.transposed(order[:-1]), output.transposed(order[:-1])
        rows = merge_axes(source.shape, [source.strides, target.strides])
        weights = None if samples.weights is None else planner.constant(samples.weights.astype(np.float32, order="C"))
        indices = planner.constant(samples.indices.astype(np.int64, order="C"))
        scalars = _Samples(indices=indices, weights=weights, taps=taps).words()
        axes = [*rows, (len(samples.indices), (0, 0))]
        planner.call(self._walker.call([data, output], axes, scalars=scalars, cycles_per_element=taps, row_grain=_ROWS))
        return output

    def _along_others(
        self, planner: Planner, data: Tensor, changes: dict[int, AxisSamples], order: list[int]
    ) -> Tensor:
        outer = [axis for axis in order[:-1] if axis in changes or data.shape[axis] > 1]
        images = data.view((1,), (0,)) if outer[0] in changes else data.transposed([outer.pop(0)])
        if len(outer) > AXES:
            raise Declined("the input has too many axes")
        spans = [_spans(changes.get(axis), data.shape[axis], data.strides[axis]) for axis in outer]
        output = _allocate(planner, data, changes, order)
        self._sampler.plan(planner, images, spans, output, data.shape[order[-1]])
        return output


def _allocate(planner: Planner, data: Tensor, changes: Mapping[int, AxisSamples], order: list[int]) -> Tensor:
    shape = tuple(len(changes[axis].indices) if axis in changes else size for axis, size in enumerate(data.shape))
    return planner.allocate(shape, data.dtype, order)


def _spans(samples: AxisSamples | None, size: int, stride: int) -> Spans:
    if samples is None:
        return Spans.unchanged(size, stride)
    first, weights = samples.indices[:, :1], None
    if samples.weights is not None:  # taps beyond an edge repeat the edge, and so are joined with it
        weights = np.zeros_like(samples.weights)
        np.add.at(weights, (np.arange(len(first))[:, None], samples.indices - first), samples.weights)
    return Spans(first[:, 0] * stride, samples.indices[:, -1] - first[:, 0] + 1, stride, weights=weights)
