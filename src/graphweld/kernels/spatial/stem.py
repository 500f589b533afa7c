"""A 1-D or 2-D convolution of a few channels, such as a network's first. It reads planes of pixels as they come."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from graphweld.kernels.kernel import Call, Declined, Planner, task_count
from graphweld.kernels.language import F32, Code, Pointer
from graphweld.kernels.memory import CACHE_LINE, divide_up, even_step, round_up
from graphweld.kernels.nodes import Node, Value
from graphweld.kernels.products.convolution import ConvLayer
from graphweld.kernels.products.multiplier import odd_pitch
from graphweld.kernels.products.tiles import BF16, WORD
from graphweld.kernels.spatial.direct import Direct, is_small
from graphweld.kernels.spatial.pools import require_modest
from graphweld.kernels.store import Store
from graphweld.kernels.tensors import Tensor
from graphweld.operators.windows import resolve_window

# ResNet's first layer, with 9408 weights, takes a fifth less time than with packed windows.
_MOST_CHANNELS, _MOST_WEIGHTS = 4, 16384
# From this many terms on, packing windows for bfloat16 repays itself: a 7x7 stem takes 1.05 ms instead of 1.35.
_BF16_DEPTH = 100
# A long line is cut into pieces of about this many pixels, whose inputs stay in the first-level cache.
_PIECE = 224


class _Lines(NamedTuple):
    """Followed by `SmallProduct`. Along a row of the input, sizes count floats."""

    routine: Any
    source: Any
    output: Any
    image_stride: Any
    planes: Any
    plane_stride: Any
    kernel_rows: Any
    height: Any
    row_stride: Any
    row_step: Any
    row_pad: Any
    row_dilation: Any
    length: Any
    step: Any
    pad: Any
    span: Any  # what a piece reads of a row
    pitch: Any  # of those in the scratch
    output_height: Any
    output_width: Any
    piece: Any
    pieces: Any  # in a line
    total: Any
    tasks: Any


def convolve_lines(code: Code) -> None:
    """Copies the rows under a piece of a line to the scratch, with their padding, and multiplies them there."""
    arguments, task, scratch = code.parameters(3)
    job, rows = code.read(_Lines, arguments), scratch + CACHE_LINE
    for number in code.range(task * job.total // job.tasks, (task + 1) * job.total // job.tasks):
        line, piece = divmod(number, job.pieces)
        image, y = divmod(line, job.output_height)
        left = piece * job.piece * job.step - job.pad
        low = (-left).at_least(0)
        for row in code.range(job.kernel_rows):
            height = y * job.row_step - job.row_pad + row * job.row_dilation
            end = ((height >= 0) & (height < job.height)).select((job.length - left).at_most(job.span), 0)
            for plane in code.range(job.planes):
                start = job.source + image * job.image_stride + plane * job.plane_stride + height * job.row_stride
                source = Pointer.at(start, F32) + left
                target = Pointer.at(rows + (row * job.planes + plane) * job.pitch, F32)
                for at in code.range(0, job.span, code.lanes):
                    (source + at).plus_bytes(job.row_step * job.row_stride).prefetch()
                    for is_whole in code.either((low <= at) & (at + code.lanes <= end)):
                        mask = None if is_whole else code.lanes_below(end - at) & ~code.lanes_below(low - at)
                        (target + at).store((source + at).load(code.lanes, mask))
        first, count = piece * job.piece, (job.output_width - piece * job.piece).at_most(job.piece)
        code.call(job.routine, arguments + 8 * len(job), rows, job.output, line * job.output_width + first, count)


class Stem(Direct):
    name = "direct convolution f32"

    def __init__(self, node: Node, store: Store) -> None:
        layer = ConvLayer(node)
        if not is_small(layer, _MOST_WEIGHTS) or layer.group_channels > _MOST_CHANNELS or len(layer.kernel) > 2:
            raise Declined("")
        if max((*layer.attributes.get("strides", ()), *layer.attributes.get("dilations", ()), 1)) > 64:
            raise Declined("")  # most of what is copied would go unread
        depth = layer.group_channels * math.prod(layer.kernel)
        if depth >= _BF16_DEPTH and layer.arithmetic(store, depth, layer.filters) == BF16:
            raise Declined("")
        super().__init__(layer, store, has_offsets=True)
        self._lines = store.routine(convolve_lines)

    def plan(self, planner: Planner) -> Mapping[Value, Tensor]:
        layer, data, channels = self.layer, planner.tensor(self.layer.data.stored), self.layer.group_channels
        if len(data.shape) != len(layer.order) or data.shape[1] != channels:
            raise ValueError("the input does not fit the weights")
        window = resolve_window(layer.attributes, data.shape[2:], layer.kernel)
        require_modest(window)
        table, output = self.formula.epilogue(
            planner, (data.shape[0], layer.filters, *window.output_shape), layer.order
        )
        is_interleaved = data.strides[1] == WORD and data.strides[-1] == channels * WORD
        if not is_interleaved and not data.has_dense_rows():
            data = planner.arranged(data)
        planes, pixel = (1, channels) if is_interleaved else (channels, 1)
        axes = layer.kernel, data.shape[2:], data.strides[2:], window.strides, window.pads_begin, window.dilations
        down, (taps, width, _, step, pad, dilation) = [(1, 1, 0, 1, 0, 1), *zip(*axes, strict=True)][-2:]
        height, length = (1, *window.output_shape)[-2:]
        piece = min(round_up(even_step(length, _PIECE), self.tile.rows), length)
        span = ((piece - 1) * step + (taps - 1) * dilation + 1) * pixel
        pitch, pieces = odd_pitch(span * WORD), divide_up(length, piece)
        row, tap, channel = np.ogrid[: down[0], :taps, :channels]
        offsets = (row * planes + channel // pixel) * (pitch // WORD) + tap * dilation * pixel + channel % pixel
        total, cycles = data.shape[0] * height * pieces, self.cycles(output.size // layer.filters)
        tasks = task_count(planner.threads, cycles, total)
        source = data, output, data.strides[0], planes, data.strides[1], *down
        across = width * pixel, step * pixel, pad * pixel, span, pitch
        words = [*_Lines._make((self.routine, *source, *across, height, length, piece, pieces, total, tasks))]
        words += [*self.record(step * pixel * WORD, planner.constant(offsets.astype(np.int64))), *table]
        planner.call(Call(self._lines, words, [output], tasks, cycles, CACHE_LINE + down[0] * planes * pitch))
        return {self.formula.outputs[0]: output}
