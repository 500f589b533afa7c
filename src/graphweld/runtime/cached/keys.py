"""What decides a program besides the model: this installation, the CPU, the environment and the arguments."""

import functools
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import xxhash

import graphweld
from graphweld.kernels.machine import current_machine
from graphweld.system.sources import source_digest

_BUILT_IN_BACKENDS = ("cpu", "cpu_quantize", "static_shape")
_DEPENDENCIES = re.compile(r"(llvmlite|ml_dtypes|numpy|onednn\w*|onnx|onnx_ir|protobuf)-", re.IGNORECASE)
_SETTINGS = re.compile(r"GRAPHWELD_(?!CACHE|TRACEBACK)|ONEDNN_|DNNL_")


class Opaque(Exception):
    """An argument is an object or code, of which no key can say what it will do."""


def key_of(*parts: object) -> str:
    """A name for these plain values, as this installation would treat them. Raises `Opaque` for any other value."""
    settings = sorted(item for item in os.environ.items() if _SETTINGS.match(item[0]))
    release = graphweld.__version__, source_digest(), sys.version, _packages(tuple(map(str, sys.path)))
    return xxhash.xxh3_128_hexdigest(ascii((release, current_machine(), settings, _plain(parts))).encode())


def is_built_in(backend: object) -> bool:
    """Whether it names only our own backends, and no plug-in has joined those."""
    names = backend if isinstance(backend, list) else [backend]
    if not all(isinstance(name, str) and name in _BUILT_IN_BACKENDS for name in names):
        return False
    # Until the first compile imports it, nothing is registered, and entry points are part of the key.
    registry = sys.modules.get("graphweld.partitioner.registry")
    if registry is not None:
        from graphweld.partitioner.registry import is_extended  # waits if another thread is importing it

        return not any(map(is_extended, _BUILT_IN_BACKENDS))
    return True


def _plain(value: object) -> object:
    if value is None or type(value) in (bool, int, float, str) or isinstance(value, np.integer):
        return value
    if isinstance(value, list | tuple):
        return type(value).__name__, [_plain(item) for item in value]
    if type(value) is dict:
        return "dict", [_plain(item) for item in value.items()]
    raise Opaque


@functools.lru_cache(maxsize=1)
def _packages(search_path: tuple[str, ...]) -> list[str]:
    """The releases of our dependencies, and of whatever offers backends. `importlib.metadata` would take 35 ms."""
    return list(dict.fromkeys(item for folder in search_path for item in _packages_in(folder or ".")))


def _packages_in(folder: str) -> Iterator[str]:
    try:
        names = sorted(os.listdir(folder))
    except NotADirectoryError:  # a zip archive, which is known by its contents
        if os.path.isfile(folder):
            yield xxhash.xxh3_128_hexdigest(Path(folder).read_bytes())
        return
    except OSError:
        return
    for name in names:
        if name.endswith((".dist-info", ".egg-info")):
            try:
                with open(os.path.join(folder, name, "entry_points.txt"), "rb") as file:
                    offers = file.read()
            except OSError:
                offers = b""
            if b"graphweld.backends" in offers or _DEPENDENCIES.match(name):
                yield f"{name} {offers!r}"
