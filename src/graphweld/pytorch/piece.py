"""Runs one piece of a graph in graphweld, or in PyTorch if that turns out to be impossible."""

import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from graphweld.errors import GraphweldError, warn
from graphweld.formats.pytorch import root_cause
from graphweld.pytorch.exporting import Export, sizes_of
from graphweld.pytorch.support import value_of
from graphweld.pytorch.tensors import as_tensor
from graphweld.pytorch.weights import Sessions

_MOST_EXPORTS = 8
_KEPT_SHAPES = 1024
# The first answer is compared with PyTorch's to catch a mistranslation, so this is far looser than rounding needs.
_TOLERANCE, _LARGEST_SHARE_APART = 0.05, 0.02

_exporting = threading.RLock()  # PyTorch's exporter patches global state


class _Variant:
    """One export of the piece. The constructor raises unless that gives the results that PyTorch gave."""

    def __init__(self, export: Export, sessions: Sessions, inputs: Sequence[Any], expected: Sequence[Any]) -> None:
        self.export, self._sessions = export, sessions
        # The rest of the graph may count on how a result lies in memory.
        self._orders = [None if tensor.is_contiguous() else tensor.dim_order() for tensor in expected]
        for found, wanted in zip(self.run(inputs), expected, strict=True):
            if not _agrees(found, wanted):
                raise GraphweldError("its ONNX form does not give PyTorch's answer")

    def run(self, inputs: Sequence[Any]) -> list[torch.Tensor]:
        return list(map(as_tensor, self._sessions.run(inputs), self._orders))


class Piece:
    """It is exported on its first call, when there are real tensors to check the result with."""

    def __init__(self, new_sessions: Callable[..., Sessions], module: fx.GraphModule, weights: Sequence[int]) -> None:
        self._new_sessions, self._module, self._weights = new_sessions, module, weights
        declared = [value_of(node) for node in module.graph.find_nodes(op="placeholder")]
        self._free = [
            at for at, value in enumerate(declared) if not all(type(size) is int for size in sizes_of([value]))
        ]
        self._variants: list[_Variant] = []
        self._by_sizes: dict[tuple[int, ...], _Variant | None] = {}
        self._has_failed = False

    def __call__(self, *inputs: Any) -> Sequence[torch.Tensor]:
        key = tuple(sizes_of([inputs[at] for at in self._free]))
        try:
            variant = self._by_sizes[key]
        except KeyError:
            variant = self._variant_for(inputs)
            if len(self._by_sizes) >= _KEPT_SHAPES:
                self._by_sizes.clear()
            self._by_sizes[key] = variant
        if variant is None:
            return self._module.forward(*inputs)
        try:
            return variant.run(inputs)
        except GraphweldError as error:
            problem = str(error)
        results = self._module.forward(*inputs)  # for bad input, this raises the error that the caller expects
        warn(f"this call ran in PyTorch: {problem}")
        return results

    def _variant_for(self, inputs: Sequence[Any]) -> _Variant | None:
        with _exporting:
            sizes = sizes_of(inputs)
            variant = next((variant for variant in self._variants if variant.export.holds_for(sizes)), None)
            if variant is not None or self._has_failed:
                return variant
            expected = self._module.forward(*inputs)
            try:
                if len(self._variants) >= _MOST_EXPORTS:
                    raise GraphweldError("each new shape needs an export of its own")
                export = Export(self._module, inputs)
                variant = _Variant(export, self._new_sessions(export, self._weights), inputs, expected)
            except Exception as error:  # the exporter's have no common base
                self._has_failed = True
                count = len(self._module.graph.nodes) - len(inputs) - 1
                warn(f"a graph of {count} operators stays in PyTorch: {root_cause(error)}")
                return None
            self._variants.append(variant)
            return variant


def _agrees(found: torch.Tensor, wanted: torch.Tensor) -> bool:
    if (found.dtype, found.shape, 0) != (wanted.dtype, wanted.shape, wanted.storage_offset()):
        return False
    if not wanted.numel():
        return True
    if not wanted.is_floating_point():  # a near tie may fall the other way
        return bool((found != wanted).sum() <= _LARGEST_SHARE_APART * wanted.numel())
    found, wanted = found.double(), wanted.double()
    typical = float(wanted.nan_to_num(0, 0, 0).abs().mean())
    is_close = torch.isclose(found, wanted, _TOLERANCE, _TOLERANCE * typical + 1e-6, equal_nan=True)
    return bool((~is_close).sum() <= _LARGEST_SHARE_APART * wanted.numel())
