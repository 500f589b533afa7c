"""The inputs of a decoder that follow from the tokens so far. They are known by the names that exporters give them."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

MASKS = ("attention_mask", "decoder_attention_mask")


class Progress(NamedTuple):
    """`mask` covers the `past` tokens and the `new` ones. None stands for all ones."""

    batch: int
    past: int
    new: int
    mask: np.ndarray | None


def _mask(progress: Progress) -> np.ndarray:
    return np.ones((progress.batch, progress.past + progress.new), np.int64) if progress.mask is None else progress.mask


def _places(progress: Progress) -> np.ndarray:
    return np.arange(progress.past, progress.past + progress.new)


def _positions(progress: Progress) -> np.ndarray:
    """Padding takes no position."""
    if progress.mask is None:
        return _places(progress)[None].repeat(progress.batch, 0)
    return np.maximum(np.cumsum(progress.mask != 0, 1)[:, progress.past :] - 1, 0)


COUNTERS: dict[str, Callable[[Progress], np.ndarray]] = {
    **dict.fromkeys(MASKS, _mask),
    "position_ids": _positions,
    "cache_position": _places,
    "use_cache_branch": lambda progress: np.array([progress.past > 0]),
    "past_sequence_length": lambda progress: np.array([progress.past]),
    "total_sequence_length": lambda progress: np.array([progress.past + progress.new]),
    "write_indices": lambda progress: np.full(progress.batch, progress.past),
    "nonpad_kv_seqlen": lambda progress: np.full(progress.batch, progress.past + progress.new),
}
