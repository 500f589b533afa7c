"""The code of Winograd's 3x3 convolution: transform a block of tiles, multiply, and transform back, all in cache.

F(2x2, 3x3) interpolates at 0, +-1 and infinity. F(4x4, 3x3) uses +-5/8 and +-3/2, which round less than +-1 and +-2.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from graphweld.kernels.formulas.emit import Lanes
from graphweld.kernels.formulas.expression import Expression
from graphweld.kernels.language import F32, I64, Code, Pointer, Term
from graphweld.kernels.memory import CACHE_LINE
from graphweld.kernels.products.rows import Rows
from graphweld.kernels.products.tiles import TILE_ROWS, WORD, Arithmetic, Tile, prefetch_step, tiles_of
from graphweld.kernels.products.weights import Panels

_NEAR, _FAR = 0.625, 1.5
_POINTS = {2: (0.0, 1.0, -1.0), 4: (0.0, _NEAR, -_NEAR, _FAR, -_FAR)}


def weight_transform(side: int) -> np.ndarray:
    """Takes the nine taps of a filter to a weight for each position of a tile."""
    points = _POINTS[side]
    rows = [np.array([1, p, p * p]) / np.prod([p - q for q in points if q != p]) for p in points]
    line = np.array([*rows, [0, 0, 1]])
    return np.kron(line, line).astype(np.float32)


def _forward(d: Sequence[Term]) -> list[Term]:
    if len(d) == 4:
        return [d[2] - d[0], d[2] + d[1], d[2] - d[1], d[3] - d[1]]
    result = []
    for point, other in ((_NEAR, _FAR), (_FAR, _NEAR)):
        even, odd = d[2].times_plus(-other * other, d[4]), d[1].times_plus(-other * other, d[3])
        result += [odd.times_plus(point, even), odd.times_plus(-point, even)]
    product, total = (_NEAR * _FAR) ** 2, _NEAR**2 + _FAR**2
    first, last = (d[at].times_plus(product, d[at + 2].times_plus(-total, d[at + 4])) for at in (0, 1))
    return [first, *result, last]


def _backward(m: Sequence[Term]) -> list[Term]:
    if len(m) == 4:
        return [m[0] + m[1] + m[2], m[1] - m[2] + m[3]]
    near_sum, near_gap, far_sum, far_gap = m[1] + m[2], m[1] - m[2], m[3] + m[4], m[3] - m[4]
    return [
        m[0] + near_sum + far_sum,
        near_gap.times_plus(_NEAR, far_gap * _FAR),
        near_sum.times_plus(_NEAR**2, far_sum * _FAR**2),
        near_gap.times_plus(_NEAR**3, far_gap.times_plus(_FAR**3, m[5])),
    ]


def _both_ways(
    transform: Callable[[Sequence[Term]], list[Term]],
    size: int,
    read: Callable[[int, int], Term],
    write: Callable[[int, int, Term], None],
) -> None:
    across = [transform([read(y, x) for x in range(size)]) for y in range(size)]
    for x, column in enumerate(zip(*across, strict=True)):
        for y, value in enumerate(transform(column)):
            write(y, x, value)


class Tiling(NamedTuple):
    """Followed by four tile routines, and by the epilogue's table."""

    image: Any
    image_stride: Any
    row_stride: Any
    pixel_stride: Any
    height: Any
    width: Any
    top: Any
    left: Any
    out_height: Any
    out_width: Any
    tiles_down: Any
    tiles_across: Any
    tiles: Any
    block_tiles: Any
    parts: Any
    channels: Any
    words: Any
    panels: Any
    narrow: Any
    wide: Any
    zeros: Any  # a pixel of padding
    weights: Any  # a matrix for each position
    forward: Any
    narrow_rows: Any  # rounds the transformed tiles to bfloat16 in place, or is 0
    backward: Any
    pitch: Any  # of a transformed tile's channels at one position
    plane: Any  # from one position of the transformed tiles to the next
    sums_plane: Any
    sums_at: Any


def _corner(job: Tiling, tile: Term, side: int) -> tuple[Term, Term, Term]:
    """The image, row and column of a tile's first output."""
    line, across = divmod(tile, job.tiles_across)
    image, down = divmod(line, job.tiles_down)
    return image, down * side, across * side


def transform_inputs(code: Code, side: int) -> None:
    arguments, first, count, target = code.parameters(4)
    job, size = code.read(Tiling, arguments), side + 2
    pixels = code.stack(I64, size * size)

    def transform(out: Pointer, at: Term) -> None:
        def read(y: int, x: int) -> Term:
            return Pointer.at(pixels[y * size + x], F32).plus_bytes(at).load(code.lanes)

        _both_ways(_forward, size, read, lambda y, x, value: out.plus_bytes(job.plane * (y * size + x)).store(value))

    for index in code.range(count):
        image, top, left = _corner(job, first + index, side)
        for row in code.range(size):
            y = top - job.top + row
            start = job.image + image * job.image_stride + y * job.row_stride
            for column in range(size):
                x = left - job.left + column
                inside = (y >= 0) & (y < job.height) & (x >= 0) & (x < job.width)
                pixels[row * size + column] = inside.select(start + x * job.pixel_stride, job.zeros)
        for at in code.range(0, job.channels * WORD, code.lanes * WORD):
            transform(Pointer.at(target + index * job.pitch + at, F32), at)


def transform_outputs(code: Code, side: int, epilogue: Expression) -> None:
    arguments, first, count, sums, column, width = code.parameters(6)
    job, size, lanes = code.read(Tiling, arguments), side + 2, code.lanes
    finisher = Lanes(code, epilogue, Pointer.at(arguments, I64) + (len(Tiling._fields) + 4))
    results = code.stack(F32, side * side * 4 * lanes)

    def transform(source: Pointer, at: Term) -> None:
        def read(y: int, x: int) -> Term:
            return (source + at).plus_bytes(job.sums_plane * (y * size + x)).load(lanes)

        _both_ways(_backward, size, read, lambda y, x, value: (results + at + (y * side + x) * 4 * lanes).store(value))

    for index in code.range(count):
        for at in code.range(0, width, lanes):
            transform(Pointer.at(sums, F32) + index * width, at)
        image, top, left = _corner(job, first + index, side)
        for y in code.range((job.out_height - top).at_most(side)):
            for x in code.range((job.out_width - left).at_most(side)):
                pixel = finisher.at_row((image * job.out_height + top + y) * job.out_width + left + x)
                for at in code.range(0, width, lanes):
                    pixel.finish((results + ((y * side + x) * (4 * lanes) + at)).load(lanes), column + at)


def convolve_tiles(code: Code, side: int, arithmetic: Arithmetic) -> None:
    arguments, task, scratch = code.parameters(3)
    job, routines = code.read(Tiling, arguments), Pointer.at(arguments, I64) + len(Tiling._fields)
    positions, state, lanes = (side + 2) ** 2, Pointer.at(scratch, I64), code.lanes
    inputs, sums = scratch + CACHE_LINE, scratch + job.sums_at
    block, part = divmod(task, job.parts)
    first = block * job.block_tiles
    count = (job.tiles - first).at_most(job.block_tiles)

    with code.when(state[0].differs(block)):
        state[0] = block
        code.call(job.forward, arguments, first, count, inputs)
        record = code.stack(I64, len(Rows._fields))
        for position in code.range(job.narrow_rows.differs(0).select(positions, 0)):
            plane = inputs + position * job.plane
            for index, word in enumerate(Rows(plane, job.pitch, job.channels, 0, 0)):
                record[index] = word
            code.call(job.narrow_rows, record, 0, 0, count, plane, job.pitch, 0, 0, 0)

    zeros, all_columns = code.zeros(4), (job.panels * job.narrow + job.wide) * lanes
    for panel in code.range(part * job.panels // job.parts, (part + 1) * job.panels // job.parts):
        column, vectors = Panels(job.panels, job.narrow, job.wide).at(code, panel)
        width = vectors * lanes
        routine, pitch = routines[vectors - 1], width * WORD
        step = prefetch_step(arithmetic, pitch, (count + (TILE_ROWS - 1)) // TILE_ROWS)
        for position in code.range(positions):
            place = position * all_columns + column
            following = (position < positions - 1).select(place + all_columns, (column + width) % all_columns)
            ahead = code.variable(job.weights + following * job.words * WORD)
            for row, rows in tiles_of(code, count):
                tile = Tile(
                    rows=rows,
                    left=inputs + position * job.plane + row * job.pitch,
                    left_pitch=job.pitch,
                    panel=job.weights + place * job.words * WORD,
                    words=job.words,
                    start=zeros,
                    start_pitch=0,
                    out=sums + position * job.sums_plane + row * pitch,
                    out_pitch=pitch,
                    terms=0,
                    ahead=ahead,
                    ahead_step=step,
                )
                ahead.set(code.call(routine, *tile))
        code.call(job.backward, arguments, first, count, sums, column, width)
