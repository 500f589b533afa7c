"""Which layers oneDNN runs by default. docs/onednn.md has the measurements."""

import math

from graphweld.kernels.kernel import Declined
from graphweld.kernels.onednn.kernel import OneDNN
from graphweld.kernels.onednn.layers import WeightedLayer
from graphweld.kernels.onednn.library import find_library
from graphweld.kernels.store import Store

# With fewer, oneDNN ran at 0.4 to 0.8 of the speed of the generated kernel for images.
_FEWEST_CHANNELS = 8
# In multiply-adds. A call of oneDNN costs about 3 microseconds more than a generated one.
_LEAST_WORK = 1 << 22
# Handing the cores to OpenMP and back costs about what VNNI takes for so many on each thread. Estimated, not timed.
_LEAST_AMX_WORK = 1 << 23
# An AMX tile holds this many rows of this many sums.
_TILE_SIDE = 16


def may_use_onednn(store: Store) -> bool:
    return "onednn" not in store.disabled and find_library() is not None


def favours_onednn(layer: WeightedLayer, store: Store) -> bool:
    """Before the library is loaded. `is_fast` then judges the code that it picks."""
    if layer.data.scale is not None and not store.machine.has("amx-int8"):
        return False
    try:
        source_type = layer.source_type(store)
        work = layer.multiply_adds(geometry := layer.geometry(layer.usual_input()))
    except (Declined, ValueError):
        return False
    if layer.groups > 1:
        return False
    if source_type == "float32":
        return layer.channels >= _FEWEST_CHANNELS and work >= _LEAST_WORK and _copies_too_much(layer)
    if work < _LEAST_AMX_WORK * store.threads:
        return False
    fills_tiles = min(math.prod(geometry.result) // layer.filters, layer.filters, layer.channels) >= _TILE_SIDE
    return fills_tiles and (source_type != "bfloat16" or store.machine.has("amx-bf16"))


def is_fast(kernel: OneDNN) -> bool:
    """Its `gemm` code unfolds the image first. It names AMX only if Linux has let this process use the tiles."""
    return "gemm:" not in kernel.code if kernel.precision == "f32" else "amx" in kernel.code


def _copies_too_much(layer: WeightedLayer) -> bool:
    """The generated convolution copies each window before it multiplies, which costs most where filters are few.

    oneDNN compiles for each new shape, which so small a gain repays only if the image's size is fixed.
    """
    shape = layer.data.stored.shape
    if not layer.kernel or shape is None or not all(isinstance(size, int) for size in shape[2:]):
        return False
    if layer.operation == "deconvolution":
        return 16 <= layer.filters <= 32
    is_strided = max(layer.attributes.get("strides") or (1,)) > 1
    return not is_strided and layer.filters <= _most_filters(math.prod(layer.kernel), len(layer.kernel))


def _most_filters(taps: int, rank: int) -> int:
    if taps >= 25:
        return 128 if rank == 3 else 32
    return 24 if taps >= 7 else 0
