"""Expand, depthwise and project convolutions, run band by band, so that the wide tensors never leave the cache."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, cast

from graphweld.kernels.generated.language import I64, Code, Pointer
from graphweld.kernels.generated.products.convolution import Convolution
from graphweld.kernels.generated.products.dense import as_rows
from graphweld.kernels.generated.products.tiles import WORD
from graphweld.kernels.generated.spatial.depthwise import Depthwise
from graphweld.kernels.generated.spatial.direct import Pointwise
from graphweld.kernels.generated.spatial.filtering import Region
from graphweld.kernels.kernel import Call, Declined, Kernel, Planner, Word, task_count
from graphweld.kernels.memory import CACHE_LINE, round_up
from graphweld.kernels.nodes import Node, Value
from graphweld.kernels.store import Store
from graphweld.kernels.tensors import Tensor

# A band of each wide tensor and the weights of both products fit a core's 1 MB cache together.
_BAND_BYTES, _MOST_WEIGHTS = 200 << 10, 60_000
_TASKS = 1


class _Block(NamedTuple):
    """Followed by the records of the three routines, at the given offsets."""

    expand: Any  # 0 if the source is wide already
    expand_at: Any
    filter: Any
    filter_at: Any
    project: Any
    project_at: Any
    source: Any
    source_pitch: Any
    output: Any
    pixel_bytes: Any  # of the wide tensors
    height: Any
    width: Any
    step: Any
    pad: Any
    extent: Any
    output_height: Any
    output_width: Any
    strips: Any
    lines: Any
    tasks: Any
    band: Any
    ring_rows: Any


def run_bands(code: Code) -> None:
    """Expanded rows go round a ring. A thread that goes on to the next task finds the rows above it still there."""
    arguments, task, scratch = code.parameters(3)
    job, state = code.read(_Block, arguments), Pointer.at(scratch, I64)
    expands, row_bytes, line_bytes = (
        job.expand.differs(0),
        job.width * job.pixel_bytes,
        job.output_width * job.pixel_bytes,
    )
    filtered = scratch + CACHE_LINE
    ring, end = filtered + job.band * line_bytes, (task + 1) * job.lines // job.tasks
    line = code.variable(task * job.lines // job.tasks)
    with code.loop() as go_on_if:
        first = line.get()
        go_on_if(first < end)
        image, y = divmod(first, job.output_height)
        count = (job.output_height - y).at_most(end - first).at_most(job.band)
        top = (y * job.step - job.pad).at_least(0)
        bottom = ((y + count - 1) * job.step - job.pad + job.extent).at_most(job.height)
        # The state is the line that comes next, the row that starts the ring, and the first row not yet expanded.
        with code.when(state[0].differs(first) | y.equals(0) | (state[2] <= top)):
            state[1], state[2] = top, top
        with code.loop() as expand_if:
            row = state[2]
            expand_if(expands & (row < bottom))
            slot, pixel = (row - state[1]) & (job.ring_rows - 1), (image * job.height + row) * job.width
            rows, target = (
                (bottom - row).at_most(job.ring_rows - slot),
                ring + slot * row_bytes - pixel * job.pixel_bytes,
            )
            code.call(
                job.expand,
                arguments + job.expand_at,
                job.source + pixel * job.source_pitch,
                target,
                pixel,
                rows * job.width,
            )
            state[2] = row + rows
        source = expands.select(ring, job.source), expands.select(-state[1], 0), expands.select(job.ring_rows - 1, -1)
        lines = filtered - first * line_bytes, first, first + count
        code.call(job.filter, *Region(arguments + job.filter_at, *source, *lines, 0, job.strips))
        pixels = first * job.output_width, count * job.output_width
        code.call(job.project, arguments + job.project_at, filtered, job.output, *pixels)
        line.set(first + count)
        state[0] = line


class InvertedBlock(Kernel):
    """Where bands would not pay, the three convolutions run one after the other."""

    def __init__(self, node: Node, store: Store) -> None:
        body = node.body or ()
        if len(body) not in (2, 3) or list(node.outputs) != list(body[-1].outputs):
            raise Declined("the group is not two or three convolutions with one output")
        self._filter = Depthwise(body[-2], store)
        *self._expand, self._project = (_pointwise(inner, store) for inner in (*body[:-2], body[-1]))
        self._outputs, self._run = node.outputs, 0
        products = [kernel for kernel in (*self._expand, self._project) if isinstance(kernel, Pointwise)]
        if len(products) == len(body) - 1 and _are_chained([*products[:-1], self._filter, products[-1]]):
            self._run = store.routine(run_bands)
        self.name = "inverted block in bands" if self._run else "inverted block in turn"

    def plan(self, planner: Planner) -> Mapping[Value, Tensor]:
        within = _Within(planner)
        if self._run:
            return self._plan_bands(within)
        for kernel in (*self._expand, self._filter, self._project):
            within.inner.update(results := kernel.plan(cast(Planner, within)))
        return results

    def _plan_bands(self, within: "_Within") -> Mapping[Value, Tensor]:
        planner, project, records = cast(Planner, within), cast(Pointwise, self._project), list[list[Word]]()
        source, pitch, routine = None, 0, 0
        for expand in cast(list[Pointwise], self._expand):
            data, _ = expand.layer.input(planner)
            (source, pitch), routine = as_rows(planner, data.transposed(expand.layer.order)), expand.routine
            records.append([*expand.record(pitch), *within.table(expand, data.shape[0], data.shape[2:])])
        wide, window = self._filter.layer.input(planner)
        images, pixel_bytes = wide.shape[0], wide.shape[1] * WORD
        in_ring = wide if source is None else wide.view(wide.shape, (0, *wide.strides[1:]))
        records.append(
            [*self._filter.record(in_ring, window), *within.table(self._filter, images, window.output_shape)]
        )
        project.layer.input(planner)
        shape = images, project.layer.filters, *window.output_shape
        table, output = project.formula.epilogue(planner, shape, project.layer.order)
        records.append([*project.record(pixel_bytes), *table])

        (height, width), step = window.output_shape, window.strides[0]
        lines, extent = images * height, (window.kernel[0] - 1) * window.dilations[0] + 1
        cycles = self._filter.cycles(lines * width) + project.cycles(lines * width)
        cycles += sum(cast(Pointwise, expand).cycles(math.prod(wide.shape) // wide.shape[1]) for expand in self._expand)
        tasks = min(task_count(planner.threads, cycles, lines), planner.threads * _TASKS)
        band = min(max(_BAND_BYTES // (step * wide.shape[3] * pixel_bytes), 1), -(-lines // tasks))
        ring_rows = 0 if source is None else 1 << (min((band - 1) * step + extent, wide.shape[2]) - 1).bit_length()
        offsets = [8 * (len(_Block._fields) + sum(map(len, records[:index]))) for index in (0, -2, -1)]
        routines = routine, offsets[0], self._filter.routine, offsets[1], project.routine, offsets[2]
        inputs = source or wide, pitch, output, pixel_bytes, *wide.shape[2:], step, window.pads_begin[0], extent
        block = _Block._make(
            (*routines, *inputs, height, width, self._filter.strips(width), lines, tasks, band, ring_rows)
        )
        scratch = CACHE_LINE + round_up((band * width + ring_rows * wide.shape[3]) * pixel_bytes, CACHE_LINE)
        words = [*block, *(word for record in records for word in record)]
        planner.call(Call(self._run, words, [output], tasks, cycles, scratch))
        return {project.formula.outputs[0]: output}


def _pointwise(node: Node, store: Store) -> Kernel:
    try:
        return Pointwise(node, store, _MOST_WEIGHTS)
    except Declined:
        return Convolution(node, store)


def _are_chained(kernels: Sequence[Any]) -> bool:
    """Whether each hands float32 to the next, and to nothing else."""
    inner = [kernel.formula.outputs[0] for kernel in kernels[:-1]]
    return (
        [kernel.layer.data.stored for kernel in kernels[1:]] == inner
        and all(len(kernel.layer.kernel) == 2 and kernel.layer.data.scale is None for kernel in kernels)
        and not any(operand in inner for kernel in kernels for operand in kernel.formula.operands)
        and kernels[-2].copies == 1
    )


class _Within:
    """The planner, as the kernels inside a group see it."""

    def __init__(self, planner: Planner) -> None:
        self._planner = planner
        self.inner: dict[Value, Tensor] = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._planner, name)

    def tensor(self, value: Value) -> Tensor:
        return self.inner.get(value) or self._planner.tensor(value)

    def table(self, kernel: Pointwise | Depthwise, images: int, sizes: Sequence[int]) -> list[Word]:
        """The table of an epilogue whose output is never whole. No call names that tensor, so it takes no memory."""
        layer, formula = kernel.layer, kernel.formula
        table, output = formula.epilogue(cast(Planner, self), (images, layer.filters, *sizes), layer.order)
        self.inner[formula.outputs[0]] = output
        return [0 if word is output else word for word in table]
