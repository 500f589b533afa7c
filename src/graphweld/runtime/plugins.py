"""Asks properties for their own kernels, and holds those to what the graph declares."""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from graphweld.errors import GraphweldError, GraphweldWarning
from graphweld.graph.groups import Group, operators_in, original_names
from graphweld.kernels.kernel import Declined, Kernel, Planner
from graphweld.kernels.native import FunctionPointer, NativeCall, NativeKernel
from graphweld.kernels.nodes import Node, Value
from graphweld.kernels.store import Store
from graphweld.kernels.tensors import Tensor
from graphweld.operators import lookup
from graphweld.partitioner.blame import call_hook
from graphweld.partitioner.plugins import kernel_owner
from graphweld.runtime.host import Plugin


def find_plugin(model: ir.Model, group: Group, store: Store, options: Mapping[str, Any]) -> Plugin | None:
    owner = kernel_owner(group.function)
    if owner is None:
        return None
    group = dataclasses.replace(group, threads=store.threads, precision=store.precision, options=options)
    kernel = call_hook(owner.name, (group.node,), owner, "create_kernel", group)
    if kernel is None:
        return None
    if isinstance(kernel, FunctionPointer) or not callable(kernel):
        raise GraphweldError(
            f"property {owner.name!r}: create_kernel must return a Python callable, a NativeKernel, a Kernel class "
            f"or None for node {group.node.name!r}, not {kernel!r}"
        )
    _warn_of_unknown_types(model, group)
    names = tuple(name for member in operators_in(model, group.node) for name in original_names(member))
    checked = functools.partial(_CheckedKernel, group=group, tier=owner.tier)
    if isinstance(kernel, type) and issubclass(kernel, Kernel):
        return Plugin(owner.name, owner.tier, names, functools.partial(checked, make=kernel), None)
    # A subclass may do more in its call than the function does.
    if isinstance(kernel, NativeKernel) and type(kernel).__call__ is NativeKernel.__call__:
        build = functools.partial(checked, make=functools.partial(NativeCall, native=kernel))
        return Plugin(owner.name, owner.tier, names, build, _guarded(kernel, group))
    return Plugin(owner.name, owner.tier, names, None, _guarded(kernel, group))


def _warn_of_unknown_types(model: ir.Model, group: Group) -> None:
    undefined = [
        node for node in operators_in(model, group.node) if node.domain and not lookup(node.op_type, node.domain)
    ]
    for value in group.node.outputs:
        if undefined and value.type is None and value.uses():
            warnings.warn(
                f"the type of {value.name!r} is not known, so what reads it runs in NumPy. Declare it in the model, "
                f"or define '{undefined[0].domain}::{undefined[0].op_type}' with graphweld.define",
                GraphweldWarning,
                stacklevel=2,
            )


def _label(group: Group) -> str:
    return f"the kernel of property {group.property!r} at node {group.node.name!r}"


class _CheckedKernel(Kernel):
    """Names the property in a kernel's errors. Only a group that has a body to fall back on may decline a shape."""

    def __init__(
        self, node: Node, store: Store, make: Callable[[Node, Store], Kernel], group: Group, tier: str
    ) -> None:
        self._label, self._refusals = _label(group), (Declined, ValueError) if node.body else ()
        self._expected = dict(zip(node.outputs, map(_Expected.of, group.node.outputs), strict=True))
        self._kernel: Kernel = self._blaming(Declined, make, node, store)
        self.name, self.tier = self._kernel.name or group.property, tier
        self.takes_empty_inputs, self.takes_any_inputs = self._kernel.takes_empty_inputs, self._kernel.takes_any_inputs

    def plan(self, planner: Planner) -> Mapping[Value, Tensor]:
        results = self._blaming(self._refusals, self._kernel.plan, planner)
        for value, expected in self._expected.items():
            if value is not None:
                tensor = results.get(value) if isinstance(results, Mapping) else None
                if not isinstance(tensor, Tensor):
                    raise GraphweldError(f"{self._label} planned no tensor for {value.name!r}")
                expected.require(tensor.dtype, tensor.shape, self._label)
        return results

    def _blaming(self, allowed: Any, function: Callable[..., Any], *arguments: object) -> Any:
        try:
            return function(*arguments)
        except allowed:
            raise
        except Exception as error:
            raise GraphweldError(f"{self._label} failed: {type(error).__name__}: {error}") from error


def _guarded(kernel: Callable[..., Any], group: Group) -> Callable[..., list[Any]]:
    """Keep the kernel from writing to its inputs, and hold its results to the types that the graph declares."""
    label = _label(group)
    expected = [_Expected.of(value) for value in group.node.outputs]

    def run(*arrays: Any) -> list[Any]:
        try:
            results = kernel(*map(_read_only, arrays))
        except Exception as error:
            raise GraphweldError(f"{label} failed: {type(error).__name__}: {error}") from error
        if not isinstance(results, list | tuple):
            results = [results]
        if len(results) != len(expected):
            raise GraphweldError(f"{label} returned {len(results)} results for {len(expected)} outputs")
        return [output.check(result, label) for output, result in zip(expected, results, strict=True)]

    return run


def _read_only(array: Any) -> Any:
    if isinstance(array, np.ndarray):
        array = array.view()
        array.flags.writeable = False
    return array


@dataclass(frozen=True)
class _Expected:
    """The type is None where it is unknown or not a tensor's."""

    name: str | None
    dtype: np.dtype | None
    shape: tuple[int | None, ...] | None

    @classmethod
    def of(cls, value: ir.Value) -> "_Expected":
        if not isinstance(value.type, ir.TensorType) or value.type.dtype == ir.DataType.UNDEFINED:
            return cls(value.name, None, None)
        shape = None if value.shape is None else tuple(size if isinstance(size, int) else None for size in value.shape)
        return cls(value.name, value.type.dtype.numpy(), shape)

    def check(self, result: Any, label: str) -> Any:
        if self.dtype is None:
            return result
        if result is None:
            raise GraphweldError(f"{label} returned None for {self.name!r}, which is of type {self.dtype}")
        # It may be a view of an input, or a buffer that the kernel fills again on its next call.
        array = np.array(result, order="C")
        self.require(array.dtype, array.shape, label)
        return array

    def require(self, dtype: np.dtype, shape: Sequence[int], label: str) -> None:
        if self.dtype is not None and dtype != self.dtype:
            raise GraphweldError(f"{label} returned {dtype} for {self.name!r}, which is of type {self.dtype}")
        if self.shape is not None and (
            len(shape) != len(self.shape)
            or any(size not in (None, found) for size, found in zip(self.shape, shape, strict=True))
        ):
            raise GraphweldError(f"{label} returned shape {shape} for {self.name!r}, which has shape {self.shape}")
