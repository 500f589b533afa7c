"""Chooses how a convolution or a dense layer runs: by rule, by measuring, or as a compiled file says."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable

import numpy as np

from graphweld.kernels.choice import Choice
from graphweld.kernels.kernel import Declined, Kernel
from graphweld.kernels.nodes import Node
from graphweld.kernels.onednn.kernel import OneDNN
from graphweld.kernels.onednn.layers import WeightedLayer
from graphweld.kernels.onednn.library import Refused, is_preferred, load_library
from graphweld.kernels.onednn.rule import favours_onednn, is_fast, may_use_onednn
from graphweld.kernels.store import Arrays, Store
from graphweld.kernels.tuning import Race, tune

Generate = Callable[[Store], Kernel]


def build_layer(node: Node, store: Store, generate: Generate, race: Race | None) -> Kernel:
    """`generate` builds the generated kernel. With a `race`, the candidates are measured."""
    try:
        layer = WeightedLayer(node)
    except (Declined, ValueError):
        return generate(store)
    # Built at most once, though both the decision and its outcome need it.
    onednn = functools.cache(lambda: _onednn(layer, store, generate))

    def decide() -> Arrays:
        # OpenMP's threads have floating-point modes of their own.
        is_open = node not in store.flushing and may_use_onednn(store)
        kernel = onednn() if is_open and (is_preferred() or favours_onednn(layer, store)) else None
        choice = Choice(onednn=kernel is not None and (is_fast(kernel) or is_preferred()))
        if race is not None:
            trial_store = _apart(store)
            choice = tune(node, layer, store, choice, lambda other: build(other, trial_store), race, is_open)
        return {"choice": np.array(choice, np.int64)}

    def build(choice: Choice, target: Store) -> Kernel:
        if not choice.onednn:
            with target.choosing(choice):
                return generate(target)
        kernel = onednn() if target is store else _onednn(layer, target, generate)
        if kernel is None and target is not store:
            raise Declined("oneDNN cannot run it")
        # A compiled file has these weights even where oneDNN has since gone, and its keys must keep their order.
        kept = target.keep(layer.weights_key, lambda: kernel.pack(target) if kernel else {})
        if kernel is None:
            return generate(_apart(store))
        kernel.adopt(kept)
        return kernel

    return build(Choice._make(store.keep((node, "choice"), decide)["choice"].tolist()), store)


def _onednn(layer: WeightedLayer, store: Store, generate: Generate) -> OneDNN | None:
    if (library := load_library()) is not None:
        with contextlib.suppress(Declined, Refused, ValueError):
            return OneDNN(layer, store, library, functools.partial(generate, _apart(store)))
    return None


def _apart(store: Store) -> Store:
    """The same settings, for kernels that are no part of a compiled file."""
    return dataclasses.replace(store, packed={}, code={})
