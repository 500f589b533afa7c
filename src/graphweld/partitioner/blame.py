"""Names the property and the node when a backend's own code fails."""

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

from graphweld.errors import GraphweldError

_NAMES_SHOWN = 4


def call_hook(owner: str, nodes: Sequence[ir.Node], holder: object, hook: str, *arguments: Any) -> Any:
    """Call a method of a property or of its selector."""
    try:
        return getattr(holder, hook)(*arguments)
    except Exception as error:
        raise hook_failed(owner, hook, nodes, error) from error


def hook_failed(owner: str, hook: str, nodes: Sequence[ir.Node], error: Exception) -> GraphweldError:
    place = f" at {describe(nodes)}" if nodes else ""
    cause = str(error) if isinstance(error, GraphweldError) else f"{type(error).__name__}: {error}"
    return GraphweldError(f"property {owner!r} failed in {hook}{place}: {cause}")


def describe(nodes: Sequence[ir.Node]) -> str:
    names = ", ".join(f"{node.name!r} ({node.op_type})" for node in nodes[:_NAMES_SHOWN])
    more = f" and {len(nodes) - _NAMES_SHOWN} more" if len(nodes) > _NAMES_SHOWN else ""
    return f"{'node' if len(nodes) == 1 else 'nodes'} {names}{more}"
