"""Maps ranges of real numbers to 8-bit codes."""

import numpy as np

from graphweld.backends.cpu_quantize.codings import Coding

Range = tuple[float, float]

# The product of two such scales is still a normal float32.
SMALLEST_SCALE = 1e-18
# Other runtimes turn the bias into int32 and add products to it, so it may fill only half of that range.
_LARGEST_BIAS_CODE = 2.0**30


def choose_coding(bounds: Range, activations: str) -> Coding:
    """Cover the range, with zero exact. `activations` is "auto", "uint8" or "int8" (symmetric)."""
    low, high = min(bounds[0], 0.0), max(bounds[1], 0.0)
    if low == high:
        high = 1.0  # calibration saw only zeros, which any scale keeps
    if activations == "int8":
        return Coding(_as_scale(max(-low, high) / 127), 0, signed=True)
    scale, signed = _as_scale((high - low) / 255), activations == "auto" and low < 0
    return Coding(scale, round(-low / scale) - 128 * signed, signed)


def _as_scale(step: float) -> float:
    return float(np.float32(max(step, SMALLEST_SCALE)))


def quantize_rows(
    rows: np.ndarray, per_channel: bool, bias_in_steps: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Return symmetric int8 codes for a matrix, and a scale for each row.

    `bias_in_steps` is each row's bias over the scale of the activation.
    """
    scales = np.maximum(np.abs(rows).max(axis=1) / 127, SMALLEST_SCALE)
    if bias_in_steps is not None:
        scales = np.maximum(scales, np.abs(bias_in_steps) / _LARGEST_BIAS_CODE)
    if not per_channel:
        scales = np.full_like(scales, scales.max())
    scales = scales.astype(np.float32)
    return np.rint(rows / scales[:, None]).astype(np.int8), scales
