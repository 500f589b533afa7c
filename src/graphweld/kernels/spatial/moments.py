"""The mean and variance of groups of channels, whether the channels or the pixels lie innermost.

Each channel is first summed in pieces that stay in the cache for a second pass, around the piece's own mean. So a large
offset costs no accuracy. The pieces are then combined in float64.
"""

from collections.abc import Callable

import numpy as np

from graphweld.kernels.arguments import Arguments, Floats, Integer, Output, Real, Shared
from graphweld.kernels.language import F32, F64, Code, Pointer, Term
from graphweld.kernels.language.pointers import Vector

# The sums lie in memory, and this many pixels are added to one at a time.
_PIXELS_AT_ONCE = 4


class Pieces(Arguments):
    """Strides count numbers. The results are [images, pieces, channels]."""

    x: Floats
    image_stride: Integer
    stride: Integer  # of the outer one of channels and pixels
    is_channels_last: Integer
    channels: Integer
    pixels: Integer
    piece_pixels: Integer
    pieces: Integer
    means: Output[np.float32]
    squares: Output[np.float32]  # the sums of the squared distances from those
    items: Shared  # the pieces of all images, and of each channel unless those are innermost


def sum_pieces(code: Code) -> None:
    job, _, _ = code.task(Pieces)
    for is_channels_last in code.either(job.is_channels_last.differs(0)):
        for item in code.range(*job.items):
            outer, piece = divmod(item, job.pieces)
            image, channel = (outer, code.integer(0)) if is_channels_last else divmod(outer, job.channels)
            first, place = piece * job.piece_pixels, (image * job.pieces + piece) * job.channels + channel
            count, x = (job.pixels - first).at_most(job.piece_pixels), job.x + image * job.image_stride
            if is_channels_last:
                _across_pixels(code, job, x + first * job.stride, count, job.means + place, job.squares + place)
                continue
            row = x + (channel * job.stride + first)
            mean = code.sum(row[at] for at in code.vectors(count)) / count
            job.means[place] = mean.lane(0)
            job.squares[place] = code.sum((row[at] - mean) ** 2 for at in code.vectors(count)).lane(0)


def _across_pixels(code: Code, job: Pieces, x: Pointer, count: Term, means: Pointer, squares: Pointer) -> None:
    def add_up(totals: Pointer, term: Callable[[Term, Vector], Term]) -> None:
        for at in code.vectors(job.channels):
            totals[at] = 0.0
        whole = count & -_PIXELS_AT_ONCE
        for start, end, step in ((code.integer(0), whole, _PIXELS_AT_ONCE), (whole, count, 1)):
            for pixel in code.range(start, end, step):
                for at in code.vectors(job.channels):
                    first, *rest = (term((x + (pixel + ahead) * job.stride)[at], at) for ahead in range(step))
                    totals[at] = totals[at] + sum(rest, first)

    add_up(means, lambda number, at: number)
    for at in code.vectors(job.channels):
        means[at] = means[at] / count
    add_up(squares, lambda number, at: (number - means[at]) ** 2)


class Groups(Arguments):
    """The results are [images, channels]: a channel's normalized value is `(x - center) * factor + shift`."""

    means: Floats
    squares: Floats
    channels: Integer
    pixels: Integer
    piece_pixels: Integer
    pieces: Integer
    group_size: Integer
    scales: Floats
    biases: Floats
    channels_per_scale: Integer
    epsilon: Real
    centers: Output[np.float32]
    factors: Output[np.float32]
    shifts: Output[np.float32]
    groups: Shared  # of all images


def combine_pieces(code: Code) -> None:
    job, _, _ = code.task(Groups)
    for group in code.range(*job.groups):
        image, first = divmod(group * job.group_size, job.channels)
        mean = _average(code, job, image, first, lambda at, count: job.means[at].to(F64) * count)
        variance = _average(
            code,
            job,
            image,
            first,
            lambda at, count, mean=mean: job.squares[at].to(F64) + (job.means[at].to(F64) - mean) ** 2 * count,
        )
        inverse = 1.0 / (variance + job.epsilon.to(F64)).sqrt()
        for channel in code.range(first, first + job.group_size):
            place, own = image * job.channels + channel, channel // job.channels_per_scale
            job.centers[place], job.shifts[place] = mean.to(F32), job.biases[own]
            job.factors[place] = (inverse * job.scales[own].to(F64)).to(F32)


def _average(code: Code, job: Groups, image: Term, first: Term, total_of: Callable[..., Term]) -> Term:
    """Over a group. `total_of` takes the place of a piece, and its number of pixels."""
    total = code.variable(code.integer(0).to(F64))
    for piece in code.range(job.pieces):
        count = (job.pixels - piece * job.piece_pixels).at_most(job.piece_pixels).to(F64)
        start = (image * job.pieces + piece) * job.channels + first
        for at in code.range(start, start + job.group_size):
            total.set(total + total_of(at, count))
    return total / (job.pixels * job.group_size).to(F64)
