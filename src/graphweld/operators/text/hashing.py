"""ONNX Runtime's MurmurHash3, the 32-bit variant, by which scikit-learn's FeatureHasher is exported."""

import numpy as np

from graphweld.operators.dtypes import ElementType
from graphweld.operators.op import Op
from graphweld.operators.record import Compute, Operator
from graphweld.operators.registry import define
from graphweld.operators.shapes import same_shape
from graphweld.operators.signatures import Signature


def _rotated(words: np.ndarray, bits: int) -> np.ndarray:
    return words << bits | words >> (32 - bits)


def _hash_rows(data: np.ndarray, seed: int) -> np.ndarray:
    """Hash each row of a table of bytes."""
    length = data.shape[1]
    words = np.ascontiguousarray(np.pad(data, [(0, 0), (0, -length % 4)])).view("<u4")
    words = _rotated(words * 0xCC9E2D51, 15) * 0x1B873593
    state = np.full(len(data), seed % 2**32, np.uint32)
    for index, column in enumerate(words.T):
        state ^= column
        if index < length // 4:
            state = _rotated(state, 13) * 5 + 0xE6546B64
    state ^= length
    for shift, factor in (16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1):
        state = (state ^ state >> shift) * factor
    return state


def _murmur_hash(op: Op) -> Compute:
    seed, dtype = op.attributes.get("seed", 0), np.uint32 if op.attributes.get("positive", 1) else np.int32

    def run(x: np.ndarray) -> np.ndarray:
        flat = x.ravel()
        if x.dtype != object:
            return _hash_rows(flat.view(np.uint8).reshape(-1, x.itemsize), seed).view(dtype).reshape(x.shape)
        items = np.array([text.encode("utf-8", "surrogateescape") for text in flat.tolist()], object)
        lengths, result = np.array(list(map(len, items))), np.empty(x.size, np.uint32)
        for length in np.unique(lengths).tolist():
            chosen = np.flatnonzero(lengths == length)
            data = np.frombuffer(b"".join(items[chosen]), np.uint8)
            result[chosen] = _hash_rows(data.reshape(len(chosen), length), seed)
        return result.view(dtype).reshape(x.shape)

    return run


define(
    Operator(
        "com.microsoft::MurmurHash3",
        bind=_murmur_hash,
        signature=Signature(1, "positive seed"),
        shape=same_shape,
        types=lambda call: [ElementType.UINT32 if call.attribute("positive", 1) else ElementType.INT32],
    )
)
