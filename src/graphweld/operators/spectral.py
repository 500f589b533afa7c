"""Fourier transforms, their windows, and mel filters."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from graphweld.operators.axes import normalize_axis
from graphweld.operators.dtypes import dtype_of, widened
from graphweld.operators.op import Op
from graphweld.operators.record import Compute, Operator
from graphweld.operators.registry import define
from graphweld.operators.sizes import floor_quotient

if TYPE_CHECKING:
    from graphweld.graph.inference.facts import Call
    from graphweld.operators.shapes import PartialShape


def _as_numbers(signal: np.ndarray) -> np.ndarray:
    if signal.ndim < 2 or signal.shape[-1] not in (1, 2):
        raise ValueError(f"the last axis must hold a real or a complex number, but the shape is {signal.shape}")
    return signal[..., 0] if signal.shape[-1] == 1 else signal[..., 0] + 1j * signal[..., 1]


def _as_pairs(spectrum: np.ndarray) -> np.ndarray:
    return np.stack([spectrum.real, spectrum.imag], -1)


def _forward(numbers: np.ndarray, length: int | None, axis: int, one_sided: bool) -> np.ndarray:
    if one_sided and np.iscomplexobj(numbers):
        raise ValueError("a one-sided transform needs a real signal")
    return _as_pairs(np.fft.rfft(numbers, length, axis) if one_sided else np.fft.fft(numbers, length, axis))


def _dft(op: Op) -> Compute:
    inverse, one_sided = op.attributes.get("inverse", 0), bool(op.attributes.get("onesided", 0))
    default_axis = op.attributes.get("axis", -2)

    def run(signal: np.ndarray, given_length: Any = None, given_axis: Any = None) -> np.ndarray:
        numbers, length = _as_numbers(signal), None if given_length is None else given_length.item()
        axis = normalize_axis(default_axis if given_axis is None else given_axis.item(), signal.ndim)
        if axis == numbers.ndim:
            raise ValueError("the last axis holds the parts of a number, and cannot be transformed")
        if not inverse:
            return _forward(numbers, length, axis, one_sided)
        if one_sided:
            return np.fft.irfft(numbers, length, axis)[..., None]
        return _as_pairs(np.fft.ifft(numbers, length, axis))

    return widened(run)


def _stft(op: Op) -> Compute:
    def run(signal: np.ndarray, step: np.ndarray, window: Any = None, given_length: Any = None) -> np.ndarray:
        # PyTorch exports a real signal without its last axis.
        numbers = signal if signal.ndim == 2 else _as_numbers(signal)
        default = numbers.shape[1] if window is None else window.size
        length = default if given_length is None else given_length.item()
        if step.item() < 1 or not 0 < length <= numbers.shape[1]:
            raise ValueError(f"frames of {length}, every {step.item()}, do not fit {numbers.shape[1]} samples")
        if window is not None and window.shape != (length,):
            raise ValueError(f"the window has shape {window.shape}, but a frame has {length} samples")
        frames = np.lib.stride_tricks.sliding_window_view(numbers, length, 1)[:, :: step.item()]
        return _forward(frames if window is None else frames * window, None, -1, op.attributes.get("onesided", 1))

    return widened(run)


def _stft_shape(call: Call) -> PartialShape:
    """ONNX's own rule refuses a signal of rank 2."""
    (batch, samples, *_), step = call.shape(), call.fact(1).constant
    given, window = call.fact(3).constant if call.has(3) else None, call.fact(2).shape if call.has(2) else (samples,)
    length = given.item() if given is not None else window[0] if window and not call.has(3) else None
    if step is None or step.item() < 1 or length is None:
        return [batch, None, None, 2]
    bins = floor_quotient(length, 2) + 1 if call.attribute("onesided", 1) else length
    return [batch, floor_quotient(samples - length, step.item()) + 1, bins, 2]


define(
    Operator("DFT", bind=_dft, controls=(1, 2)),
    Operator("STFT", bind=_stft, shape=_stft_shape, controls=(1, 3)),
)


def _cosine_terms(op: Op) -> tuple[float, ...]:
    if op.type != "HammingWindow":
        return (0.5, -0.5) if op.type == "HannWindow" else (0.42, -0.5, 0.08)
    return op.attributes.get("alpha", 0.54), -op.attributes.get("beta", 0.46)


def _cosine_window(op: Op) -> Compute:
    terms, dtype = _cosine_terms(op), dtype_of(op.attributes.get("output_datatype", 1))

    def run(size: np.ndarray) -> np.ndarray:
        period = size.item() - (not op.attributes.get("periodic", 1))
        angles = np.arange(size.item()) * (2 * np.pi / max(period, 1))
        return (np.cos(np.outer(angles, range(len(terms)))) @ terms).astype(dtype)

    return run


define(*(Operator(f"{name}Window", bind=_cosine_window, controls=(0,)) for name in ("Blackman", "Hamming", "Hann")))


def _mel_weight_matrix(op: Op) -> Compute:
    dtype = dtype_of(op.attributes.get("output_datatype", 1))

    def run(*scalars: np.ndarray) -> np.ndarray:
        bands, length, rate, lowest, highest = (scalar.item() for scalar in scalars)
        if min(bands, length, rate) < 1 or min(lowest, highest) < 0:
            raise ValueError("the sizes and the sample rate must be positive, and the edges must not be negative")
        low, high = (2595 * np.log10(1 + hertz / 700) for hertz in (lowest, highest))
        mels = np.linspace(low, high, bands + 2, endpoint=False)
        edges = (length + 1) * 700 * (10 ** (mels / 2595) - 1) // rate
        left, peak, right = edges[:-2], edges[1:-1], edges[2:]
        bins = np.arange(length // 2 + 1)[:, None]
        rising, falling = (bins - left) / np.maximum(peak - left, 1), (right - bins) / np.maximum(right - peak, 1)
        return np.where(bins == peak, 1, np.maximum(np.minimum(rising, falling), 0)).astype(dtype)

    return run


define(Operator("MelWeightMatrix", bind=_mel_weight_matrix, controls=(0, 1)))
