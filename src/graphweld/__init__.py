"""A graph partitioner and CPU inference engine.

The names in `__all__` are the public API. Every submodule is private and may change in any release.
"""

import importlib
from typing import TYPE_CHECKING, Any

from graphweld.errors import GraphweldError, GraphweldWarning

if TYPE_CHECKING:
    from graphweld.autodiff import grad
    from graphweld.drop_in.options import (
        ExecutionMode,
        GraphOptimizationLevel,
        RunOptions,
        SessionOptions,
        disable_telemetry_events,
        get_available_providers,
        get_device,
        set_default_logger_severity,
    )
    from graphweld.drop_in.session import InferenceSession
    from graphweld.formats import load, save
    from graphweld.graph.queries import constant_of
    from graphweld.partitioner import (
        AdjustProperty,
        ByOpName,
        Chain,
        Grow,
        NativeKernel,
        Operand,
        Property,
        Selector,
        Step,
        register,
    )
    from graphweld.quantization.quantizer import quantize
    from graphweld.runtime.compiler import compile, partition
    from graphweld.runtime.session import Session

__version__ = "0.1.0"

# Imported on first use, because `onnx_ir` alone takes about a second.
_HOMES = {
    "AdjustProperty": "partitioner",
    "ByOpName": "partitioner",
    "Chain": "partitioner",
    "ExecutionMode": "drop_in.options",
    "GraphOptimizationLevel": "drop_in.options",
    "Grow": "partitioner",
    "InferenceSession": "drop_in.session",
    "NativeKernel": "partitioner",
    "Operand": "partitioner",
    "Property": "partitioner",
    "RunOptions": "drop_in.options",
    "Selector": "partitioner",
    "Session": "runtime.session",
    "SessionOptions": "drop_in.options",
    "Step": "partitioner",
    "compile": "runtime.compiler",
    "constant_of": "graph.queries",
    "disable_telemetry_events": "drop_in.options",
    "get_available_providers": "drop_in.options",
    "get_device": "drop_in.options",
    "grad": "autodiff",
    "load": "formats",
    "partition": "runtime.compiler",
    "quantize": "quantization.quantizer",
    "register": "partitioner",
    "save": "formats",
    "set_default_logger_severity": "drop_in.options",
}

__all__ = [
    "AdjustProperty",
    "ByOpName",
    "Chain",
    "ExecutionMode",
    "GraphOptimizationLevel",
    "GraphweldError",
    "GraphweldWarning",
    "Grow",
    "InferenceSession",
    "NativeKernel",
    "Operand",
    "Property",
    "RunOptions",
    "Selector",
    "Session",
    "SessionOptions",
    "Step",
    "compile",
    "constant_of",
    "disable_telemetry_events",
    "get_available_providers",
    "get_device",
    "grad",
    "load",
    "partition",
    "quantize",
    "register",
    "save",
    "set_default_logger_severity",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'graphweld' has no attribute {name!r}")
    return getattr(importlib.import_module(f"graphweld.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
