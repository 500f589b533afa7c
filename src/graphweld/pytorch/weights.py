"""Keeps a session for each set of weights that a piece is called with, and notices when they change.

Dynamo gives one graph to every module of a class, so even frozen weights may be others on the next call.
"""

import collections
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
import torch

from graphweld.graph.copying import copy_model
from graphweld.graph.plain import to_tensor
from graphweld.pytorch.checksums import Checksums
from graphweld.pytorch.exporting import Export
from graphweld.pytorch.tensors import as_array
from graphweld.runtime.compiler import compile

# A weight that has ended so many sessions before they had served so many calls becomes an ordinary input.
_STRIKES, _FEW_CALLS = 2, 10


class _Binding:
    """A session that was compiled with these weights, whose memory it goes on reading."""

    def __init__(self, export: Export, weights: Mapping[int, torch.Tensor], freeze: bool, settings: Mapping) -> None:
        arrays = {at: as_array(tensor) for at, tensor in weights.items()}
        self.positions, self.calls = list(weights), 0
        self.addresses = [tensor.data_ptr() for tensor in weights.values()]
        self._arrays = arrays
        self._checksums = None if freeze else Checksums(list(arrays.values()), settings["threads"])
        self.session = compile(_with_weights(export, arrays), **settings)
        self.feeds = [(name, at) for name, at in export.inputs.items() if at not in weights]
        self.watchers: list[weakref.ref] = []

    def changed(self, inputs: Sequence[Any]) -> list[int]:
        """Only the contents can tell, since a write through `.data` or NumPy moves no version counter."""
        addresses = [inputs[at].data_ptr() for at in self.positions]
        if addresses != self.addresses:
            return [at for at, old, new in zip(self.positions, self.addresses, addresses, strict=True) if old != new]
        return [] if self._checksums is None else [self.positions[index] for index in self._checksums.changed()]


class Sessions:
    def __init__(self, export: Export, weights: Sequence[int], freeze: bool, settings: Mapping[str, Any]) -> None:
        self._export, self._weights, self._freeze, self._settings = export, list(weights), freeze, settings
        self._bindings: dict[tuple[int, ...], _Binding] = {}  # by the identities of the weights
        self._strikes: collections.Counter[int] = collections.Counter()

    def run(self, inputs: Sequence[Any]) -> list[np.ndarray]:
        binding = self._binding_for(inputs)
        binding.calls += 1
        results = binding.session.run({name: as_array(inputs[at]) for name, at in binding.feeds})
        return list(results.values())

    def _binding_for(self, inputs: Sequence[Any]) -> _Binding:
        key = tuple([id(inputs[at]) for at in self._weights])
        if (binding := self._bindings.get(key)) is not None:
            if not (changed := binding.changed(inputs)):
                return binding
            self._bindings.pop(key, None)
            self._strikes.update(changed if binding.calls < _FEW_CALLS else ())
            del binding
        weights = [at for at in self._weights if self._strikes[at] < _STRIKES]
        if weights != self._weights:
            self._weights, self._bindings = weights, {}
        key = tuple([id(inputs[at]) for at in weights])
        binding = _Binding(self._export, {at: inputs[at] for at in weights}, self._freeze, self._settings)
        binding.watchers = [weakref.ref(inputs[at], self._on_death(key, at)) for at in weights]
        self._bindings[key] = binding
        return binding

    def _on_death(self, key: tuple[int, ...], position: int) -> Any:
        def forget(_: object) -> None:
            binding = self._bindings.pop(key, None)
            if binding is not None and binding.calls < _FEW_CALLS:
                self._strikes.update(binding.positions)

        return forget


def _with_weights(export: Export, arrays: Mapping[int, np.ndarray]) -> ir.Model:
    model = copy_model(export.model)
    graph = model.graph
    for value in list(graph.inputs):
        if (array := arrays.get(export.inputs[str(value.name)])) is not None:
            array.flags.writeable = False
            graph.inputs.remove(value)
            value.const_value = to_tensor(array)
            graph.register_initializer(value)
    return model
