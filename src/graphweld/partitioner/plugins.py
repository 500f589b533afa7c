"""Kernels that properties bring with them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from graphweld.errors import GraphweldError
from graphweld.graph.groups import KIND_KEY, PROPERTY_KEY, Group, find_group
from graphweld.partitioner.blame import call_hook
from graphweld.partitioner.native import FunctionPointer
from graphweld.partitioner.properties import Property, overrides

# A key in the function's `meta`, which copies keep and files do not.
_OWNER_KEY = "graphweld.kernel_owner"


@dataclass(frozen=True)
class Plugin:
    """`run` takes an array for each input of the call node and returns one for each output."""

    name: str
    tier: str
    run: Callable[..., Sequence[Any]]


def attach_kernel(function: ir.Function, owner: Property) -> None:
    if overrides(owner, "create_kernel"):
        function.meta[_OWNER_KEY] = owner


def attach_to_saved_groups(model: ir.Model, owner: Property) -> None:
    """Give the property back the groups that it made before the model was saved."""
    if overrides(owner, "create_kernel"):
        for function in model.functions.values():
            metadata = function.metadata_props
            if (metadata.get(PROPERTY_KEY), metadata.get(KIND_KEY)) == (owner.name, owner.kind):
                function.meta.setdefault(_OWNER_KEY, owner)


def has_plugin(model: ir.Model, node: ir.Node) -> bool:
    """Whether the node's property offers kernels. Unlike `find_plugin`, this builds nothing."""
    function = model.functions.get(node.op_identifier())
    return function is not None and _OWNER_KEY in function.meta


def find_plugin(model: ir.Model, node: ir.Node) -> Plugin | None:
    """Build the node's own kernel, if it has one."""
    group = find_group(model, node) if has_plugin(model, node) else None
    if group is None:
        return None
    owner = group.function.meta[_OWNER_KEY]
    kernel = call_hook(owner.name, (node,), owner, "create_kernel", group)
    if kernel is None:
        return None
    if isinstance(kernel, FunctionPointer) or not callable(kernel):
        raise GraphweldError(
            f"property {owner.name!r}: create_kernel must return a Python callable, a NativeKernel or None "
            f"for node {node.name!r}, not {kernel!r}"
        )
    return Plugin(owner.name, owner.tier, _guarded(kernel, group))


def _guarded(kernel: Callable[..., Any], group: Group) -> Callable[..., list[Any]]:
    """Keep the kernel from writing to its inputs, and hold its results to the types that the graph declares."""
    label = f"the kernel of property {group.property!r} at node {group.node.name!r}"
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
        array = np.asarray(result)
        if array.dtype != self.dtype:
            found = "None" if result is None else array.dtype
            raise GraphweldError(f"{label} returned {found} for {self.name!r}, which is of type {self.dtype}")
        if self.shape is not None and (
            array.ndim != len(self.shape)
            or any(size not in (None, found) for size, found in zip(self.shape, array.shape, strict=True))
        ):
            raise GraphweldError(
                f"{label} returned shape {array.shape} for {self.name!r}, which has shape {self.shape}"
            )
        # It may be a view of an input, or a buffer that the kernel fills again on its next call.
        return array.copy()
