"""Which layers oneDNN runs by default. docs/onednn.md has the measurements."""

import math

from graphweld.kernels.kernel import Declined
from graphweld.kernels.onednn.layers import WeightedLayer
from graphweld.kernels.onednn.library import find_library
from graphweld.kernels.store import Store

# With fewer, oneDNN ran at 0.4 to 0.8 of the speed of the generated kernel for images.
_FEWEST_CHANNELS = 8
# In multiply-adds. A call of oneDNN costs about 3 microseconds more than a generated one.
_LEAST_WORK = 1 << 22


def may_use_onednn(layer: WeightedLayer, store: Store) -> bool:
    """This tier is for float32."""
    if "onednn" in store.disabled or find_library() is None:
        return False
    is_float = layer.data.scale is None and layer.weights.scale is None
    return is_float and not layer.microkernel(store, layer.depth, layer.filters).rounds_to_bfloat16


def favours_onednn(layer: WeightedLayer, store: Store) -> bool:
    """The generated convolution copies each window before it multiplies, which costs most where filters are few."""
    if not layer.kernel or layer.groups > 1 or layer.channels < _FEWEST_CHANNELS or not _repays_compiling(layer):
        return False
    if layer.operation == "deconvolution":
        return 16 <= layer.filters <= 32
    taps, is_strided = math.prod(layer.kernel), max(layer.attributes.get("strides") or (1,)) > 1
    if not is_strided:
        return layer.filters <= _most_filters(taps, len(layer.kernel))
    is_deep = taps >= 9 and layer.depth >= 1024 and layer.filters <= 128
    return is_deep and not layer.microkernel(store, layer.depth, layer.filters).is_paired


def _most_filters(taps: int, rank: int) -> int:
    if taps >= 25:
        return 128 if rank == 3 else 32
    return 24 if taps >= 7 else 0


def _repays_compiling(layer: WeightedLayer) -> bool:
    """oneDNN compiles for each new shape, and the generated kernels do not, so the image's size must be fixed."""
    shape = layer.data.stored.shape
    if shape is None or not all(isinstance(size, int) for size in shape[2:]):
        return False
    try:
        return layer.multiply_adds(layer.geometry(layer.usual_input())) >= _LEAST_WORK
    except (Declined, ValueError):
        return False
