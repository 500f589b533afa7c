"""SmoothQuant (Xiao et al., 2022): divide the loud channels of an activation, and multiply the weights to match."""

from collections.abc import Sequence

import numpy as np

from graphweld.quantization.layers import Layer
from graphweld.quantization.statistics import ChannelStatistics

_STRENGTHS = (0.2, 0.35, 0.5, 0.65, 0.8, 0.95)
# Smoothing costs a Mul, so it must be expected to bring the squared error down to this share.
_WORTHWHILE = 0.9


def choose_divisors(
    statistics: ChannelStatistics, layers: Sequence[Layer], strength: float | None, per_channel: bool
) -> np.ndarray | None:
    """Return a divisor for each channel of the tensor that the layers read, or None if it is best left alone.

    With no `strength`, take the one whose rounding errors are expected to be least at the layers' outputs.
    """
    loudness = np.maximum(-statistics.low, statistics.high)
    magnitudes = np.abs(np.concatenate([layer.rows() for layer in layers]))
    if not loudness.any() or not magnitudes.any():
        return None
    # A channel that was quiet in calibration may not stay so. This floor beat lower ones on MiniLM and BERT.
    loudness = np.maximum(loudness, np.median(loudness[loudness > 0]))
    weight_loudness = np.maximum(magnitudes.max(axis=0), 1e-3 * magnitudes.max()).astype(np.float64)
    energy = np.einsum("oi,oi->i", magnitudes, magnitudes, dtype=np.float64)

    def divisors_at(strength: float) -> np.ndarray:
        divisors = loudness**strength / weight_loudness ** (1 - strength)
        return (divisors / np.median(divisors)).astype(np.float32)

    def expected_error(divisors: np.ndarray, smoothed: bool = True) -> float:
        step = ((statistics.high / divisors).max() - (statistics.low / divisors).min()) / 255
        step *= statistics.headroom(smoothed)
        weight_steps = (magnitudes * divisors).max(axis=1).astype(np.float64) / 127
        if not per_channel:
            weight_steps[:] = weight_steps.max()
        squares = divisors.astype(np.float64) ** 2
        return float(step**2 * (energy @ squares) + (weight_steps**2).sum() * (statistics.variance / squares).sum())

    if strength is not None:
        return divisors_at(strength)
    candidates = [divisors_at(strength) for strength in _STRENGTHS]
    errors = [expected_error(divisors) for divisors in candidates]
    worthwhile = min(errors) < _WORTHWHILE * expected_error(np.ones_like(candidates[0]), smoothed=False)
    return candidates[int(np.argmin(errors))] if worthwhile else None
