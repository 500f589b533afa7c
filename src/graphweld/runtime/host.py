"""Binds one node to NumPy, to ONNX's reference evaluator or to a plug-in."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphweld.errors import GraphweldError
from graphweld.kernels.kernel import Kernel
from graphweld.kernels.nodes import Node
from graphweld.kernels.store import Store
from graphweld.operators import bind
from graphweld.operators.reference import bind_reference
from graphweld.operators.registry import Implementation
from graphweld.runtime.feeds import format_shape
from graphweld.runtime.placement import PlacedStep
from graphweld.runtime.sizes import with_size_check

Run = Callable[[list[Any]], Sequence[Any]]

_uses_reference = ContextVar("graphweld_uses_reference", default=True)


class Unsupported(GraphweldError):
    """An operator, or a variant of one, that graphweld lacks."""

    def __init__(self, problem: str) -> None:
        super().__init__(problem)
        self.problem = problem

    def __str__(self) -> str:
        return (
            f"{self.problem}. If ONNX Runtime has it, pip install onnxruntime and use graphweld.InferenceSession, "
            "or compile with backend=['cpu', 'onnxruntime'], options={'onnxruntime_operators': 'missing'}"
        )


@contextlib.contextmanager
def without_reference_tier() -> Iterator[None]:
    """Within this, an operator that only ONNX's reference evaluator has is `Unsupported`."""
    token = _uses_reference.set(False)
    try:
        yield
    finally:
        _uses_reference.reset(token)


@dataclass(frozen=True)
class HostNode:
    """A node that no segment took, and why."""

    node: Node
    property: str | None
    reason: str


@dataclass(frozen=True)
class Plugin:
    """A user's kernel or another runtime, and the names of the operators that it stands in for.

    `build` makes a kernel for a plan. `run` takes arrays, and serves where there is no plan.
    """

    name: str
    tier: str
    nodes: tuple[str, ...]
    build: Callable[[Node, Store], Kernel] | None
    run: Callable[..., Sequence[Any]] | None


def failure(node: Node, problem: object) -> GraphweldError:
    if isinstance(problem, MemoryError):
        problem = f"out of memory. {problem}".strip()
    return GraphweldError(f"node {node.name!r} ({node.op.type}): {str(problem) or type(problem).__name__}")


def bind_operator(placed: HostNode) -> tuple[Run, PlacedStep]:
    node, tier, reason = placed.node, "host", placed.reason
    try:
        implementation = bind(node.op)
        if implementation is None and _uses_reference.get():
            tier, reason = "reference", f"no kernel or host operator covers this {node.op.type}"
            implementation = bind_reference(node.op, [value and value.dtype for value in node.inputs])
            implementation = implementation and _held_to_types(node, implementation)
    except Exception as error:
        raise failure(node, error) from error
    if implementation is None:
        raise unknown_operator(node)
    return _guarded(node, with_size_check(node, implementation)), PlacedStep(
        (node.name,), placed.property, node.op.type, tier, reason
    )


def _held_to_types(node: Node, implementation: Implementation) -> Implementation:
    """The reference evaluator is not ours, and the nodes after it rely on what inference found."""

    def run(*arrays: Any) -> Sequence[Any]:
        results = implementation(*arrays)
        for value, result in zip(node.outputs, results, strict=False):
            if value is None or value.dtype is None:
                continue
            shape, dtype = np.shape(result), getattr(result, "dtype", type(result).__name__)
            wanted = shape if value.shape is None else value.shape
            misfits = (isinstance(axis, int) and axis != size for axis, size in zip(wanted, shape, strict=True))
            if not isinstance(result, np.ndarray) or dtype != value.dtype or len(wanted) != len(shape) or any(misfits):
                raise ValueError(
                    f"ONNX's reference evaluator gave {dtype} {format_shape(shape)} for {value.name!r}, "
                    f"which must be {value.dtype} {format_shape(wanted)}"
                )
        return results

    return run


def unknown_operator(node: Node) -> GraphweldError:
    op = node.op
    if op.domain == "com.microsoft.nchwc":
        return GraphweldError(
            f"node {node.name!r} is a {op.domain} operator: ONNX Runtime saved this file with its weights laid out for "
            "one CPU. Use the original model, or save it again with graph_optimization_level ORT_ENABLE_EXTENDED"
        )
    version = f"domain {op.domain or 'ai.onnx'}, version {op.opset}"
    hint = "" if op.domain in ("", "ai.onnx") else f". Define '{op.domain}::{op.type}' with graphweld.define first"
    return Unsupported(f"node {node.name!r} has the unknown operator {op.type!r} ({version}){hint}")


def bind_plugin(placed: HostNode, plugin: Plugin) -> tuple[Run, PlacedStep]:
    run = plugin.run
    assert run is not None
    step = PlacedStep(plugin.nodes, placed.node.property or placed.property, plugin.name, plugin.tier, placed.reason)
    return lambda arrays: run(*arrays), step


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
