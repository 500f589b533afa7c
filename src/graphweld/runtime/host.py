"""Binds one node to NumPy, to ONNX's reference evaluator or to a plug-in."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphweld.errors import GraphweldError
from graphweld.kernels.nodes import Node, Value
from graphweld.runtime.placement import Step
from graphweld.runtime.regions import HostNode

Run = Callable[[list[Any]], Sequence[Any]]


@dataclass(frozen=True)
class Plugin:
    """A user's kernel or another runtime, and the names of the operators that it stands in for."""

    name: str
    tier: str
    run: Callable[..., Sequence[Any]]
    nodes: tuple[str, ...]


def failure(node: Node, problem: object) -> GraphweldError:
    if isinstance(problem, MemoryError):
        problem = f"out of memory. {problem}".strip()
    return GraphweldError(f"node {node.name!r} ({node.op.type}): {str(problem) or type(problem).__name__}")


def bind_operator(placed: HostNode) -> tuple[Run, Step]:
    # Imported here because a model that is all native code needs no host operator, and starts sooner without.
    from graphweld.operators import bind
    from graphweld.operators.reference import bind_reference

    node, tier, reason = placed.node, "host", placed.reason
    try:
        implementation = bind(node.op)
        if implementation is None:
            tier, reason = "reference", f"no kernel or host operator covers this {node.op.type}"
            implementation = bind_reference(node.op, [value and value.dtype for value in node.inputs])
    except Exception as error:
        raise failure(node, error) from error
    if implementation is None:
        raise unknown_operator(node)
    return _guarded(node, implementation), Step((node.name,), placed.property, node.op.type, tier, reason)


def unknown_operator(node: Node) -> GraphweldError:
    op = node.op
    return GraphweldError(
        f"node {node.name!r} has the unknown operator {op.type!r} (domain {op.domain or 'ai.onnx'}, version {op.opset})"
    )


def bind_plugin(placed: HostNode, plugin: Plugin) -> tuple[Run, Step]:
    node = placed.node

    def call(*arrays: Any) -> list[Any]:
        results = plugin.run(*map(_read_only, arrays))
        if len(results) != len(node.outputs):
            raise ValueError(f"{plugin.name} returned {len(results)} outputs instead of {len(node.outputs)}")
        return [_checked(result, value, plugin) for result, value in zip(results, node.outputs, strict=True)]

    return _guarded(node, call), Step(plugin.nodes, node.property or placed.property, plugin.name, plugin.tier)


def _guarded(node: Node, implementation: Callable[..., Sequence[Any]]) -> Run:
    needed = max((index + 1 for index, value in enumerate(node.outputs) if value is not None), default=0)

    def run(arrays: list[Any]) -> Sequence[Any]:
        try:
            results = implementation(*arrays)
        except Exception as error:
            raise failure(node, error) from error
        if len(results) < needed:
            raise failure(node, f"it has {needed} outputs, but the operator gives {len(results)}")
        return results

    return run


def _read_only(array: Any) -> Any:
    """The array may be the caller's, a weight, or the input of a later step too."""
    if not isinstance(array, np.ndarray):
        return array
    view = array.view()
    view.flags.writeable = False
    return view


def _checked(result: Any, value: Value | None, plugin: Plugin) -> Any:
    if value is None or value.dtype is None:
        return result
    array = np.asarray(result)
    if array.dtype != value.dtype:
        if not np.can_cast(array.dtype, value.dtype, "same_kind"):
            raise ValueError(f"{plugin.name} returned {array.dtype} for {value.name!r}, which is {value.dtype}")
        array = array.astype(value.dtype)
    if value.shape is not None and (
        array.ndim != len(value.shape)
        or any(isinstance(axis, int) and axis != size for axis, size in zip(value.shape, array.shape, strict=True))
    ):
        raise ValueError(f"{plugin.name} returned the shape {array.shape} for {value.name!r}, which has {value.shape}")
    return array
