"""Combines a box of input pixels into each output pixel. Pools, reductions and resizing differ only in their tables."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from graphweld.kernels.arguments import Arguments, Input, Integer, Table
from graphweld.kernels.formulas.emit import Lanes
from graphweld.kernels.formulas.expression import Expression
from graphweld.kernels.kernel import Planner, Word, task_count
from graphweld.kernels.language import F32, I8, I32, Code, Pointer, Term
from graphweld.kernels.memory import divide_up, round_up
from graphweld.kernels.store import Store
from graphweld.kernels.tensors import Tensor

MAXIMUM, MINIMUM, MEAN, SUM, SQUARES, WEIGHTED = "maximum", "minimum", "mean", "sum", "squares", "weighted"
AXES = 3
# This many vectors share one walk over the taps.
_SIDE_BY_SIDE = 4


class Spans(NamedTuple):
    """Along one axis, output `i` reads `counts[i]` taps. They start at `offsets[i]` and lie `step` bytes apart."""

    offsets: np.ndarray
    counts: np.ndarray | int
    step: int = 0
    divisors: np.ndarray | int = 1
    weights: np.ndarray | None = None  # a row for each output

    @classmethod
    def unchanged(cls, size: int, stride: int) -> "Spans":
        return cls(np.arange(size) * stride, 1)


class _Job(Arguments):
    source: Input
    image_stride: Integer
    zero_point: Input
    pixels: Integer
    pixel_step: Integer
    channels: Integer
    channel_step: Integer
    channel_parts: Integer
    axes: Table  # an `_Axis` for each
    epilogue: Table


class _Axis(Arguments):
    outputs: Integer
    step: Integer
    spans: Input  # a `_Span` for each output
    pitch: Integer


class _Span(Arguments):
    """Followed by the weights of its taps."""

    offset: Integer
    taps: Integer
    divisor: Integer


def load_floats(source: Pointer, lanes: int, dtype: str, zero_point: Term, mask: Term | None) -> Term:
    """8-bit values lose their zero point, but are not scaled."""
    loaded = source.load(lanes, mask)
    return loaded if dtype == "float32" else (loaded.to(I32, dtype == "uint8") - zero_point).to(F32)


def sample_pixels(code: Code, method: str, dtype: str, epilogue: Expression | None) -> None:
    """Without an epilogue, values keep their type, and the table has only the output's address and pitch."""
    job, task, _ = code.task(_Job)
    axes = [code.read(_Axis, job.axes + _Axis.word_count() * index) for index in range(AXES)]
    pixel = _Pixel(code, method, dtype, epilogue, job)
    part, channel_part = divmod(task, job.channel_parts)
    low = channel_part * job.channel_step
    high, end = (low + job.channel_step).at_most(job.channels), ((part + 1) * job.pixel_step).at_most(job.pixels)
    number, span = code.variable(part * job.pixel_step), _SIDE_BY_SIDE * pixel.lanes
    whole = low + ((high - low) & -span)
    with code.loop() as go_on_if:
        first = number.get()
        go_on_if(first < end)
        line, left = divmod(first, axes[2].outputs)
        plane, y = divmod(line, axes[1].outputs)
        image, z = divmod(plane, axes[0].outputs)
        count = (axes[2].outputs - left).at_most(end - first)
        for index in code.range(count):
            records = [axis.spans + at * axis.pitch for axis, at in zip(axes, (z, y, left + index), strict=True)]
            pixel.move(job.source + image * job.image_stride, axes, records, first + index)
            for channel in code.range(low, whole, span):
                pixel.emit(channel, _SIDE_BY_SIDE, None)
            for offset, mask in code.vectors(high - whole, pixel.lanes):
                pixel.emit(whole + offset, 1, mask)
        number.set(first + count)


class _Pixel:
    def __init__(self, code: Code, method: str, dtype: str, epilogue: Expression | None, job: _Job) -> None:
        self.code, self.method, self.dtype = code, method, dtype
        self.element = F32 if dtype == "float32" else I8
        self.epilogue = None if epilogue is None else Lanes(code, epilogue, job.epilogue)
        self.in_bytes = self.element == I8 and epilogue is None
        self.lanes = code.lanes * (4 if self.in_bytes else 1)
        self.output, self.pitch = job.epilogue[0], job.epilogue[1]
        self.zero_point = code.integer(0)
        if self.element == I8 and not self.in_bytes:
            self.zero_point = job.zero_point[0].to(I32, dtype == "uint8")

    def move(self, image: Pointer, axes: Sequence[_Axis], records: Sequence[Pointer], number: Term) -> None:
        self.axes, self.number = axes, number
        self.spans = [self.code.read(_Span, record) for record in records]
        self.weights = [(record + 8 * _Span.word_count()).of(F32) for record in records]
        self.corner = (image + sum(span.offset for span in self.spans)).of(self.element)

    def emit(self, channel: Term, vectors: int, mask: Term | None) -> None:
        code, lanes = self.code, self.lanes
        totals = [code.variable(self._start()) for _ in range(vectors)]
        for source, weight in self._taps(self.corner + channel):
            for index, total in enumerate(totals):
                total.set(self._combine(total.get(), self._load(source + index * lanes, mask), weight))
        divisor = (self.spans[0].divisor * self.spans[1].divisor * self.spans[2].divisor).to(F32)
        for index, total in enumerate(totals):
            result, column = total / divisor if self.method == MEAN else total.get(), channel + index * lanes
            if self.epilogue is None:
                (Pointer.at(self.output + self.number * self.pitch, self.element) + column).store(result, mask)
            else:
                self.epilogue.at_row(self.number).finish(result, column, mask)

    def _taps(self, corner: Pointer) -> Iterator[tuple[Pointer, Term | None]]:
        (deep, high, wide), weights = self.axes, self.weights
        for z in self.code.range(self.spans[0].taps):
            for y in self.code.range(self.spans[1].taps):
                for x in self.code.range(self.spans[2].taps):
                    weight = weights[0][z] * weights[1][y] * weights[2][x] if self.method == WEIGHTED else None
                    yield corner.plus_bytes(z * deep.step + y * high.step + x * wide.step), weight

    def _start(self) -> Term:
        if self.in_bytes:
            return self.code.integer(-128 if self.dtype == "int8" else 0, I8).splat(self.lanes)
        return self.code.vector({MAXIMUM: -math.inf, MINIMUM: math.inf}.get(self.method, 0.0))

    def _load(self, source: Pointer, mask: Term | None) -> Term:
        if self.in_bytes:
            return source.load(self.lanes, mask)
        return load_floats(source, self.lanes, self.dtype, self.zero_point, mask)

    def _combine(self, total: Term, value: Term, weight: Term | None) -> Term:
        if self.in_bytes:
            return total.intrinsic("smax" if self.dtype == "int8" else "umax", value)
        if self.method in (MAXIMUM, MINIMUM):
            extreme = total.at_least(value) if self.method == MAXIMUM else total.at_most(value)
            return value.equals(value).select(extreme, value)
        weight = value if self.method == SQUARES else weight
        return total + value if weight is None else value.times_plus(weight, total)


class Sampler:
    """Without an epilogue, 8-bit input allows only `MAXIMUM`."""

    def __init__(self, store: Store, method: str, dtype: np.dtype, epilogue: Expression | None = None) -> None:
        self._routine = store.routine(sample_pixels, method, dtype.name, epilogue)
        self._lanes = store.machine.lanes * (4 // dtype.itemsize if epilogue is None else 1)

    def plan(
        self,
        planner: Planner,
        source: Tensor,
        spans: Sequence[Spans],
        output: Tensor,
        channels: int,
        table: Sequence[Word] = (),
        zero_point: Tensor | None = None,
    ) -> None:
        """The first axis of `source` runs over images. `output` is dense in the order: image, `spans`, channel."""
        spans = [Spans.unchanged(1, 0)] * (AXES - len(spans)) + list(spans)
        records = [_records(axis) for axis in spans]
        pixels, taps = output.size // channels, math.prod(float(np.mean(axis.counts)) for axis in spans)
        cycles = pixels * (12 + (taps + 2) * 2 * divide_up(channels, self._lanes))
        wanted = task_count(planner.threads, cycles, output.size)
        pixel_step = divide_up(pixels, wanted)
        parts = divide_up(pixels, pixel_step)
        channel_step = round_up(divide_up(channels, max(wanted // parts, 1)), _SIDE_BY_SIDE * self._lanes)
        channel_parts = divide_up(channels, channel_step)
        axes = [
            _Axis(outputs=len(array), step=axis.step, spans=planner.constant(array), pitch=array.strides[0])
            for axis, array in zip(spans, records, strict=True)
        ]
        job = _Job(
            source=source,
            image_stride=source.strides[0],
            zero_point=zero_point,
            pixels=pixels,
            pixel_step=pixel_step,
            channels=channels,
            channel_step=channel_step,
            channel_parts=channel_parts,
            axes=[word for axis in axes for word in axis.words()],
            epilogue=table or (output, channels * output.dtype.itemsize),
        )
        planner.call(job.call(self._routine, cycles=cycles, tasks=parts * channel_parts, writes=[output]))


def _records(spans: Spans) -> np.ndarray:
    weights = np.ones((1, 1)) if spans.weights is None else spans.weights
    fields = _Span.word_count()
    records = np.zeros((len(spans.offsets), fields + (weights.shape[1] + 1) // 2), np.int64)
    records[:, 0], records[:, 1], records[:, 2] = spans.offsets, spans.counts, spans.divisors
    records.view(np.float32)[:, 2 * fields : 2 * fields + weights.shape[1]] = weights
    return records


def with_dense_channels(planner: Planner, tensor: Tensor, order: Sequence[int]) -> Tensor:
    """The channels are the last axis of `order`."""
    is_dense = tensor.shape[order[-1]] == 1 or tensor.strides[order[-1]] == tensor.dtype.itemsize
    return tensor if is_dense else planner.arranged(tensor, order)
