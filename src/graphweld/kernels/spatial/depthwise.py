"""Depthwise convolutions, and others whose groups are so narrow that a product would waste most lanes."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from graphweld.kernels.formulas.builder import FLOAT
from graphweld.kernels.formulas.expression import Expression
from graphweld.kernels.kernel import Declined, Kernel, NotApplicable, Planner, Word, task_count
from graphweld.kernels.memory import divide_up
from graphweld.kernels.nodes import Node, Value
from graphweld.kernels.products.convolution import ConvLayer, window_axes
from graphweld.kernels.spatial.filtering import Filtering, Sharing, Stencil, filter_region, filter_share
from graphweld.kernels.store import Arrays, Store
from graphweld.kernels.tensors import Tensor
from graphweld.operators.windows import Window

# The most taps, times turns, that are unrolled along a row.
_MOST_UNROLLED = 48
# Lines that are taken together find most of their inputs in the first-level cache.
_BAND = 4


class Filter:
    """The routine for one layer. Its weights have the axes: vector of channels, run of taps, turn, tap, lane."""

    def __init__(
        self,
        store: Store,
        shape: Sequence[int],
        attributes: Mapping[str, Any],
        epilogue: Expression,
        strip: int = 7,
        dtype: np.dtype = FLOAT,
    ) -> None:
        (self._channels, group, *kernel), self._lanes = shape, store.machine.lanes
        taps = max(count for count in range(1, _MOST_UNROLLED // group + 1) if kernel[-1] % count == 0)
        self._counts, self._depth = (*(1, 1, *kernel)[-3:-1], kernel[-1] // taps), math.prod(shape[1:])
        step, dilation = ((attributes.get(name) or (1,))[-1] for name in ("strides", "dilations"))
        if not 1 <= min(step, dilation) <= max(step, dilation) < 1 << 24:
            raise Declined("a stride or a dilation is out of range")
        is_plain = len(kernel) < 3 and taps == kernel[-1]
        self.stencil = Stencil(taps, step, dilation, strip, group, dtype.name, self._channels < self._lanes, is_plain)
        self.routine, self._share = store.routine(filter_region, self.stencil, epilogue), store.routine(filter_share)

    def plan(self, planner: Planner, data: Tensor, filtering: Sequence[Word], output: Tensor) -> None:
        width = output.shape[-1]
        lines, strips = output.size // self._channels // width, self.strips(width)
        cycles = self.cycles(lines * width)
        tasks = task_count(planner.threads, cycles, lines * strips)
        parts, cuts = min(tasks, lines), max(tasks // lines, 1)
        job = Sharing(
            routine=self.routine,
            source=data,
            output=output,
            lines=lines,
            parts=parts,
            strips=strips,
            cuts=cuts,
            filtering=filtering,
        )
        planner.call(job.call(self._share, cycles=cycles, tasks=parts * cuts))

    def strips(self, width: int) -> int:
        return divide_up(width, self.stencil.strip)

    def cycles(self, pixels: int) -> float:
        return pixels * divide_up(self._channels, self._lanes) * (self._depth + 4)

    def record(
        self, data: Tensor, weights: Tensor, window: Window, epilogue: Sequence[Word], zero_point: Tensor | None = None
    ) -> list[Word]:
        """What `routine` reads."""
        planes, rows, runs = self._counts
        return Filtering(
            image_stride=data.strides[0],
            zero_point=zero_point,
            weights=weights,
            weights_pitch=weights.strides[0],
            channels=self._channels,
            planes=planes,
            rows=rows,
            runs=runs,
            band=_BAND,
            axes=window_axes(data, window),
            epilogue=epilogue,
        ).words()


class Depthwise(Kernel):
    """A group with several times as many filters as channels is taken as that many groups, on copies of its input."""

    def __init__(self, node: Node, store: Store) -> None:
        self.layer = layer = ConvLayer(node)
        self._lanes, group = store.machine.lanes, layer.group_channels
        self.copies, uneven = divmod(layer.filters // layer.groups, group)
        if layer.groups == 1 or uneven or self._lanes % group or group * self.copies > 2 * self._lanes:
            raise NotApplicable("it has one group, or its groups do not fit a vector")
        self.formula, shape = layer.epilogue(len(layer.kernel)), (layer.filters, group, *layer.kernel)
        self.filter = Filter(
            store, shape, layer.attributes, self.formula.expression, strip_length(layer), layer.data.dtype
        )
        self.weights = Tensor.of_constant(store.keep((layer.weights, "lanes"), lambda: self._pack(store))["values"])
        layer.weights.let_go()
        self.name = "depthwise convolution" if group == 1 else "narrow-group convolution"

    def _pack(self, store: Store) -> Arrays:
        layer, lanes, stencil = self.layer, self._lanes, self.filter.stencil
        weights = layer.weights.read().reshape(layer.filters, stencil.group, -1, stencil.taps)
        starts = np.clip(np.arange(0, layer.filters, lanes), 0, max(layer.filters - lanes, 0))
        filters = np.minimum(starts[:, None, None] + np.arange(lanes), layer.filters - 1)
        channels = (np.arange(lanes) ^ np.arange(stencil.group)[:, None]) % stencil.group
        arranged = weights[filters, channels].transpose(0, 3, 1, 4, 2)
        values = store.zeros(arranged.shape, np.float32)
        values[...] = arranged
        return {"values": values}

    def plan(self, planner: Planner) -> Mapping[Value, Tensor]:
        layer = self.layer
        data, window = layer.input(planner)
        if self.copies > 1:
            data = self._repeated(planner, data)
        shape = data.shape[0], layer.filters, *window.output_shape
        table, output = self.formula.epilogue(planner, shape, layer.order)
        filtering = self.filter.record(data, self.weights, window, table, layer.data.zero_tensor(planner))
        self.filter.plan(planner, data, filtering, output)
        return {self.formula.outputs[0]: output}

    def _repeated(self, planner: Planner, data: Tensor) -> Tensor:
        layer, (images, _, *sizes) = self.layer, data.shape
        repeated = planner.allocate((images, layer.filters, *sizes), data.dtype, layer.order)
        shape, size = (images, layer.groups, self.copies, layer.group_channels, *sizes), data.dtype.itemsize
        target = repeated.reshaped(shape)
        assert target is not None
        planner.copy(
            data.view(shape, (data.strides[0], layer.group_channels * size, 0, size, *data.strides[2:])), target
        )
        return repeated


def strip_length(layer: ConvLayer) -> int:
    """Seven or eight sums hide the latency of a multiply-add. Take whichever wastes less on the width expected."""
    width = (getattr(layer.anchor.outputs[0], "shape", None) or (None,))[-1]
    return min((7, 8), key=lambda strip: -width % strip) if isinstance(width, int) else 7
