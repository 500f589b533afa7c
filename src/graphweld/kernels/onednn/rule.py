"""Which layers oneDNN runs by default. docs/onednn.md has the measurements."""

from graphweld.kernels.generated.products.tiles import BF16
from graphweld.kernels.onednn.layers import WeightedLayer
from graphweld.kernels.onednn.library import find_library, is_preferred
from graphweld.kernels.store import Store


def may_use_onednn(layer: WeightedLayer, store: Store) -> bool:
    """This tier is for float32."""
    if "onednn" in store.disabled or find_library() is None:
        return False
    is_float = layer.data.scale is None and layer.weights.scale is None
    return is_float and layer.arithmetic(store, layer.depth, layer.filters) != BF16


def favours_onednn(layer: WeightedLayer, store: Store) -> bool:
    return is_preferred()
