"""The limit that memory sets on decoding: the rate at which it can be read, and the bytes that a token needs."""

import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ml_dtypes
import numpy as np
from decoding_engines import decoder_config

import graphweld
from graphweld.kernels.language import I32, Code, Pointer, Term
from graphweld.kernels.store import Store

_WORDS = 1 << 27  # in all, which is more than a last-level cache holds
_SAMPLE = 1 << 16


def _read(code: Code, streams: int) -> None:
    words, count = code.parameters(2)
    totals = [code.variable(code.vector(0, I32)) for _ in range(streams)]
    for step in code.range(count // code.lanes):
        for stream, total in enumerate(totals):
            total.set(total + (Pointer.at(words, I32) + count * stream + step * code.lanes).load(code.lanes))
    code.leave((sum(totals[1:], totals[0].get()).fold(Term.__add__).lane(0) > 0).select(1, 0))


def measure_bandwidth(threads: int) -> float:
    """Bytes a second. A core's prefetcher reads faster from several places at once, so this takes the best number."""
    store, parts = Store(threads), [np.ones(_WORDS // threads, np.int32) for _ in range(threads)]

    def rate(streams: int) -> float:
        store.routine(_read, streams)
        began = time.perf_counter()
        list(pool.map(lambda part: store.run(_read, (streams,), part, part.size // streams), parts))
        return sum(part.nbytes for part in parts) / (time.perf_counter() - began)

    with ThreadPoolExecutor(threads) as pool:
        return max(rate(streams) for streams in (1, 2, 4, 8) * 3)


def _fewest_bytes(array: np.ndarray) -> int:
    sample = array.reshape(-1)[:_SAMPLE]
    halves = (np.float16, ml_dtypes.bfloat16) if array.dtype == np.float32 else ()
    return array.nbytes // 2 if any((sample.astype(half) == sample).all() for half in halves) else array.nbytes


def token_bytes(folder: Path, context: int, cache: str) -> int:
    """The cache, and the weights of the products: in 16 bits, if that holds them exactly."""
    products = [node for node in graphweld.load(folder / "model.onnx").graph if node.op_type.startswith("MatMul")]
    weights = [value.const_value for node in products for value in node.inputs if value is not None]
    config = decoder_config(folder)
    entries = 2 * config["num_hidden_layers"] * config["num_key_value_heads"] * config["head_size"] * context
    held = sum(_fewest_bytes(tensor.numpy()) for tensor in weights if tensor is not None)
    return held + entries * np.dtype(cache).itemsize
