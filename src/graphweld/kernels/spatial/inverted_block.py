"""Expand, depthwise and project convolutions, run band by band, so that the wide tensors never leave the cache."""

from collections.abc import Mapping, Sequence
from typing import Any, cast

from graphweld.kernels.kernel import Declined, Kernel, Planner, Word, task_count, threads_worth_using
from graphweld.kernels.memory import CACHE_LINE, divide_up, even_step, round_up
from graphweld.kernels.nodes import Node, Value
from graphweld.kernels.products.convolution import Convolution
from graphweld.kernels.products.dense import as_rows
from graphweld.kernels.products.tiles import WORD
from graphweld.kernels.spatial.bands import Bands, run_bands
from graphweld.kernels.spatial.depthwise import Depthwise
from graphweld.kernels.spatial.direct import Pointwise
from graphweld.kernels.store import Store
from graphweld.kernels.tensors import Tensor

# A band of each wide tensor and the weights of both products fit the second-level cache together.
_BAND_SHARE = 25 / 128
# With more weights, as in MobileNet's 7x7 blocks, bands measured no faster than three calls.
_MOST_WEIGHTS = 60_000

Inner = dict[Value, Tensor]


class InvertedBlock(Kernel):
    """Where bands would not pay, the three convolutions run one after the other."""

    def __init__(self, node: Node, store: Store) -> None:
        body = node.body or ()
        if len(body) not in (2, 3) or list(node.outputs) != list(body[-1].outputs):
            raise Declined("the group is not two or three convolutions with one output")
        depthwise = Depthwise(body[-2], store)
        products = [_pointwise(inner, store) for inner in (*body[:-2], body[-1])]
        self._kernels = [*products[:-1], depthwise, products[-1]]
        small = [kernel for kernel in products if isinstance(kernel, Pointwise)]
        is_banded = small == products and depthwise.copies == 1 and _are_chained([*small[:-1], depthwise, small[-1]])
        self._banded = _Banded(small[0] if len(body) == 3 else None, depthwise, small[-1], store) if is_banded else None
        self.name = "inverted block in bands" if is_banded else "inverted block in turn"

    def plan(self, planner: Planner) -> Mapping[Value, Tensor]:
        inner: Inner = {}
        within = cast(Planner, _Within(planner, inner))
        results = self._banded and self._banded.plan(within, inner)
        if not results:
            for kernel in self._kernels:
                inner.update(results := kernel.plan(within))
        return results or {}


def _pointwise(node: Node, store: Store) -> Kernel:
    try:
        return Pointwise(node, store, _MOST_WEIGHTS)
    except Declined:
        return Convolution(node, store)


def _are_chained(kernels: Sequence[Pointwise | Depthwise]) -> bool:
    """Whether each hands a float32 image to the next, and to nothing else."""
    inner = [kernel.formula.outputs[0] for kernel in kernels[:-1]]
    return (
        [kernel.layer.data.stored for kernel in kernels[1:]] == inner
        and all(len(kernel.layer.kernel) == 2 and kernel.layer.data.scale is None for kernel in kernels)
        and not any(operand in inner for kernel in kernels for operand in kernel.formula.operands)
    )


class _Within:
    """The planner, as the kernels inside a group see it."""

    def __init__(self, planner: Planner, inner: Inner) -> None:
        self._planner, self._inner = planner, inner

    def __getattr__(self, name: str) -> Any:
        return getattr(self._planner, name)

    def tensor(self, value: Value) -> Tensor:
        return self._inner.get(value) or self._planner.tensor(value)


class _Banded:
    def __init__(self, expand: Pointwise | None, depthwise: Depthwise, project: Pointwise, store: Store) -> None:
        self._expand, self._depthwise, self._project, self._run = expand, depthwise, project, store.routine(run_bands)
        # Every band reads all the weights, so one that is smaller than they are gains nothing.
        weight_bytes = project.depth * project.layer.filters * WORD
        self._band_bytes = max(int(_BAND_SHARE * store.machine.caches.second), weight_bytes)

    def plan(self, planner: Planner, inner: Inner) -> Mapping[Value, Tensor] | None:
        """None if the threads would get no lines, or so few that they spent too long on the rows that they share."""
        expand, depthwise, project = self._expand, self._depthwise, self._project
        expansion: list[Word] = []
        if expand is not None:
            data, _ = expand.layer.input(planner)
            source, pitch = as_rows(planner, data.transposed(expand.layer.order))
            expansion = expand.record(pitch, _table(planner, inner, expand, data.shape[0], data.shape[2:]))
        wide, window = depthwise.layer.input(planner)
        (images, channels, rows, columns), (height, width) = wide.shape, window.output_shape
        pixel_bytes = _pixel_bytes(channels)
        lines, step, extent = images * height, window.strides[0], (window.kernel[0] - 1) * window.dilations[0] + 1
        cycles = depthwise.filter.cycles(lines * width) + project.cycles(lines * width)
        cycles += 0 if expand is None else expand.cycles(wide.size // channels)
        tasks, band = _cut(
            planner.threads, cycles, lines, max(self._band_bytes // (step * columns * channels * WORD), 1)
        )
        if 2 * lines <= threads_worth_using(planner.threads, cycles):
            return None
        if expand is None:
            source, pitch, ring_rows = wide, 0, 0
        elif tasks > 1 and lines * step < min(tasks, planner.threads) * (extent - step):
            return None
        else:
            ring_rows = 1 << (min((band - 1) * step + extent, rows) - 1).bit_length()
            wide = wide.view(wide.shape, (0, *wide.strides[1:]))  # every image goes through the same ring

        table = _table(planner, inner, depthwise, images, window.output_shape)
        filtering = depthwise.filter.record(wide, depthwise.weights, window, table)
        project.layer.input(planner)  # checks the channels
        shape = images, project.layer.filters, height, width
        table, output = project.formula.epilogue(planner, shape, project.layer.order)
        job = Bands(
            expand=0 if expand is None else expand.routine,
            filter=depthwise.filter.routine,
            project=project.routine,
            source=source,
            source_pitch=pitch,
            output=output,
            pixel_bytes=pixel_bytes,
            height=rows,
            width=columns,
            step=step,
            pad=window.pads_begin[0],
            extent=extent,
            output_height=height,
            output_width=width,
            strips=depthwise.filter.strips(width),
            lines=lines,
            tasks=tasks,
            band=band,
            ring_rows=ring_rows,
            expansion=expansion,
            filtering=filtering,
            projection=project.record(pixel_bytes, table),
        )
        scratch = CACHE_LINE + round_up((band * width + ring_rows * columns) * pixel_bytes, CACHE_LINE)
        planner.call(job.call(self._run, cycles=cycles, tasks=tasks, scratch=scratch))
        return {project.formula.outputs[0]: output}


def _cut(threads: int, cycles: float, lines: int, longest: int) -> tuple[int, int]:
    """The number of tasks, and the lines in a band."""
    tasks = task_count(threads, cycles, min(round_up(divide_up(lines, longest), threads), lines))
    share = divide_up(lines, tasks)
    return tasks, even_step(share, longest)


def _table(
    planner: Planner, inner: Inner, kernel: Pointwise | Depthwise, images: int, sizes: Sequence[int]
) -> list[Word]:
    """The table of an epilogue whose output is never whole. No call names that tensor, so it takes no memory."""
    table, output = kernel.formula.epilogue(planner, (images, kernel.layer.filters, *sizes), kernel.layer.order)
    pixel, (height, width) = _pixel_bytes(kernel.layer.filters), sizes
    at = [word is output for word in table].index(True)  # its row stride follows
    inner[kernel.formula.outputs[0]] = output.view(output.shape, (height * width * pixel, WORD, width * pixel, pixel))
    return [*table[:at], 0, pixel, *table[at + 2 :]]


def _pixel_bytes(channels: int) -> int:
    """The filter reads one cache line of many pixels, and with a round pitch these compete for a few sets."""
    size = channels * WORD
    return size if size % (4 * CACHE_LINE) else size + CACHE_LINE
