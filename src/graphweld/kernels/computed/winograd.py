"""Winograd's convolution with weights that are transformed on each run."""

import functools
import math
from collections.abc import Sequence

import numpy as np

from graphweld.kernels.arguments import Arguments, Floats, Integer, Output, Shared
from graphweld.kernels.formulas.builder import FLOAT
from graphweld.kernels.formulas.expression import Expression
from graphweld.kernels.kernel import Planner, Word
from graphweld.kernels.language import Code, Term
from graphweld.kernels.memory import divide_up
from graphweld.kernels.microkernels.table import float32_microkernel
from graphweld.kernels.products.panels import Panels, panel_at
from graphweld.kernels.products.winograd import TiledConvolution
from graphweld.kernels.products.winograd_transforms import both_ways, transform_taps
from graphweld.kernels.store import Store
from graphweld.kernels.tensors import Tensor
from graphweld.operators.windows import Window

_SIDE, _POSITIONS = 4, 36
# With fewer tiles, writing and reading four times the weights costs what the products save.
_LEAST_TILES = 64


class _Taps(Arguments):
    taps: Floats  # [9, channels, filters]
    channels: Integer
    filters: Integer


class _Transforming(_Taps):
    transformed: Output[np.float32]
    narrow: Integer
    wide: Integer
    panels: Shared


class _Weighing(_Taps):
    gains: Output[np.float32]


def _tap(code: Code, job: _Taps, tap: int, channel: Term, column: Term) -> Term:
    return (job.taps + ((job.channels * tap + channel) * job.filters + column)).load(code.lanes)


def transform_weights(code: Code) -> None:
    job, _, _ = code.task(_Transforming)

    def transform(channel: Term, column: Term, place: Term) -> None:
        def write(y: int, x: int, value: Term) -> None:
            (job.transformed + (job.channels * job.filters * (y * (_SIDE + 2) + x) + place)).store(value)

        along = functools.partial(transform_taps, _SIDE)
        both_ways(along, 3, lambda y, x: _tap(code, job, y * 3 + x, channel, column), write)

    for panel in code.range(*job.panels):
        column, vectors = panel_at(code, panel, job.narrow, job.wide)
        width = vectors * code.lanes
        for channel in code.range(job.channels):
            for at in code.range(0, width, code.lanes):
                transform(channel, column + at, column * job.channels + channel * width + at)


def weigh_channels(code: Code) -> None:
    """`Tiling.gains`: each channel's share of the filters' squares."""
    job, _, _ = code.task(_Weighing)

    def squares(channel: Term, column: Term) -> Term:
        first, *rest = (_tap(code, job, tap, channel, column) ** 2 for tap in range(9))
        return sum(rest, first)

    for at in code.range(0, job.channels, code.lanes):
        (job.gains + at).store(code.vector(0.0))
    for column in code.range(0, job.filters, code.lanes):
        total = code.variable(code.vector(0.0))
        for channel in code.range(job.channels):
            total.set(total + squares(channel, column))
        for channel in code.range(job.channels):
            share = squares(channel, column) / total
            job.gains[channel] = job.gains[channel] + (share > 0).select(share, 0.0).fold(Term.__add__).lane(0)


class ComputedWinograd:
    def __init__(self, store: Store, channels: int, filters: int, epilogue: Expression) -> None:
        kernel, self._lanes = float32_microkernel(store.machine), store.machine.lanes
        self._panels = Panels.covering(filters, self._lanes, kernel.vectors)
        self._tiles = TiledConvolution(store, _SIDE, kernel, channels, self._panels, epilogue)
        self._transform, self._weigh = store.routine(transform_weights), store.routine(weigh_channels)

    @staticmethod
    def pays(images: int, window: Window) -> bool:
        tiles = images * math.prod(divide_up(size, _SIDE) for size in window.output_shape)
        return tiles >= _LEAST_TILES and min(window.output_shape) >= _SIDE

    def plan(
        self, planner: Planner, data: Tensor, window: Window, taps: Tensor, table: Sequence[Word], output: Tensor
    ) -> None:
        """`taps` lies as [3, 3, channels, filters]."""
        channels, filters, panels = data.shape[1], output.shape[1], self._panels
        weights, gains = planner.allocate((_POSITIONS, channels, filters), FLOAT), planner.allocate((channels,), FLOAT)
        transforming = _Transforming(
            taps=taps,
            channels=channels,
            filters=filters,
            transformed=weights,
            narrow=panels.narrow,
            wide=panels.wide,
            panels=panels.number,
        )
        planner.call(transforming.call(self._transform, cycles=4 * weights.size / self._lanes, threads=planner.threads))
        weighing = _Weighing(taps=taps, channels=channels, filters=filters, gains=gains)
        planner.call(weighing.call(self._weigh, cycles=4 * taps.size / self._lanes))
        self._tiles.plan(planner, data, window, weights, gains, table, output)
