"""The loop of Winograd's 3x3 convolution: transform a block of tiles, multiply, and transform back, all in cache.

The transforms would spread an outlier's rounding error, or a NaN, over its tile. Such a tile is computed directly.
"""

import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np

from graphweld.kernels.arguments import Arguments, Function, Input, Integer, Table
from graphweld.kernels.formulas.emit import Lanes
from graphweld.kernels.formulas.expression import Expression
from graphweld.kernels.language import F32, I8, I32, I64, Code, Pointer, Term
from graphweld.kernels.memory import CACHE_LINE
from graphweld.kernels.microkernels.microkernel import Microkernel
from graphweld.kernels.products.panels import panel_at
from graphweld.kernels.products.rows import RowBlock, Rows, plain_rows
from graphweld.kernels.products.tiles import TILE_ROWS, WORD, Tile, prefetch_step, tiles_of
from graphweld.kernels.products.winograd_transforms import backward, both_ways, forward, recover_taps

# The most that a tile's sum of squares may exceed that of 2x2 pixels in any of its windows. It is 9 times in an even
# image. At the limit, the error is about 2e-5 of a usual output.
_MOST_CONTRAST = 512.0
# The recovered taps of this many channels stay in the first-level cache.
_DIRECT_CHANNELS = 32


class Tiling(Arguments):
    image: Input[np.float32]
    image_stride: Integer
    row_stride: Integer
    pixel_stride: Integer
    height: Integer
    width: Integer
    top: Integer
    left: Integer
    out_height: Integer
    out_width: Integer
    tiles_down: Integer
    tiles_across: Integer
    tiles: Integer
    block_tiles: Integer
    parts: Integer
    channels: Integer
    depth: Integer  # of a matrix, in words
    panels: Integer
    narrow: Integer
    wide: Integer
    zeros: Input[np.float32]  # a pixel of padding
    weights: Input  # a matrix for each position
    gains: Input[np.float32]  # how much the square of each channel counts
    forward: Function
    narrow_rows: Function  # rounds the transformed tiles to bfloat16 in place, or is 0
    backward: Function
    direct: Function
    pitch: Integer  # of a transformed tile's channels at one position
    plane: Integer  # from one position of the transformed tiles to the next
    sums_plane: Integer
    sums_at: Integer
    flags_at: Integer  # a byte for each tile, which says whether to compute it directly
    multiply: Table  # four tile routines
    epilogue: Table


def _corner(job: Tiling, tile: Term, side: int) -> tuple[Term, Term, Term]:
    """The image, row and column of a tile's first output."""
    line, across = divmod(tile, job.tiles_across)
    image, down = divmod(line, job.tiles_down)
    return image, down * side, across * side


def _find_pixels(code: Code, job: Tiling, tile: Term, side: int) -> Callable[[Term | int, int], Pointer]:
    """Gives the address of each input pixel of a tile, by its row and column."""
    size, (image, top, left) = side + 2, _corner(job, tile, side)
    pixels = code.stack(I64, size * size)
    for row in code.range(size):
        y = top - job.top + row
        start = job.image.address + image * job.image_stride + y * job.row_stride
        for column in range(size):
            x = left - job.left + column
            inside = (y >= 0) & (y < job.height) & (x >= 0) & (x < job.width)
            pixels[row * size + column] = inside.select(start + x * job.pixel_stride, job.zeros.address)
    return lambda y, x: Pointer.at(pixels[y * size + x], F32)


class _Contrast:
    """Sums the squares of a tile. Each window of F(4x4) holds one quarter of the inner 4x4 pixels, so these are apart.

    F(2x2) never mixes a pixel into an output whose window lacks it, but would turn an infinity into a NaN.
    """

    def __init__(self, code: Code, side: int) -> None:
        self._quarters = [(0, 0), (0, 1), (1, 0), (1, 1)] if side == 4 else []
        self._sums = {part: code.variable(code.vector(0.0)) for part in (None, *self._quarters)}
        self._squares: dict[tuple[int, int] | None, Term] = {}

    def add(self, y: int, x: int, value: Term) -> Term:
        quarter = (y - 1) // 2, (x - 1) // 2
        part = quarter if quarter in self._quarters else None
        self._squares[part] = value.times_plus(value, self._squares[part]) if part in self._squares else value * value
        return value

    def weigh(self, gains: Term) -> None:
        """Ends a vector of channels."""
        for part, total in self._sums.items():
            total.set(self._squares.pop(part).times_plus(gains, total))

    def is_too_high(self, rows: Term, columns: Term) -> Term:
        """Only this many rows and columns of outputs are in the image."""
        whole = sum((self._sums[part] for part in self._quarters), self._sums[None].get()).fold(Term.__add__).lane(0)
        result = ~(whole < math.inf)
        for y, x in self._quarters:
            least = self._sums[y, x].get().fold(Term.__add__).lane(0)
            result |= (least * _MOST_CONTRAST < whole) & (rows > 2 * y) & (columns > 2 * x)
        return result


def transform_inputs(code: Code, side: int) -> None:
    arguments, first, count, target, flags = code.parameters(5)
    job, size = code.read(Tiling, arguments), side + 2

    def transform(pixel: Callable[[Term | int, int], Pointer], contrast: _Contrast, out: Pointer, at: Term) -> None:
        def read(y: int, x: int) -> Term:
            return contrast.add(y, x, (pixel(y, x) + at).load(code.lanes))

        both_ways(forward, size, read, lambda y, x, value: out.plus_bytes(job.plane * (y * size + x)).store(value))
        contrast.weigh((job.gains + at).load(code.lanes))

    for index in code.range(count):
        pixel, contrast = _find_pixels(code, job, first + index, side), _Contrast(code, side)
        for at in code.range(0, job.channels, code.lanes):
            transform(pixel, contrast, Pointer.at(target + index * job.pitch, F32) + at, at)
        _, top, left = _corner(job, first + index, side)
        Pointer.at(flags)[index] = contrast.is_too_high(job.out_height - top, job.out_width - left).to(I8)


def convolve_directly(code: Code, side: int, is_bf16: bool) -> None:
    """One tile and one panel. The results of a pixel take four vectors."""
    arguments, tile, column, width, results = code.parameters(5)
    job, lanes = code.read(Tiling, arguments), code.lanes
    pixel, matrix = _find_pixels(code, job, tile, side), (job.panels * job.narrow + job.wide) * lanes * job.depth

    def taps(channel: Term, at: Term) -> list[list[Term]]:
        start = job.weights.of(I32) + (column * job.depth + (channel >> int(is_bf16)) * width + at)

        def read(position: int) -> Term:
            words = (start + matrix * position).load(lanes)
            return ((words >> (channel & 1) * 16) << 16 if is_bf16 else words).reinterpret(F32)

        return recover_taps(side, read)

    recovered = code.stack(F32, _DIRECT_CHANNELS * 9 * lanes)
    for at in code.range(0, width, lanes):
        out = Pointer.at(results, F32) + at
        for place in range(side * side):
            (out + place * 4 * lanes).store(code.vector(0.0))
        for first in code.range(0, job.channels, _DIRECT_CHANNELS):
            count = (job.channels - first).at_most(_DIRECT_CHANNELS)
            for channel in code.range(count):
                for tap, weight in enumerate(itertools.chain(*taps(first + channel, at))):
                    (recovered + (channel * 9 + tap) * lanes).store(weight)
            for top in code.range(0, side, 2):
                for down in code.range(3):
                    rows = [[pixel(top + down + y, x) + first for x in range(side + 2)] for y in range(2)]
                    _add_row_of_taps(code, rows, recovered + down * (3 * lanes), count, out + top * (side * 4 * lanes))


def _add_row_of_taps(
    code: Code, rows: Sequence[Sequence[Pointer]], taps: Pointer, channels: Term, out: Pointer
) -> None:
    """Two rows of outputs at a time leave registers for the taps."""
    lanes, side = code.lanes, len(rows[0]) - 2
    places = {(y, x): out + (y * side + x) * 4 * lanes for y in range(len(rows)) for x in range(side)}
    sums = {key: code.variable(place.load(lanes)) for key, place in places.items()}
    for channel in code.range(channels):
        weights = [(taps + (channel * 9 + tap) * lanes).load(lanes) for tap in range(3)]
        for (y, x), total in sums.items():
            for tap, weight in enumerate(weights):
                total.set(weight.times_plus(rows[y][x + tap][channel], total))
    for key, place in places.items():
        place.store(sums[key].get())


def transform_outputs(code: Code, side: int, epilogue: Expression) -> None:
    arguments, first, count, sums, column, width, flags = code.parameters(7)
    job, size, lanes = code.read(Tiling, arguments), side + 2, code.lanes
    finisher = Lanes(code, epilogue, job.epilogue)
    results = code.stack(F32, side * side * 4 * lanes)

    def transform(source: Pointer, at: Term) -> None:
        def read(y: int, x: int) -> Term:
            return (source + at).plus_bytes(job.sums_plane * (y * size + x)).load(lanes)

        both_ways(backward, size, read, lambda y, x, value: (results + at + (y * side + x) * 4 * lanes).store(value))

    for index in code.range(count):
        for at in code.range(0, width, lanes):
            transform(Pointer.at(sums, F32) + index * width, at)
        with code.when(Pointer.at(flags)[index].differs(0)):
            code.call(job.direct, arguments, first + index, column, width, results)
        image, top, left = _corner(job, first + index, side)
        for y in code.range((job.out_height - top).at_most(side)):
            for x in code.range((job.out_width - left).at_most(side)):
                pixel = finisher.at_row((image * job.out_height + top + y) * job.out_width + left + x)
                for at in code.range(0, width, lanes):
                    pixel.finish((results + ((y * side + x) * (4 * lanes) + at)).load(lanes), column + at)


def convolve_tiles(code: Code, side: int, kernel: Microkernel) -> None:
    arguments, task, scratch = code.parameters(3)
    job = code.read(Tiling, arguments)
    positions, state, lanes = (side + 2) ** 2, Pointer.at(scratch, I64), code.lanes
    inputs, sums, flags = scratch + CACHE_LINE, scratch + job.sums_at, scratch + job.flags_at
    block, part = divmod(task, job.parts)
    first = block * job.block_tiles
    count = (job.tiles - first).at_most(job.block_tiles)

    with code.when(state[0].differs(block)):
        state[0] = block
        code.call(job.forward, arguments, first, count, inputs, flags)
        record = code.stack(I64, Rows.word_count())
        for position in code.range(job.narrow_rows.differs(0).select(positions, 0)):
            plane = inputs + position * job.plane
            for index, word in enumerate(plain_rows(plane, job.pitch, job.channels).words()):
                record[index] = word
            in_place = RowBlock(
                source=record,
                offset=0,
                first=0,
                count=count,
                target=plane,
                pitch=job.pitch,
                terms=None,
                spare=None,
                unbalanced=0,
            )
            code.call(job.narrow_rows, *in_place.words())

    zeros, all_columns = code.zeros(4), (job.panels * job.narrow + job.wide) * lanes
    for panel in code.range(part * job.panels // job.parts, (part + 1) * job.panels // job.parts):
        column, vectors = panel_at(code, panel, job.narrow, job.wide)
        width = vectors * lanes
        routine, pitch = job.multiply[vectors - 1], width * WORD
        step = prefetch_step(kernel, pitch, (count + (TILE_ROWS - 1)) // TILE_ROWS)
        for position in code.range(positions):
            place = position * all_columns + column
            following = (position < positions - 1).select(place + all_columns, (column + width) % all_columns)
            ahead = code.variable(job.weights.address + following * job.depth * WORD)
            for row, rows in tiles_of(code, count):
                tile = Tile(
                    rows=rows,
                    left=inputs + position * job.plane + row * job.pitch,
                    left_pitch=job.pitch,
                    panel=job.weights.address + place * job.depth * WORD,
                    length=job.depth,
                    start=zeros,
                    start_pitch=0,
                    out=sums + position * job.sums_plane + row * pitch,
                    out_pitch=pitch,
                    terms=None,
                    ahead=ahead,
                    ahead_step=step,
                )
                ahead.set(code.call(routine, *tile.words()))
        code.call(job.backward, arguments, first, count, sums, column, width, flags)
