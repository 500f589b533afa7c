"""Tells builds of graphweld apart. Those from a repository share a version number."""

import functools
import os
from pathlib import Path

import xxhash


@functools.cache
def source_digest(subpackage: str = "") -> str:
    digest = xxhash.xxh3_128()
    for folder, folders, names in os.walk(Path(__file__).parents[1] / subpackage):
        folders[:] = sorted(name for name in folders if name != "__pycache__")
        for name in sorted(names):
            if name.endswith((".py", ".pyc")):  # the latter where a package comes without its source
                with open(os.path.join(folder, name), "rb", buffering=0) as file:
                    digest.update(name.encode() + file.read())
    return digest.hexdigest()
