"""Pooling over regions of interest, as in two-stage detectors. Vectors lie along the channels."""

import math
from collections.abc import Iterator, Mapping

import numpy as np

from graphweld.kernels.arguments import Arguments, Floats, Input, Integer, Output, Real, Shared
from graphweld.kernels.kernel import Declined, Kernel, Planner, input_at, require_float32, required
from graphweld.kernels.language import F32, I64, Code, Term
from graphweld.kernels.language.pointers import Pointer
from graphweld.kernels.nodes import Node, Value
from graphweld.kernels.store import Store
from graphweld.kernels.tensors import Tensor, channels_last
from graphweld.operators.detection import MOST_SAMPLES

_ORDER = channels_last(4)
_TYPICAL_TAPS = 8  # of a bin. The regions decide, and a plan does not know them


class _Regions(Arguments):
    """The images and the result are channels-last."""

    x: Floats
    images: Integer
    height: Integer
    width: Integer
    channels: Integer
    regions: Floats
    owners: Input[np.int64]  # the image of each region, unless its row starts with that
    scale: Real
    samples: Integer  # along each side of a bin; 0 for one to each pixel
    down: Integer
    across: Integer
    out: Output[np.float32]
    bin_rows: Shared  # of all regions


def _image_and_corners(code: Code, job: _Regions, owner: Term, box: Pointer) -> tuple[Pointer, list[Term]]:
    corners = [box[index] * job.scale for index in range(4)]
    is_valid = (owner > -1) & (owner < job.images.to(owner.element))
    for corner in corners:
        is_valid &= abs(corner) < math.inf
    with code.when(~is_valid):
        code.leave(1)
    return job.x + owner.to(I64) * job.height * job.width * job.channels, corners


def _bin_span(first: Term, last: Term, index: Term, bins: Term, size: Term) -> list[Term]:
    step = (last - first + 1).at_least(1) / bins.to(F32)
    edges = (index.to(F32) * step).intrinsic("floor") + first, ((index + 1).to(F32) * step).intrinsic("ceil") + first
    return [(edge > 0).select(edge, 0).at_most(size.to(F32)).to(I64).at_most(size) for edge in edges]


def pool_regions(code: Code) -> None:
    """An empty bin gives 0, and a NaN wins over numbers."""
    job, _, _ = code.task(_Regions)
    for bin_row in code.range(*job.bin_rows):
        region, row = divmod(bin_row, job.down)
        record = job.regions + region * 5
        image, corners = _image_and_corners(code, job, record[0], record + 1)
        left, top, right, bottom = ((x + (x < 0).select(x.like(-0.5), 0.5)).intrinsic("trunc") for x in corners)
        first_row, end_row = _bin_span(top, bottom, row, job.down, job.height)
        for column in code.range(job.across):
            first, end = _bin_span(left, right, column, job.across, job.width)
            target = job.out + (bin_row * job.across + column) * job.channels
            start = ((first_row < end_row) & (first < end)).select(code.vector(-math.inf), 0)
            for at in code.vectors(job.channels):
                target[at] = start
            for y in code.range(first_row, end_row):
                for x in code.range(first, end):
                    pixel = image + (y * job.width + x) * job.channels
                    for at in code.vectors(job.channels):
                        value = pixel[at]
                        target[at] = value.differs(value).select(value, target[at].at_least(value))


def _taps(code: Code, start: Term, step: Term, count: Term, size: Term) -> Iterator[list[tuple[Term, Term]]]:
    """A loop over a bin's samples on one axis. For each that is in the image: its two pixels, with their weights."""
    for sample in code.range(count):
        place = start + (sample.to(F32) + 0.5) * step / count.to(F32)
        with code.when((place >= -1) & (place <= size.to(F32))):
            place = place.at_least(0).at_most((size - 1).to(F32))
            below = place.intrinsic("floor")
            shares = enumerate((1 - (place - below), place - below))
            yield [((below.to(I64) + side).at_most(size - 1), share / count.to(F32)) for side, share in shares]


def align_regions(code: Code, is_shifted: bool) -> None:
    job, _, _ = code.task(_Regions)

    def bins_along(first: Term, last: Term, bins: Term) -> tuple[Term, Term, Term]:
        first, last = (first - 0.5, last - 0.5) if is_shifted else (first, last)
        step = (last - first if is_shifted else (last - first).at_least(1)) / bins.to(F32)
        count = (job.samples > 0).select(job.samples.to(F32), step.intrinsic("ceil").at_least(0))
        with code.when(count > MOST_SAMPLES):
            code.leave(1)
        return first, step, count.to(I64)

    for bin_row in code.range(*job.bin_rows):
        region, row = divmod(bin_row, job.down)
        image, corners = _image_and_corners(code, job, job.owners[region], job.regions + region * 4)
        left, bin_width, columns = bins_along(corners[0], corners[2], job.across)
        top, bin_height, rows = bins_along(corners[1], corners[3], job.down)
        for column in code.range(job.across):
            target = job.out + (bin_row * job.across + column) * job.channels
            for at in code.vectors(job.channels):
                target[at] = code.vector(0.0)
            for vertical in _taps(code, top + row.to(F32) * bin_height, bin_height, rows, job.height):
                for horizontal in _taps(code, left + column.to(F32) * bin_width, bin_width, columns, job.width):
                    pixels = [
                        (image + (y * job.width + x) * job.channels, down * across)
                        for y, down in vertical
                        for x, across in horizontal
                    ]
                    for at in code.vectors(job.channels):
                        total = target[at]
                        for pixel, weight in pixels:
                            total = pixel[at].times_plus(weight, total)
                        target[at] = total


class RegionPool(Kernel):
    """MaxRoiPool, and RoiAlign that averages."""

    name = "region pool"

    def __init__(self, node: Node, store: Store) -> None:
        super().__init__(node, store)
        self._data, self._regions = required(input_at(node, 0)), required(input_at(node, 1))
        require_float32(self._data, self._regions)
        attributes, self._lanes = node.op.attributes, store.machine.lanes
        self._failure = "a region's batch index is out of range, or it has a corner that is not finite"
        self._owners = required(input_at(node, 2)) if node.op.type == "RoiAlign" else None
        if self._owners is None:
            self._bins = tuple(attributes.get("pooled_shape", ()))
            self._routine = store.routine(pool_regions)
        else:
            mode = attributes.get("mode", "avg")
            transformation = attributes.get("coordinate_transformation_mode", "half_pixel")
            if mode != "avg" or transformation not in ("half_pixel", "output_half_pixel"):
                raise Declined(f"the mode is {mode}, with {transformation} coordinates")
            self._bins = attributes.get("output_height", 1), attributes.get("output_width", 1)
            self._routine = store.routine(align_regions, transformation == "half_pixel")
            self._failure += ", or it is too large to sample"
        if len(self._bins) != 2 or min(self._bins) < 1:
            raise Declined(f"the output size is {self._bins}")

    def plan(self, planner: Planner) -> Mapping[Value, Tensor]:
        data, regions = planner.tensor(self._data), planner.dense(self._regions)
        (images, channels, height, width), (count, numbers) = data.shape, regions.shape
        owners = None if self._owners is None else planner.dense(self._owners)
        if numbers != (5 if owners is None else 4) or (owners is not None and owners.shape != (count,)):
            raise ValueError("the regions do not fit")
        output = planner.allocate((count, channels, *self._bins), data.dtype, _ORDER)
        job = _Regions(
            x=planner.arranged(data, _ORDER),
            images=images,
            height=height,
            width=width,
            channels=channels,
            regions=regions,
            owners=owners,
            scale=self.node.op.attributes.get("spatial_scale", 1.0),
            samples=self.node.op.attributes.get("sampling_ratio", 0),
            down=self._bins[0],
            across=self._bins[1],
            out=output,
            bin_rows=count * self._bins[0],
        )
        cycles = count * math.prod(self._bins) * _TYPICAL_TAPS * (8 + 2 * channels // self._lanes)
        planner.call(job.call(self._routine, cycles=cycles, threads=planner.threads, failure=self._failure))
        return {required(self.node.outputs[0]): output}
