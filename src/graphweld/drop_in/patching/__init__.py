"""Makes `import onnxruntime` give graphweld's sessions, in this process and in those that it starts."""

import importlib
import os
import sys
from collections.abc import MutableMapping
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from pathlib import Path
from types import ModuleType

_VARIABLE = "GRAPHWELD_PATCH"  # which site/sitecustomize.py reads
_SITE = str(Path(__file__).with_name("site"))
# The release whose API is followed. Clients compare this with what they need.
_API_VERSION = "1.32.0"
_STAND_INS = (
    "ExecutionMode",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "OrtValue",
    "RunOptions",
    "SessionOptions",
    "disable_telemetry_events",
    "get_available_providers",
    "get_device",
    "set_default_logger_severity",
)


def patch_onnxruntime(compare: bool = False) -> None:
    """Call this before importing a library that uses ONNX Runtime. It holds for processes that start later too.

    compare: the library gets ONNX Runtime's answers, graphweld runs beside it, and the two are compared at exit.
    """
    try:
        module = importlib.import_module("onnxruntime")
    except ModuleNotFoundError as error:
        if error.name != "onnxruntime":
            raise
        module = module_from_spec(ModuleSpec("onnxruntime", None))
    patch_module(module, compare)
    sys.modules["onnxruntime"] = module
    patch_environment(os.environ, compare)


def patch_environment(environment: MutableMapping[str, str], compare: bool) -> None:
    """A Python that starts with this environment patches ONNX Runtime when it is first imported."""
    others = [path for path in environment.get("PYTHONPATH", "").split(os.pathsep) if path and path != _SITE]
    environment.update({_VARIABLE: "compare" if compare else "run", "PYTHONPATH": os.pathsep.join([_SITE, *others])})


def patch_module(module: ModuleType, compare: bool) -> None:
    """`module` is `onnxruntime`, or an empty one where that is not installed."""
    import graphweld

    names = vars(module)
    if "capi" not in names:
        if compare:
            raise graphweld.GraphweldError("there is nothing to compare with: pip install onnxruntime")
        names.update({name: getattr(graphweld, name) for name in _STAND_INS}, __version__=_API_VERSION)
        return

    from graphweld.drop_in.patching.comparing import ComparingSession
    from graphweld.drop_in.patching.recording import SessionOptions

    names["SessionOptions"] = SessionOptions
    names["InferenceSession"] = ComparingSession if compare else graphweld.InferenceSession
    names["IOBinding"] = module.capi.onnxruntime_inference_collection.IOBinding if compare else graphweld.IOBinding
