"""A 1-D or 2-D convolution of a few channels, such as a network's first. It reads planes of pixels as they come."""

import math
from collections.abc import Mapping

import numpy as np

from graphweld.kernels.arguments import Arguments, Function, Input, Integer, Output, Table
from graphweld.kernels.kernel import NotApplicable, Planner, task_count
from graphweld.kernels.language import F32, Code
from graphweld.kernels.memory import CACHE_LINE, divide_up, even_step, round_up
from graphweld.kernels.nodes import Node, Value
from graphweld.kernels.products.convolution import ConvLayer
from graphweld.kernels.products.multiplier import odd_pitch
from graphweld.kernels.products.tiles import WORD
from graphweld.kernels.spatial.direct import Direct, is_small
from graphweld.kernels.spatial.pools import require_modest
from graphweld.kernels.spatial.small_products import RowBlock
from graphweld.kernels.store import Store
from graphweld.kernels.tensors import Tensor
from graphweld.operators.windows import resolve_window

# ResNet's first layer, with 9408 weights, takes a fifth less time than with packed windows.
_MOST_CHANNELS, _MOST_WEIGHTS = 4, 16384
# From this many terms on, packing windows for bfloat16 repays itself: a 7x7 stem takes 1.05 ms instead of 1.35.
_BF16_DEPTH = 100
# A long line is cut into pieces of about this many pixels, whose inputs stay in the first-level cache.
_PIECE = 224


class _Lines(Arguments):
    """Along a row of the input, sizes count floats."""

    routine: Function
    source: Input[np.float32]
    output: Output
    image_stride: Integer
    planes: Integer
    plane_stride: Integer
    kernel_rows: Integer
    height: Integer
    row_stride: Integer
    row_step: Integer
    row_pad: Integer
    row_dilation: Integer
    length: Integer
    step: Integer
    pad: Integer
    span: Integer  # what a piece reads of a row
    pitch: Integer  # of those in the scratch
    output_height: Integer
    output_width: Integer
    piece: Integer
    pieces: Integer  # in a line
    total: Integer
    tasks: Integer
    product: Table


def convolve_lines(code: Code) -> None:
    """Copies the rows under a piece of a line to the scratch, with their padding, and multiplies them there."""
    job, task, scratch = code.task(_Lines)
    rows = scratch + CACHE_LINE
    for number in code.range(task * job.total // job.tasks, (task + 1) * job.total // job.tasks):
        line, piece = divmod(number, job.pieces)
        image, y = divmod(line, job.output_height)
        left = piece * job.piece * job.step - job.pad
        low = (-left).at_least(0)
        for row in code.range(job.kernel_rows):
            height = y * job.row_step - job.row_pad + row * job.row_dilation
            end = ((height >= 0) & (height < job.height)).select((job.length - left).at_most(job.span), 0)
            for plane in code.range(job.planes):
                start = image * job.image_stride + plane * job.plane_stride + height * job.row_stride
                source = job.source.plus_bytes(start) + left
                target = (rows + (row * job.planes + plane) * job.pitch).of(F32)
                for at in code.range(0, job.span, code.lanes):
                    (source + at).plus_bytes(job.row_step * job.row_stride).prefetch()
                    for is_whole in code.either((low <= at) & (at + code.lanes <= end)):
                        mask = None if is_whole else code.lanes_below(end - at) & ~code.lanes_below(low - at)
                        (target + at).store((source + at).load(code.lanes, mask))
        first, count = piece * job.piece, (job.output_width - piece * job.piece).at_most(job.piece)
        block = RowBlock(
            product=job.product, left=rows, output=job.output, first_row=line * job.output_width + first, rows=count
        )
        code.call(job.routine, *block.words())


class Stem(Direct):
    name = "direct convolution f32"

    def __init__(self, node: Node, store: Store) -> None:
        layer = ConvLayer(node)
        if not is_small(layer, _MOST_WEIGHTS) or layer.group_channels > _MOST_CHANNELS or len(layer.kernel) > 2:
            raise NotApplicable(
                f"it is not a float convolution of at most {_MOST_CHANNELS} channels and two axes, with few weights"
            )
        if max((*layer.attributes.get("strides", ()), *layer.attributes.get("dilations", ()), 1)) > 64:
            raise NotApplicable("with so large a stride or dilation, most of what is copied would go unread")
        depth = layer.group_channels * math.prod(layer.kernel)
        if depth >= _BF16_DEPTH and layer.microkernel(store, depth, layer.filters).rounds_to_bfloat16:
            raise NotApplicable("the bfloat16 product is faster")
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
        kernel_rows, rows, row_stride, row_step, row_pad, row_dilation = down
        height, length = (1, *window.output_shape)[-2:]
        piece = min(round_up(even_step(length, _PIECE), self.tile.rows), length)
        span = ((piece - 1) * step + (taps - 1) * dilation + 1) * pixel
        pitch, pieces = odd_pitch(span * WORD), divide_up(length, piece)
        row, tap, channel = np.ogrid[:kernel_rows, :taps, :channels]
        offsets = (row * planes + channel // pixel) * (pitch // WORD) + tap * dilation * pixel + channel % pixel
        total, cycles = data.shape[0] * height * pieces, self.cycles(output.size // layer.filters)
        tasks = task_count(planner.threads, cycles, total)
        job = _Lines(
            routine=self.routine,
            source=data,
            output=output,
            image_stride=data.strides[0],
            planes=planes,
            plane_stride=data.strides[1],
            kernel_rows=kernel_rows,
            height=rows,
            row_stride=row_stride,
            row_step=row_step,
            row_pad=row_pad,
            row_dilation=row_dilation,
            length=width * pixel,
            step=step * pixel,
            pad=pad * pixel,
            span=span,
            pitch=pitch,
            output_height=height,
            output_width=length,
            piece=piece,
            pieces=pieces,
            total=total,
            tasks=tasks,
            product=self.record(step * pixel * WORD, table, planner.constant(offsets.astype(np.int64))),
        )
        scratch = CACHE_LINE + kernel_rows * planes * pitch
        planner.call(job.call(self._lines, cycles=cycles, tasks=tasks, scratch=scratch))
        return {self.formula.outputs[0]: output}
