"""Python runs this as it starts, once `patch_environment` has put this folder on PYTHONPATH.

Any Python that the program starts will, so it imports nothing until ONNX Runtime is asked for.
"""

import os
import sys
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec, module_from_spec
from types import ModuleType
from typing import Any


class _Patcher:
    """Finds `onnxruntime`, and loads it with the loader that was found, if any."""

    def __init__(self, loader: Any = None) -> None:
        self._loader = loader

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != "onnxruntime" or not os.environ.get("GRAPHWELD_PATCH"):
            return None
        if find_spec("graphweld") is None:
            sys.stderr.write(f"graphweld: it is not installed for {sys.executable}, which uses ONNX Runtime\n")
            return None
        specs = (finder.find_spec(name, path) for finder in sys.meta_path if type(finder).__name__ != "_Patcher")
        spec = next(filter(None, specs), ModuleSpec(name, None))
        spec.loader = _Patcher(spec.loader)  # type: ignore[assignment]
        return spec

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: Any) -> None:
        from graphweld.drop_in.patching import patch_module

        module.__loader__ = module.__spec__.loader = self._loader
        if self._loader is not None:
            self._loader.exec_module(module)
        patch_module(module, os.environ.get("GRAPHWELD_PATCH") == "compare")


def _run_the_hidden_one() -> None:
    """The system or the user may have a module of this name too."""
    folders = [os.path.abspath(folder) for folder in sys.path]
    later = folders[folders.index(os.path.dirname(os.path.abspath(__file__))) + 1 :]
    spec = PathFinder.find_spec(__name__, later)
    if spec is not None and spec.loader is not None:
        module: ModuleType = module_from_spec(spec)
        sys.modules[__name__] = module
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _Patcher())
    _run_the_hidden_one()
