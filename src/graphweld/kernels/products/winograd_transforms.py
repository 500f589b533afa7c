"""The arithmetic of Winograd's 3x3 convolution.

F(2x2, 3x3) interpolates at 0, +-1 and infinity. F(4x4, 3x3) uses +-5/8 and +-3/2, which round less than +-1 and +-2.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from graphweld.kernels.language import Term

_NEAR, _FAR = 0.625, 1.5
_POINTS = {2: (0.0, 1.0, -1.0), 4: (0.0, _NEAR, -_NEAR, _FAR, -_FAR)}


def weight_transform(side: int) -> np.ndarray:
    """Takes the nine taps of a filter to a weight for each position of a tile."""
    line = np.array([transform_taps(side, unit) for unit in np.eye(3)]).T
    return np.kron(line, line).astype(np.float32)


def transform_taps(side: int, taps: Any) -> list[Any]:
    """Along one axis. The taps are three numbers or terms."""
    first, middle, last = taps
    return [
        first * (1 / _divisor(side, 0.0)),
        *((first + middle * at + last * (at * at)) * (1 / _divisor(side, at)) for at in _POINTS[side][1:]),
        last,
    ]


def _divisor(side: int, point: float) -> float:
    return math.prod(point - other for other in _POINTS[side] if other != point)


def recover_taps(side: int, read: Callable[[int], Term]) -> list[list[Term]]:
    """Undoes `weight_transform`, so that no second copy of the weights is needed. `read` takes a position."""
    size, point = side + 2, _POINTS[side][1]

    def line(weights: Sequence[Term]) -> list[Term]:
        middle = (weights[1] - weights[2]) * (_divisor(side, point) / (2 * point))
        return [weights[0] * _divisor(side, 0.0), middle, weights[3]]

    used = 0, 1, 2, size - 1
    weights = [[read(y * size + x) for x in used] for y in used]
    columns = [line(column) for column in zip(*map(line, weights), strict=True)]
    # A centre that was zero comes back as its neighbours' rounding errors, which an outlier would magnify.
    noise = sum(abs(weights[y][x]) for y in (1, 2) for x in (1, 2)) * (
        2.0**-22 * (_divisor(side, point) / (2 * point)) ** 2
    )
    columns[1][1] = (abs(columns[1][1]) < noise).select(0.0, columns[1][1])
    return [list(row) for row in zip(*columns, strict=True)]


def forward(d: Sequence[Term]) -> list[Term]:
    if len(d) == 4:
        return [d[2] - d[0], d[2] + d[1], d[2] - d[1], d[3] - d[1]]
    result = []
    for point, other in ((_NEAR, _FAR), (_FAR, _NEAR)):
        even, odd = d[2].times_plus(-other * other, d[4]), d[1].times_plus(-other * other, d[3])
        result += [odd.times_plus(point, even), odd.times_plus(-point, even)]
    product, total = (_NEAR * _FAR) ** 2, _NEAR**2 + _FAR**2
    first, last = (d[at].times_plus(product, d[at + 2].times_plus(-total, d[at + 4])) for at in (0, 1))
    return [first, *result, last]


def backward(m: Sequence[Term]) -> list[Term]:
    if len(m) == 4:
        return [m[0] + m[1] + m[2], m[1] - m[2] + m[3]]
    near_sum, near_gap, far_sum, far_gap = m[1] + m[2], m[1] - m[2], m[3] + m[4], m[3] - m[4]
    return [
        m[0] + near_sum + far_sum,
        near_gap.times_plus(_NEAR, far_gap * _FAR),
        near_sum.times_plus(_NEAR**2, far_sum * _FAR**2),
        near_gap.times_plus(_NEAR**3, far_gap.times_plus(_FAR**3, m[5])),
    ]


def both_ways(
    transform: Callable[[Sequence[Term]], list[Term]],
    size: int,
    read: Callable[[int, int], Term],
    write: Callable[[int, int, Term], None],
) -> None:
    across = [transform([read(y, x) for x in range(size)]) for y in range(size)]
    for x, column in enumerate(zip(*across, strict=True)):
        for y, value in enumerate(transform(column)):
            write(y, x, value)
