"""MaxPool that also says where each maximum lies, as its gradient needs."""

import math
from collections.abc import Mapping

import numpy as np

from graphweld.kernels.arguments import Arguments, Floats, Input, Integer, Output, Shared
from graphweld.kernels.kernel import Declined, Kernel, NotApplicable, Planner, input_at, require_float32, required
from graphweld.kernels.language import I32, I64, Code
from graphweld.kernels.nodes import Node, Value
from graphweld.kernels.spatial.pools import require_modest
from graphweld.kernels.store import Store
from graphweld.kernels.tensors import Tensor, channels_last
from graphweld.operators.windows import resolve_window


class _Peaks(Arguments):
    """All tensors are channels-last."""

    x: Floats
    places: Input[np.int32]  # [windows, taps]: the pixels of each window in order, and -1 for padding
    peaks: Output[np.float32]
    indices: Output[np.int64]
    channels: Integer
    area: Integer
    windows: Integer
    taps: Integer
    pixels: Shared  # of the outputs of all images


def find_peaks(code: Code) -> None:
    """The first of equal elements wins, and a NaN wins over numbers."""
    job, _, _ = code.task(_Peaks)
    for pixel in code.range(*job.pixels):
        image, window = divmod(pixel, job.windows)
        for at in code.vectors(job.channels):
            peak, found = code.variable(code.vector(-math.inf)), code.variable(code.vector(-1, I32))
            for tap in code.range(job.taps):
                place = job.places[window * job.taps + tap]
                with code.when(place >= 0):
                    value = (job.x + (image * job.area + place.to(I64)) * job.channels)[at]
                    wins = (found < 0) | (peak.equals(peak) & ~(value <= peak))
                    peak.set(wins.select(value, peak))
                    found.set(wins.select(place, found))
            planes = code.lane_numbers().to(I64) + (image * job.channels + at[0])
            (job.peaks + pixel * job.channels)[at] = peak.get()
            (job.indices + pixel * job.channels)[at] = planes * job.area + found.at_least(0).to(I64)


class MaxPoolWithIndices(Kernel):
    name = "pool with indices"

    def __init__(self, node: Node, store: Store) -> None:
        if len(node.outputs) != 2 or node.outputs[1] is None:
            raise NotApplicable("it gives no indices")
        super().__init__(node, store)
        self._data, self._attributes = required(input_at(node, 0)), node.op.attributes
        require_float32(self._data)
        if self._attributes.get("storage_order"):
            raise Declined("its indices are column-major")
        self._routine, self._lanes = store.routine(find_peaks), store.machine.lanes

    def plan(self, planner: Planner) -> Mapping[Value, Tensor]:
        data = planner.tensor(self._data).pinned()
        window = resolve_window(self._attributes, data.shape[2:], self._attributes.get("kernel_shape", ()))
        require_modest(window)
        (images, channels, *sizes), order = data.shape, channels_last(len(data.shape))
        area, windows, taps = (math.prod(each) for each in (sizes, window.output_shape, window.kernel))
        if max(area, windows * taps) >= 1 << 31:
            raise Declined("the image is too large")
        places, inside = np.zeros((), np.int64), np.ones((), bool)
        grid = np.indices((*window.output_shape, *window.kernel), sparse=True)
        for axis, size in enumerate(sizes):
            at = grid[axis] * window.strides[axis] + grid[len(sizes) + axis] * window.dilations[axis]
            at = at - window.pads_begin[axis]
            places, inside = places * size + at, inside & (at >= 0) & (at < size)
        shape = (images, channels, *window.output_shape)
        peaks, indices = (planner.allocate(shape, np.dtype(kind), order) for kind in (np.float32, np.int64))
        job = _Peaks(
            x=planner.arranged(data, order),
            places=planner.constant(np.where(inside, places, -1).astype(np.int32)),
            peaks=peaks,
            indices=indices,
            channels=channels,
            area=area,
            windows=windows,
            taps=taps,
            pixels=images * windows,
        )
        planner.call(job.call(self._routine, cycles=4 * (taps + 2) * peaks.size / self._lanes, threads=planner.threads))
        return {value: tensor for value, tensor in zip(self.node.outputs, (peaks, indices), strict=True) if value}
