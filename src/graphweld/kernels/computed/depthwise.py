"""Depthwise and narrow-group convolutions with run-time weights, and the gradient of depthwise weights."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from graphweld.kernels.arguments import Arguments, Input, Integer, Output
from graphweld.kernels.computed.correlation import offsets_in, read_correlation, window_of
from graphweld.kernels.formulas.builder import FLOAT
from graphweld.kernels.formulas.expression import Expression
from graphweld.kernels.kernel import Kernel, NotApplicable, Planner, Word, task_count
from graphweld.kernels.language import F32, Code
from graphweld.kernels.memory import divide_up, round_up
from graphweld.kernels.nodes import Node, Value
from graphweld.kernels.products.tiles import WORD
from graphweld.kernels.spatial.depthwise import Filter
from graphweld.kernels.spatial.sampling import with_dense_channels
from graphweld.kernels.store import Store
from graphweld.kernels.tensors import Tensor, channels_last
from graphweld.operators.windows import Window

# So many results are summed in registers at once.
_TOGETHER = 9


class ComputedFilter:
    """Each run brings the weights, of this `shape`, into the order that `Filter` reads."""

    def __init__(self, store: Store, shape: Sequence[int], attributes: Mapping[str, Any], epilogue: Expression) -> None:
        self._lanes, self._filter = store.machine.lanes, Filter(store, shape, attributes, epilogue)

    def plan(
        self,
        planner: Planner,
        data: Tensor,
        window: Window,
        weights: Tensor,
        table: Sequence[Word],
        output: Tensor,
        is_transposed: bool = False,
    ) -> None:
        """With `is_transposed`, the filters and the channels of each group have changed places in `weights`."""
        packed = self._pack(planner, planner.arranged(weights), is_transposed)
        data = with_dense_channels(planner, data, channels_last(len(data.shape)))
        self._filter.plan(planner, data, self._filter.record(data, packed, window, table), output)

    def _pack(self, planner: Planner, weights: Tensor, is_transposed: bool) -> Tensor:
        """On a turn, lane `i` needs channel `i ^ turn`. With an axis for each bit of `i`, that is a strided view."""
        (channels, group), lanes, taps = weights.shape[:2], self._lanes, self._filter.stencil.taps
        pitch, runs = weights.size // channels * WORD, weights.size // (channels * group * taps)
        to_filter, to_channel = (pitch // group, pitch) if is_transposed else (pitch, pitch // group)
        packed = planner.allocate((divide_up(channels, lanes), runs, group, taps, lanes), FLOAT)
        to_block, to_run, to_turn, to_tap, _ = packed.strides
        bits = [1 << power for power in reversed(range(group.bit_length() - 1))]
        # The last vector overlaps the one before it.
        width, whole = min(channels, lanes), packed.shape[0] - 1
        parts = [(0, whole, 0)] * bool(whole) + [(whole, 1, channels - width)]
        for (block, count, first), turn in itertools.product(parts, range(group)):
            shape = count, runs, taps, width // group, *[2] * len(bits)
            steps = (bit * (to_filter - to_channel if turn & bit else to_filter + to_channel) for bit in bits)
            reads = lanes * pitch, taps * WORD, WORD, group * pitch, *steps
            writes = to_block, to_run, to_tap, group * WORD, *(bit * WORD for bit in bits)
            source = weights.view(shape, reads, first * pitch + turn * to_channel)
            planner.copy(source, packed.view(shape, writes, block * to_block + turn * to_turn))
        return packed


class _Correlating(Arguments):
    """A line is a row of the window. Offsets and steps are in bytes."""

    data: Input
    data_lines: Input[np.int64]
    data_step: Integer
    result_offsets: Input[np.int64]
    filters: Input
    filter_lines: Input[np.int64]
    filter_step: Integer
    output: Output[np.float32]  # [results, vectors, lanes]
    lines: Integer
    length: Integer
    results: Integer
    channels: Integer
    vectors: Integer
    tasks: Integer


def correlate_channels(code: Code) -> None:
    job, task, _ = code.task(_Correlating)
    low, high = (number * job.vectors // job.tasks * code.lanes for number in (task, task + 1))
    for line in code.range(job.lines):
        for offset, mask in code.vectors(high.at_most(job.channels) - low):
            data = (job.data + job.data_lines[line]).of(F32) + (low + offset)
            filters = (job.filters + job.filter_lines[line]).of(F32) + (low + offset)
            for first in code.range(0, job.results, _TOGETHER):
                sources = [data.plus_bytes(job.result_offsets[first + index]) for index in range(_TOGETHER)]
                sums = [code.variable(code.vector(0.0)) for _ in sources]
                for term in code.range(job.length):
                    weight = filters.plus_bytes(term * job.filter_step).load(code.lanes, mask)
                    for source, total in zip(sources, sums, strict=True):
                        value = source.plus_bytes(term * job.data_step).load(code.lanes, mask)
                        total.set(value.times_plus(weight, total))
                for index, total in enumerate(sums):
                    place = job.output + ((first + index) * job.vectors * code.lanes + low + offset)
                    place.store(line.equals(0).select(total.get(), place.load(code.lanes) + total))


class DepthwiseCorrelation(Kernel):
    """Like `Correlation`, for one image whose channels each have a filter. Vectors run along the channels."""

    name = "depthwise correlation f32"

    def __init__(self, node: Node, store: Store) -> None:
        self._data, self._filters, self._output = read_correlation(node)
        self._attributes, self._groups = node.op.attributes, node.op.attributes.get("group", 1)
        leading = [(value.shape or ())[:2] for value in (self._data, self._filters)]
        if self._groups < 2 or leading != [(1, self._groups), (self._groups, 1)]:
            raise NotApplicable("it is not depthwise, or has several images")
        self._lanes, self._routine = store.machine.lanes, store.routine(correlate_channels)

    def plan(self, planner: Planner) -> Mapping[Value, Tensor]:
        data, filters = planner.tensor(self._data).pinned(), planner.tensor(self._filters).pinned()
        window, rank, channels = window_of(self._attributes, data, filters), len(data.shape), self._groups
        if data.shape[:2] != (1, channels) or filters.shape[0] != channels:
            raise ValueError("the input does not fit the weights")
        data = with_dense_channels(planner, data, channels_last(rank))
        filters = with_dense_channels(planner, filters, (*range(1, rank), 0))
        *lines, length = filters.shape[2:]
        steps, sizes = np.array(data.strides[2:]) * window.dilations, window.output_shape
        offsets = offsets_in(sizes, np.array(data.strides[2:]) * window.strides)
        results, vectors = round_up(len(offsets), _TOGETHER), divide_up(channels, self._lanes)
        output = planner.allocate((results, vectors * self._lanes), FLOAT)
        cycles = math.prod(lines) * length * results * vectors
        tasks = task_count(planner.threads, cycles, min(vectors, planner.threads))
        job = _Correlating(
            data=data,
            data_lines=planner.constant(offsets_in((1, *lines), np.array([0, *steps[:-1]]))),
            data_step=int(steps[-1]),
            result_offsets=planner.constant(np.resize(offsets, results)),
            filters=filters,
            filter_lines=planner.constant(offsets_in((1, *lines), np.array([0, *filters.strides[2:-1]]))),
            filter_step=filters.strides[-1],
            output=output,
            lines=math.prod(lines),
            length=length,
            results=results,
            channels=channels,
            vectors=vectors,
            tasks=tasks,
        )
        planner.call(job.call(self._routine, cycles=cycles, tasks=tasks))
        pixel_strides = (math.prod(sizes[axis + 1 :]) * output.strides[0] for axis in range(len(sizes)))
        return {self._output: output.view((1, channels, *sizes), (0, WORD, *pixel_strides))}
