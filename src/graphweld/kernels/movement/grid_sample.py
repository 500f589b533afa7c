"""Bilinear GridSample of images, as in deformable attention and optical flow. Vectors lie along the channels."""

from collections.abc import Mapping

import numpy as np

from graphweld.kernels.arguments import Arguments, Input, Integer, Output, Shared
from graphweld.kernels.kernel import Declined, Kernel, Planner, input_at, require_float32, required
from graphweld.kernels.language import F32, I64, Code, Term
from graphweld.kernels.nodes import Node, Value
from graphweld.kernels.store import Store
from graphweld.kernels.tensors import Tensor, channels_last

# Positions are clamped to this, so that infinities convert to integers.
_FAR = 2.0**30
_ORDER = channels_last(4)


class _Sampling(Arguments):
    images: Input[np.float32]
    image_stride: Integer
    height: Integer
    row_stride: Integer
    width: Integer
    pixel_stride: Integer
    channels: Integer
    grid: Input[np.float32]
    image_points: Integer
    out: Output[np.float32]
    points: Shared


def sample_grid(code: Code, is_aligned: bool, pads_with_zeros: bool) -> None:
    job, _, _ = code.task(_Sampling)
    for point in code.range(*job.points):
        image = job.images.plus_bytes(point // job.image_points * job.image_stride)
        place, target = job.grid + point * 2, job.out + point * job.channels
        columns, rows = _neighbours(place[0], job.width, is_aligned), _neighbours(place[1], job.height, is_aligned)
        corners = [
            (image.plus_bytes(row * job.row_stride + column * job.pixel_stride), down * across, in_rows & in_columns)
            for row, down, in_rows in rows
            for column, across, in_columns in columns
        ]
        for at, mask in code.vectors(job.channels):
            total = code.vector(0.0)
            for source, weight, is_inside in corners:
                value = (source + at).load(code.lanes, mask)
                total = (is_inside.select(value, 0.0) if pads_with_zeros else value).times_plus(weight, total)
            (target + at).store(total, mask)


def _neighbours(unit: Term, size: Term, is_aligned: bool) -> list[tuple[Term, Term, Term]]:
    """The two pixels around a position: the nearest index in range, the weight, and whether it was in range."""
    place = (unit + 1) / 2 * (size - 1).to(F32) if is_aligned else ((unit + 1) * size.to(F32) - 1) / 2
    place = place.at_least(-_FAR).at_most(_FAR)
    below = place.intrinsic("floor")
    first = below.equals(below).select(below, 0.0).to(I64)  # a NaN reads pixel 0, and stays in the weights
    return [
        (index.at_least(0).at_most(size - 1), weight, (index >= 0) & (index < size))
        for index, weight in ((first, 1 - (place - below)), (first + 1, place - below))
    ]


class GridSample(Kernel):
    name = "grid sample"

    def __init__(self, node: Node, store: Store) -> None:
        self._data, self._grid = required(input_at(node, 0)), required(input_at(node, 1))
        self._output, attributes = required(node.outputs[0]), node.op.attributes
        require_float32(self._data, self._grid)
        mode, padding = attributes.get("mode", "linear"), attributes.get("padding_mode", "zeros")
        if mode not in ("linear", "bilinear") or padding not in ("zeros", "border"):
            raise Declined(f"the mode is {mode}, with {padding} padding")
        if self._data.shape is not None and len(self._data.shape) != len(_ORDER):
            raise Declined(f"{self._data.name} is not a batch of images")
        self._routine = store.routine(sample_grid, bool(attributes.get("align_corners", 0)), padding == "zeros")
        self._lanes = store.machine.lanes

    def plan(self, planner: Planner) -> Mapping[Value, Tensor]:
        data, grid = planner.tensor(self._data), planner.tensor(self._grid)
        (images, channels, height, width), (grids, down, across, coordinates) = data.shape, grid.shape
        if (grids, coordinates) != (images, 2) or not data.size or not grid.size:
            raise ValueError("the grid does not fit the images")
        if channels > 1 and data.strides[1] != data.dtype.itemsize:
            data = planner.arranged(data, _ORDER)
        output, total = planner.allocate((images, channels, down, across), data.dtype, _ORDER), grid.size // 2
        cycles = total * (40 + 8 * -(-channels // self._lanes))
        job = _Sampling(
            images=data,
            image_stride=data.strides[0],
            height=height,
            row_stride=data.strides[2],
            width=width,
            pixel_stride=data.strides[3],
            channels=channels,
            grid=planner.arranged(grid),
            image_points=down * across,
            out=output,
            points=total,
        )
        planner.call(job.call(self._routine, cycles=cycles, threads=planner.threads))
        return {self._output: output}
