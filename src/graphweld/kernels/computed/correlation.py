"""A Conv with a window larger than its result, which is how the gradient of a convolution's weights is spelled.

There the batch holds a layer's channels, which lie side by side. So vectors run along the batch: the rows of the
product are the filters, and a panel is gathered straight from the input, a chunk of the window at a time.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from graphweld.kernels.arguments import Arguments, Floats, Input, Integer, Output, Table
from graphweld.kernels.formulas.builder import FLOAT
from graphweld.kernels.kernel import Kernel, NotApplicable, Planner, input_at, require_float32, required, task_count
from graphweld.kernels.language import F32, Code, Pointer, Term
from graphweld.kernels.memory import CACHE_LINE, even_step
from graphweld.kernels.microkernels.table import float32_microkernel
from graphweld.kernels.nodes import Node, Value
from graphweld.kernels.products.panels import Panels, panel_at
from graphweld.kernels.products.tiles import WIDEST_PANEL, WORD, Tile, tile_routines, tiles_of
from graphweld.kernels.spatial.pools import require_modest
from graphweld.kernels.spatial.sampling import with_dense_channels
from graphweld.kernels.store import Store
from graphweld.kernels.tensors import Tensor
from graphweld.operators.windows import Window, resolve_window

# A chunk of a panel stays in the first-level cache, and the same chunk of all filters in the second.
_PANEL_BYTES, _FILTER_BYTES, _SHORTEST_CHUNK = 16 << 10, 256 << 10, 128
# Each task reads all the filters of its groups, so there are few.
_TASKS_PER_THREAD = 2


class _Correlating(Arguments):
    """A run is as many results of one filter as read adjacent inputs. Offsets and strides are in bytes."""

    data: Input
    group_stride: Integer
    run_offsets: Input[np.int64]
    term_offsets: Input[np.int64]
    filters: Floats  # [groups, rows, depth]
    output: Output[np.float32]  # [groups, rows, runs, padded_run]
    rows: Integer
    depth: Integer
    chunk: Integer
    runs: Integer
    run: Integer
    padded_run: Integer
    panels: Integer  # in a run
    narrow: Integer
    wide: Integer
    total: Integer  # of panels
    tasks: Integer
    multiply: Table


def correlate(code: Code) -> None:
    job, task, scratch = code.task(_Correlating)
    packed, zeros = (scratch + CACHE_LINE).of(F32), code.zeros(WIDEST_PANEL)
    pitch = job.runs * job.padded_run
    for first in code.range(0, job.depth, job.chunk):
        length = (job.depth - first).at_most(job.chunk)
        for number in code.range(task * job.total // job.tasks, (task + 1) * job.total // job.tasks):
            line, panel = divmod(number, job.panels)
            group, run = divmod(line, job.runs)
            column, vectors = panel_at(code, panel, job.narrow, job.wide)
            source = (job.data + (group * job.group_stride + job.run_offsets[run])).of(F32) + column
            _gather(code, source, job.term_offsets + first, length, job.run - column, vectors * code.lanes, packed)
            for row, count in tiles_of(code, job.rows):
                own = group * job.rows + row
                sums = (job.output + (own * pitch + run * job.padded_run + column)).address
                tile = Tile(
                    rows=count,
                    left=job.filters + (own * job.depth + first),
                    left_pitch=job.depth * WORD,
                    panel=packed,
                    length=length,
                    start=first.equals(0).select(zeros.address, sums),
                    start_pitch=first.equals(0).select(0, pitch * WORD),
                    out=sums,
                    out_pitch=pitch * WORD,
                    terms=None,
                    ahead=packed.address,
                    ahead_step=0,
                )
                code.call(job.multiply[vectors - 1], *tile.words())


def _gather(
    code: Code, source: Pointer, offsets: Pointer, length: Term, columns: Term, width: Term, packed: Pointer
) -> None:
    for at in code.range(0, width, code.lanes):
        for is_whole in code.either(at + code.lanes <= columns):
            mask = None if is_whole else code.lanes_below(columns - at)
            for term in code.range(length):
                (packed + (term * width + at)).store((source + at).plus_bytes(offsets[term]).load(code.lanes, mask))


def read_correlation(node: Node) -> tuple[Value, Value, Value]:
    """The data, the filters and the output."""
    data, filters, output = required(input_at(node, 0)), required(input_at(node, 1)), required(node.outputs[0])
    is_padded = any(node.op.attributes.get("pads", ())) or node.op.attributes.get("auto_pad", "").startswith("SAME")
    if filters.constant is not None or input_at(node, 2) or is_padded or not _has_large_window(filters, output):
        raise NotApplicable("it is not a bare convolution with a large run-time window")
    require_float32(*node.inputs)
    return data, filters, output


def _has_large_window(filters: Value, output: Value) -> bool:
    """One of free size counts as large."""
    window, results = (filters.shape or (None,) * 2)[1:], (output.shape or (None,) * 3)[2:]
    fixed = [[size for size in sizes if isinstance(size, int)] for sizes in (window, results)]
    if len(fixed[0]) < len(window):
        return True
    return len(fixed[1]) == len(results) and math.prod(fixed[0][1:]) >= math.prod(fixed[1])


def window_of(attributes: Mapping[str, Any], data: Tensor, filters: Tensor) -> Window:
    rank, groups = len(data.shape), attributes.get("group", 1)
    fits = rank >= 3 and len(filters.shape) == rank and groups > 0 and data.shape[1] == groups * filters.shape[1]
    if not fits or filters.shape[0] % groups:
        raise ValueError("the input does not fit the weights")
    window = resolve_window(attributes, data.shape[2:], filters.shape[2:])
    require_modest(window)
    return window


class Correlation(Kernel):
    name = "correlation f32"

    def __init__(self, node: Node, store: Store) -> None:
        (self._data, self._filters, self._output), self._attributes = read_correlation(node), node.op.attributes
        self._machine, self._kernel = store.machine, float32_microkernel(store.machine)
        self._routine, self._tiles = store.routine(correlate), tile_routines(store)

    def plan(self, planner: Planner) -> Mapping[Value, Tensor]:
        data, filters = planner.tensor(self._data).pinned(), planner.tensor(self._filters).pinned()
        rank, groups, lanes = len(data.shape), self._attributes.get("group", 1), self._machine.lanes
        window = window_of(self._attributes, data, filters)
        data, filters = with_dense_channels(planner, data, (*range(1, rank), 0)), planner.arranged(filters)
        images, sizes, pixel_strides = data.shape[0], window.output_shape, np.array(data.strides[2:])
        steps = pixel_strides * window.strides
        joins_pixels = bool(steps[-1] == images * WORD)
        run = images * sizes[-1] if joins_pixels else images
        run_offsets = offsets_in((*sizes[:-1], 1 if joins_pixels else sizes[-1]), steps)
        term_offsets = offsets_in(filters.shape[1:], np.array([data.strides[1], *pixel_strides * window.dilations]))

        panels, rows, depth = (
            Panels.covering(run, lanes, self._kernel.vectors),
            filters.shape[0] // groups,
            len(term_offsets),
        )
        padded_run, panel_bytes = panels.vectors * lanes, max(panels.widths) * lanes * WORD
        shape = (filters.shape[0], *sizes[:-1], 1 if joins_pixels else sizes[-1], padded_run)
        output = planner.allocate(shape, FLOAT)
        longest = max(min(_PANEL_BYTES // panel_bytes, _FILTER_BYTES // (rows * WORD)), _SHORTEST_CHUNK)
        total = groups * len(run_offsets) * panels.number
        cycles = self._kernel.cycles(self._machine, filters.shape[0], depth, len(run_offsets) * padded_run)
        tasks = task_count(planner.threads, cycles, min(total, planner.threads * _TASKS_PER_THREAD))
        job = _Correlating(
            data=data,
            group_stride=data.strides[1] * filters.shape[1],
            run_offsets=planner.constant(run_offsets),
            term_offsets=planner.constant(term_offsets),
            filters=filters,
            output=output,
            rows=rows,
            depth=depth,
            chunk=even_step(depth, longest),
            runs=len(run_offsets),
            run=run,
            padded_run=padded_run,
            panels=panels.number,
            narrow=panels.narrow,
            wide=panels.wide,
            total=total,
            tasks=tasks,
            multiply=self._tiles,
        )
        planner.call(job.call(self._routine, cycles=cycles, tasks=tasks, scratch=CACHE_LINE + longest * panel_bytes))
        strides = (WORD, *output.strides[:-2], images * WORD if joins_pixels else output.strides[-2])
        return {self._output: output.view((images, filters.shape[0], *sizes), strides)}


def offsets_in(sizes: tuple[int, ...], strides: np.ndarray) -> np.ndarray:
    return strides.astype(np.int64) @ np.indices(sizes).reshape(len(sizes), -1)
