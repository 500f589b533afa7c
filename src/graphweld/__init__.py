"""A graph partitioner and CPU inference engine.

The names in `__all__` are the public API. Every submodule is private and may change in any release.
"""

import importlib
from typing import TYPE_CHECKING, Any

from graphweld.errors import GraphweldError, GraphweldWarning

if TYPE_CHECKING:
    from graphweld.formats import load, save
    from graphweld.partitioner import AdjustProperty, ByOpName, Property, Selector, register
    from graphweld.runtime.compiler import compile, partition

__version__ = "0.1.0"

# Imported on first use, because `onnx_ir` alone takes about a second.
_HOMES = {
    "AdjustProperty": "partitioner",
    "ByOpName": "partitioner",
    "Property": "partitioner",
    "Selector": "partitioner",
    "compile": "runtime.compiler",
    "load": "formats",
    "partition": "runtime.compiler",
    "register": "partitioner",
    "save": "formats",
}

__all__ = [
    "AdjustProperty",
    "ByOpName",
    "GraphweldError",
    "GraphweldWarning",
    "Property",
    "Selector",
    "compile",
    "load",
    "partition",
    "register",
    "save",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'graphweld' has no attribute {name!r}")
    return getattr(importlib.import_module(f"graphweld.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
