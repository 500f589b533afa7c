"""Ways to choose, from a histogram, the range that a tensor's 256 codes cover."""

import numpy as np

from graphweld.quantization.scales import Range
from graphweld.quantization.statistics import Histogram

_STEPS = 255


def percentile_range(histogram: Histogram, percentile: float) -> Range:
    """Leave out at most `100 - percentile` per cent of the values at each end."""
    counts, edges = histogram.counts, histogram.edges
    tail = (counts.sum() + histogram.zeros) * (1 - percentile / 100)
    if tail >= counts.sum():  # so sparse that nothing but zero would be left
        return histogram.low, histogram.high
    first = np.searchsorted(np.cumsum(counts), tail, side="right")
    last = len(counts) - np.searchsorted(np.cumsum(counts[::-1]), tail, side="right")
    return min(float(edges[first]), 0.0), max(float(edges[last]), 0.0)


def least_squares_range(histogram: Histogram) -> Range:
    """Minimise the squared error of rounding and clipping together."""
    counts, centres = histogram.counts, histogram.centres
    shares = np.geomspace(1, 1 / 32, 96)
    lows, highs = histogram.low * shares, histogram.high * shares
    lost_below = np.maximum(lows[:, None] - centres, 0) ** 2 @ counts
    lost_above = np.maximum(centres - highs[:, None], 0) ** 2 @ counts
    rounding = counts.sum() * ((highs - lows[:, None]) / _STEPS) ** 2 / 12
    errors = rounding + lost_below[:, None] + lost_above
    low, high = np.unravel_index(errors.argmin(), errors.shape)
    return float(lows[low]), float(highs[high])


def entropy_range(histogram: Histogram) -> Range:
    """Clip both ends at the magnitude that loses least information, by Kullback-Leibler divergence."""
    counts, edges = histogram.counts, histogram.edges
    reach = max(-histogram.low, histogram.high)
    # On a sparse or spiky histogram the divergence is noise, and would cut into the bulk of the values.
    bulk_low, bulk_high = percentile_range(histogram, 99.9)
    best, least = (histogram.low, histogram.high), np.inf
    for threshold in np.linspace(reach, max(-bulk_low, bulk_high), 128):
        first = max(int(np.searchsorted(edges, -threshold, side="right")) - 1, 0)
        last = min(int(np.searchsorted(edges, threshold)), len(counts))
        if last - first < _STEPS:
            break
        divergence = _divergence(counts, first, last)
        if divergence < least:
            best, least = (float(edges[first]), float(edges[last])), divergence
    return best


def _divergence(counts: np.ndarray, first: int, last: int) -> float:
    window = counts[first:last].astype(np.float64)
    clipped = window.copy()
    clipped[0] += counts[:first].sum()
    clipped[-1] += counts[last:].sum()
    occupied = clipped > 0
    if not window.any():
        return np.inf
    # Each code's count is spread evenly over those of its bins that are occupied.
    codes = np.arange(len(window)) * _STEPS // len(window)
    coded = (np.bincount(codes, window) / np.maximum(np.bincount(codes, occupied), 1))[codes]
    wanted = clipped[occupied] / clipped.sum()
    got = np.maximum(coded[occupied], 1e-4) / window.sum()
    return float(wanted @ np.log(wanted / got))
