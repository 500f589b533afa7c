"""Chooses a token from its logits."""

import math
from numbers import Integral

import numpy as np

from graphweld.errors import GraphweldError

_NUMBERS = (int, float, np.integer, np.floating)


def check_count(name: str, count: object, least: int) -> None:
    if count is not None and (isinstance(count, bool) or not isinstance(count, Integral) or int(count) < least):
        raise GraphweldError(f"{name} must be a whole number from {least} up, not {count!r}")


class Sampler:
    """Draws once for each token, in order. So a seed gives the same text however many tokens a run verifies."""

    def __init__(self, temperature: float | None, top_k: int | None, top_p: float | None, seed: int | None) -> None:
        if temperature is None:
            temperature = 0.0 if top_k is None and top_p is None else 1.0
        if not isinstance(temperature, _NUMBERS) or not 0 <= temperature < math.inf:
            raise GraphweldError(f"temperature must be a number from 0 up, not {temperature!r}")
        if top_p is not None and not (isinstance(top_p, _NUMBERS) and 0 < top_p <= 1):
            raise GraphweldError(f"top_p must be above 0 and at most 1, not {top_p!r}")
        check_count("top_k", top_k, 1)
        check_count("seed", seed, 0)
        self._temperature, self._top_k, self._top_p = float(temperature), top_k, None if top_p == 1 else top_p
        self._generator = np.random.default_rng(seed)

    def choose(self, logits: np.ndarray) -> int:
        best = int(logits.argmax())
        if not math.isfinite(logits[best]):
            raise GraphweldError(f"the model's logits hold {logits[best]}, so no token can be chosen")
        if not self._temperature:
            return best
        logits = logits.astype(np.float32, copy=False)
        allowed = np.flatnonzero(logits >= self._lowest_allowed(logits))
        # Each token has an exponential clock, and the first to ring wins. Rounding in the logits rarely changes
        # which, whereas it shifts every boundary of a cumulative sum.
        clocks = self._generator.standard_exponential(len(logits))
        return int(allowed[(self._weights(logits[allowed]) / clocks[allowed]).argmax()])

    def _weights(self, logits: np.ndarray) -> np.ndarray:
        with np.errstate(over="ignore"):
            return np.exp((logits - logits.max()).astype(np.float64) / self._temperature)

    def _lowest_allowed(self, logits: np.ndarray) -> float:
        if self._top_k is None and self._top_p is None:
            return -math.inf
        ranked = np.sort(logits)[::-1][: self._top_k]
        if self._top_p is None:
            return ranked[-1]
        mass = np.cumsum(self._weights(ranked))
        return ranked[np.searchsorted(mass, self._top_p * mass[-1])]
