"""Measures the error that each layer adds when it alone is quantized."""

from collections.abc import Mapping, Sequence

import numpy as np

from graphweld.graph.plain import to_op
from graphweld.operators import bind
from graphweld.quantization.layers import Layer
from graphweld.quantization.options import Options
from graphweld.quantization.rewriting import quantize_weights
from graphweld.quantization.scales import choose_coding
from graphweld.quantization.table import Entry

# These products run in NumPy, so only so many images or rows of each sample take part.
_IMAGES = 1
_ROWS = 128


def measure_layer(
    layer: Layer, entry: Entry | None, options: Options, observed: Sequence[Mapping[str, np.ndarray]]
) -> float:
    """Return the relative error of the layer's product on the observed tensors, or with none, of its weights."""
    weights = quantize_weights(layer, entry, options)
    divisors = np.float32(1) if entry is None or entry.divisors is None else entry.divisors
    inputs = [array for tensors in observed if (array := tensors[layer.data.name or ""]).size]
    if entry is None or not inputs:
        return _relative_error([layer.rows()], [weights.restored() / divisors])
    run = bind(to_op(layer.node))
    assert run is not None
    coding, restored = choose_coding(entry.range, options.activations), layer.as_stored(weights.restored())
    correction = np.zeros(1) if weights.correction is None else weights.correction
    correction = correction.reshape(-1, *[1] * (restored.ndim - 2))
    inputs = [_some_rows(array) if layer.is_dense else array[:_IMAGES] for array in inputs]
    with np.errstate(all="ignore"):
        exact = [run(array, layer.stored_weights)[0] for array in inputs]
        rounded = [run(coding.round_trip(array / divisors), restored)[0] + correction for array in inputs]
    return _relative_error(exact, rounded)


def _some_rows(array: np.ndarray) -> np.ndarray:
    rows = array.reshape(-1, array.shape[-1])
    return rows[:: -(-len(rows) // _ROWS)]


def _relative_error(exact: Sequence[np.ndarray], rounded: Sequence[np.ndarray]) -> float:
    error = sum(_energy(got - wanted) for wanted, got in zip(exact, rounded, strict=True))
    signal = sum(map(_energy, exact))
    return float(np.sqrt(error / signal)) if signal else 0.0


def _energy(array: np.ndarray) -> float:
    flat = array.ravel(order="K")
    return float(np.einsum("i,i->", flat, flat, dtype=np.float64))
